"""From the figures of a failure to its cause. docs/reference/findings.md has the rules."""

import attrs

from stormlog._analysis.advice import Advisor
from stormlog._analysis.oom_advice import advice_for
from stormlog._base.text import size
from stormlog._model.oom.figures import ROUNDING, Figures
from stormlog._model.records import HOST, Finding

# The shares of the capacity from which a part is large enough to take the blame.
_OTHERS_SHARE, _OUTSIDE_SHARE, _CACHED_SHARE, _LIVE_SHARE = 0.10, 0.20, 0.10, 0.75
# An allocator may refuse this much before it asks the device.
_EIB = 2**60


def oom_title(figures: Figures) -> str:
    title = "Out of memory"
    if figures.shared_memory:
        title = "Out of shared memory"
    elif figures.killed:
        title = "Killed for lack of memory"
    elif figures.device:
        title += f" on {figures.device}"
    if figures.requested_bytes:
        title += f": a request for {size(figures.requested_bytes)} failed"
    return title


def oom_finding(figures: Figures, advisor: Advisor) -> Finding:
    """The verdict as a finding, to which the caller adds the line and the process."""
    cause, why = cause_of(figures)
    sizes = {name: n for name, n in attrs.asdict(figures).items() if name.endswith("_bytes")}
    return Finding(
        kind="oom",
        severity="critical",
        title=oom_title(figures),
        cause=cause,
        why=why,
        advice=advice_for(cause, figures, advisor),
        device=figures.device,
        bytes=figures.allocated_bytes if figures.killed else figures.requested_bytes,
        evidence={**sizes, "framework": figures.framework, "settings": sorted(figures.settings)},
    )


def cause_of(figures: Figures) -> tuple[str, str]:
    """The cause, and the arithmetic that shows it."""
    requested, capacity = figures.requested_bytes, figures.capacity_bytes
    if figures.shared_memory:
        return "shared_memory", "shared memory (/dev/shm) ran out, which has a limit of its own"
    if figures.compiled_program and figures.device != HOST:
        against = f", and the device has {size(capacity)}" if capacity else " in one piece"
        needs = f"needs {size(requested)}{against}" if requested else "does not fit"
        return "compiled_program", f"the compiler's plan for one compiled program {needs}"
    if requested and capacity and requested > capacity:
        whole = f"all {size(capacity)} of {figures.device or 'the device'}"
        return "request_too_large", f"{size(requested)} is more than {whole}"
    if figures.device == HOST:
        return "host_memory", _on_host(figures)
    if requested and requested >= _EIB:
        return "request_too_large", "1 EiB or more is beyond any device"
    free = _free(figures)
    if requested is None or free is None or not (capacity or figures.reserved_bytes):
        return "unknown", _what_is_missing(figures)
    if capacity:
        return _on_device(figures, requested, capacity, free)
    cause, why = _on_device(figures, requested, (figures.reserved_bytes or 0) + free, free)
    return cause, f"{why} (the capacity is not known, so other processes may hold more)"


def _on_host(figures: Figures) -> str:
    used, requested = figures.allocated_bytes, figures.requested_bytes
    words = f"the system refused {size(requested) if requested else 'to give'} more host memory"
    if figures.killed:
        words = "the host or the job's cgroup ran out of memory, and the process was killed"
    if used is not None:
        words += f" while it held {size(used)}"
    if limit := figures.allowed_bytes or figures.capacity_bytes:
        words += f"; the limit is {size(limit)}"
    return words


def _free(figures: Figures) -> int | None:
    held = figures.reserved_bytes or figures.allocated_bytes
    if figures.free_bytes is not None or held is None or figures.capacity_bytes is None:
        return figures.free_bytes
    held += (figures.outside_bytes or 0) + (figures.other_processes_bytes or 0)
    return max(figures.capacity_bytes - held, 0)


def _on_device(figures: Figures, requested: int, capacity: int, free: int) -> tuple[str, str]:
    live, allowed = figures.allocated_bytes or 0, figures.allowed_bytes
    cached = max((figures.reserved_bytes or 0) - live, 0)
    others, outside = figures.other_processes_bytes or 0, figures.outside_bytes or 0
    short = requested - free
    asked = f"{size(requested)} was asked for with {size(free)} free"

    def share(part: int) -> str:
        return f"{size(part)} of {size(capacity)} ({part / capacity:.0%})"

    if allowed and short <= 0 and live + cached + requested >= allowed * (1 - ROUNDING):
        return "process_cap", (
            f"{asked}, but this process is allowed {size(allowed)} and its allocator already"
            f" holds {size(live + cached)}, which leaves {size(max(allowed - live - cached, 0))}"
        )
    if others >= max(short, _OTHERS_SHARE * capacity):
        return "other_process", f"{asked}, while other processes hold {share(others)}"
    if outside >= max(short, _OUTSIDE_SHARE * capacity):
        return "outside_allocator", (
            f"{asked}, while this process holds {share(outside)} outside the allocator and"
            f" {size(live)} in tensors"
        )
    if 0 < short <= cached and cached >= _CACHED_SHARE * capacity:
        return "fragmentation", (
            f"{asked}; the allocator holds {share(cached)} unused, which would cover the missing"
            f" {size(short)}, but in pieces that are too small"
        )
    asked += f" and {size(cached)} cached" if cached else ""
    unexplained = capacity - free - live - cached - others - outside
    # Where the size of the cache is not known, it may be all that is unexplained.
    has_cache = figures.reserved_bytes is None and "cudaMallocAsync" not in figures.settings
    if short > cached + (unexplained if has_cache else 0) and live >= _LIVE_SHARE * capacity:
        return "live_tensors", (
            f"{asked}, {size(short - cached)} too little; live tensors hold {share(live)}"
        )
    if figures.allocated_bytes is None:
        return "unknown", f"{asked}, of {size(capacity)}; what holds the rest is not known"
    why = f"{asked}; live tensors hold {share(live)}"
    if short > 0 and unexplained >= _OTHERS_SHARE * capacity:
        return "unknown", (
            f"{why}, and {size(unexplained)} is held by other processes or elsewhere in this one,"
            " which these figures do not tell apart"
        )
    if short <= cached:
        return "unknown", f"{why}, so enough was free in total, though perhaps not in one piece"
    return "unknown", f"{why}, and no single part explains it"


def _what_is_missing(figures: Figures) -> str:
    needed = {
        "the size of the request": figures.requested_bytes,
        "the device's capacity": figures.capacity_bytes,
        "the memory in use": figures.allocated_bytes,
    }
    given = needed | {
        "free memory": figures.free_bytes,
        "this process's limit": figures.allowed_bytes,
    }
    known = [f"{what} is {size(count)}" for what, count in given.items() if count is not None]
    missing = ", ".join(what for what, count in needed.items() if count is None)
    unsaid = f"not known: {missing or 'free memory'}"
    return f"{', '.join(known)}; {unsaid}" if known else unsaid
