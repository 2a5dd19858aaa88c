"""The cause of a failure on a device, by its figures. docs/reference/findings.md has the rules."""

from stormlog._base.text import size
from stormlog._model.oom.figures import ROUNDING, Figures

# The shares of the capacity from which a part is large enough to take the blame.
_OTHERS_SHARE, _OUTSIDE_SHARE, _CACHED_SHARE = 0.10, 0.20, 0.10
_FULL_SHARE, _LIVE_SHARE, _REQUEST_SHARE = 0.85, 0.75, 0.5
# A context, a kernel's code and a library's handle each take less than this.
LITTLE_ROOM_BYTES = 2 * 2**30


def cause_on_device(figures: Figures) -> tuple[str, str]:
    requested, capacity, free = figures.requested_bytes, figures.capacity_bytes, _free(figures)
    if free is None:
        return "unknown", _what_is_missing(figures)
    if capacity and requested is None:
        cause, why = _of_unknown_size(figures, capacity, free)
    elif capacity and requested:
        cause, why = _of_known_size(figures, requested, capacity, free)
    elif requested and figures.reserved_bytes:
        cause, why = _of_known_size(figures, requested, figures.reserved_bytes + free, free)
        return cause, f"{why} (the capacity is not known, so other processes may hold more)"
    else:
        return "unknown", _what_is_missing(figures)
    counted = figures.reserved_bytes or figures.allocated_bytes or 0
    if counted > capacity * (1 + ROUNDING):
        why += (
            "; the allocator counts memory that is not on the device, as it does in vLLM's sleep"
            " mode and with Windows' shared GPU memory"
        )
    return cause, why


def cause_at_startup(figures: Figures) -> tuple[str, str]:
    """A server has compared its share of the device with what is free."""
    capacity, free = figures.capacity_bytes or 0, figures.free_bytes or 0
    why = (
        f"the server wants {size(figures.requested_bytes)} for itself, but"
        f" {_share(capacity - free, capacity)} was in use before it loaded the model"
    )
    is_shared = capacity - free >= _OTHERS_SHARE * capacity
    return "other_process" if is_shared else "request_too_large", why


def _free(figures: Figures) -> int | None:
    held = figures.reserved_bytes or figures.allocated_bytes
    if figures.free_bytes is not None or held is None or figures.capacity_bytes is None:
        return figures.free_bytes
    held += (figures.outside_bytes or 0) + (figures.other_processes_bytes or 0)
    return max(figures.capacity_bytes - held, 0)


def _share(part: int, capacity: int) -> str:
    if part > capacity or not capacity:
        return f"{size(part)}, which is more than the device's {size(capacity)}"
    return f"{size(part)} of {size(capacity)} ({part / capacity:.0%})"


def _of_known_size(figures: Figures, requested: int, capacity: int, free: int) -> tuple[str, str]:
    live, allowed = figures.allocated_bytes or 0, figures.allowed_bytes
    cached = max((figures.reserved_bytes or 0) - live, 0)
    others, outside = figures.other_processes_bytes or 0, figures.outside_bytes or 0
    short = requested - free
    asked = f"{size(requested)} was asked for with {size(free)} free"

    if allowed and short <= 0 and live + cached + requested >= allowed * (1 - ROUNDING):
        return "process_cap", (
            f"{asked}, but this process is allowed {size(allowed)} and its allocator already"
            f" holds {size(live + cached)}, which leaves {size(max(allowed - live - cached, 0))}"
        )
    if others >= max(short, _OTHERS_SHARE * capacity):
        return "other_process", f"{asked}, while other processes hold {_share(others, capacity)}"
    if outside >= max(short, _OUTSIDE_SHARE * capacity):
        return "outside_allocator", f"{asked}, while {_outside(outside, live, capacity)}"
    if 0 < short <= cached and cached >= _CACHED_SHARE * capacity:
        return "fragmentation", (
            f"{asked}; the allocator holds {_share(cached, capacity)} unused, which would cover the"
            f" missing {size(short)}, but in pieces that are too small"
        )
    if figures.allocated_bytes is None:
        return "unknown", f"{asked}, of {size(capacity)}; what holds the rest is not known"

    asked += f" and {size(cached)} cached" if cached else ""
    tensors = _tensors(figures, capacity)
    unexplained = capacity - free - live - cached - others - outside
    # Where the size of the cache is not known, it may be all that is unexplained.
    has_cache = figures.reserved_bytes is None and "cudaMallocAsync" not in figures.settings
    is_short = short > cached + (max(unexplained, 0) if has_cache else 0)
    too_little = f"{asked}, {size(short - cached)} too little"
    if is_short and live >= _LIVE_SHARE * capacity:
        return "live_tensors", f"{too_little}; {tensors}"
    # An allocator gives back all that it can before it fails.
    if live >= _FULL_SHARE * capacity:
        return "live_tensors", f"{asked}, but no piece was that large; {tensors}"
    if is_short and requested >= _REQUEST_SHARE * capacity:
        return "request_too_large", (
            f"{too_little}; that one request is {requested / capacity:.0%} of the device, and"
            f" {tensors}"
        )
    why = f"{asked}; {tensors}"
    if short > 0 and unexplained >= _OTHERS_SHARE * capacity:
        return "unknown", (
            f"{why}, and {size(unexplained)} is held by other processes or elsewhere in this one,"
            " which these figures do not tell apart"
        )
    if short <= cached:
        return "unknown", f"{why}, so enough was free in total, though perhaps not in one piece"
    return "unknown", f"{too_little}; {tensors}, and the request is {requested / capacity:.0%} more"


def _of_unknown_size(figures: Figures, capacity: int, free: int) -> tuple[str, str]:
    """Without the request, only a part that fills most of the device can take the blame."""
    live = figures.allocated_bytes or 0
    cached = max((figures.reserved_bytes or capacity - free) - live, 0)
    others, outside = figures.other_processes_bytes or 0, figures.outside_bytes or 0
    asked = f"a request of unknown size failed with {size(free)} free"
    tensors = _tensors(figures, capacity)
    if figures.may_be_pinned and free > LITTLE_ROOM_BYTES:
        return "unknown", f"{asked}, and the driver says the same of page-locked host memory"
    if free <= (1 - _LIVE_SHARE) * capacity:
        if others >= max(live + outside, _OTHERS_SHARE * capacity):
            return (
                "other_process",
                f"{asked}, while other processes hold {_share(others, capacity)}",
            )
        if outside >= max(live, _OUTSIDE_SHARE * capacity):
            return "outside_allocator", f"{asked}, while {_outside(outside, live, capacity)}"
    is_scraps = cached < _CACHED_SHARE * capacity
    if live >= (_LIVE_SHARE if is_scraps else _FULL_SHARE) * capacity:
        return "live_tensors", f"{asked}; {tensors}"
    # Only here is it certain that the device itself refused.
    if figures.symptom == "nvml" and free >= _REQUEST_SHARE * capacity:
        return "request_too_large", f"{asked} of {size(capacity)}, so it was for more than that"
    return "unknown", _what_is_missing(figures)


def _tensors(figures: Figures, capacity: int) -> str:
    live, private = figures.allocated_bytes or 0, figures.private_pool_bytes or 0
    if not figures.has_large_pools:
        return f"live tensors hold {_share(live, capacity)}"
    return (
        f"live tensors hold {_share(max(live - private, 0), capacity)}, and {size(private)} lies"
        " unused in private pools that no other request can use"
    )


def _outside(outside: int, live: int, capacity: int) -> str:
    held = _share(outside, capacity)
    return f"this process holds {held} outside the allocator and {size(live)} in tensors"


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
