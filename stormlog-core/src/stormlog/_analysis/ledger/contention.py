"""Find who else wants the job's device: a second framework, or another process."""

from collections.abc import Iterator

import numpy as np

from stormlog._analysis.ledger.fragmentation import retries_of
from stormlog._analysis.ledger.ledger import Ledger
from stormlog._analysis.ledger.process_usage import Allocator, are_listed
from stormlog._base.text import duration, size
from stormlog._model import series_names
from stormlog._model.recording import Recording
from stormlog._model.records import Finding

_IDLE_POOL_SHARE = 0.25
_OTHERS_SHARE = 0.1
# Shorter than this, it may be the job's own memory, which the driver lists a moment later.
_LEAST_SQUEEZE_S = 1.0
_MOST_NAMED = 3


def idle_pool(ledger: Ledger, victim: Allocator, time_s: float) -> tuple[Allocator, int] | None:
    """Another framework's pool at that time, with the bytes of it that it never uses."""
    for other in ledger.allocators:
        pool = other.reserved
        if not (pool and other.seen.preallocated) or other.live.plugin == victim.live.plugin:
            continue
        needed = other.timelines.get(series_names.ALLOCATED_PEAK, other.live).peak
        idle = int((pool.at(time_s) or 0) - needed)
        is_there = time_s <= pool.times_s[-1] + _LEAST_SQUEEZE_S
        if is_there and idle >= _IDLE_POOL_SHARE * (ledger.total_bytes or np.inf):
            return other, idle
    return None


def two_frameworks(recording: Recording, ledger: Ledger) -> Iterator[Finding]:
    reported = set()
    for victim in ledger.allocators:
        live = victim.live
        time_s = float(live.times_s[::-1][live.values[::-1].argmax()])
        found = idle_pool(ledger, victim, time_s) if live.peak else None
        if found is None or found[0] in reported:
            continue
        owner, idle = found
        reported.add(owner)
        is_short = victim.count(series_names.OOMS) or retries_of(recording, victim).total
        yield Finding(
            kind="contention",
            severity="medium" if is_short or ledger.was_tight(time_s, time_s) else "low",
            title=f"Two frameworks share {ledger.device}, and {owner.live.plugin} keeps"
            f" {size(idle)} that it never uses",
            cause="two_frameworks",
            why=f"{owner.live.plugin} takes its pool at the start, and {live.plugin}, which used up"
            f" to {size(live.peak)}, gets only what that leaves of {size(ledger.total_bytes)}",
            advice=owner.seen.sharing_advice,
            subject=owner.live.plugin,
            process=owner.live.process,
            device=ledger.device,
            bytes=idle,
            evidence={"frameworks": [owner.live.plugin, live.plugin], "time_s": round(time_s, 1)},
        )


def neighbours(ledger: Ledger, time_s: float) -> dict[int, int]:
    """The largest processes on the device that are not the job's, by the driver's ids."""
    # Any of them may be a process of the job's that the driver knows by another id.
    if not are_listed(ledger.usages):
        return {}
    own = {usage.driver.series.pid for usage in ledger.usages if usage.driver}
    sizes = {
        timeline.series.pid: int(timeline.at(time_s) or 0)
        for timeline in ledger.hardware.timelines(series_names.NEIGHBOUR)
        if timeline.series.pid is not None and timeline.series.pid not in own
    }
    largest = sorted(sizes, key=lambda pid: -sizes[pid])[:_MOST_NAMED]
    return {pid: sizes[pid] for pid in largest if sizes[pid]}


def named(processes: dict[int, int]) -> str:
    return ", ".join(f"process {pid} holds {size(held)}" for pid, held in processes.items())


def other_processes(recording: Recording, ledger: Ledger) -> Iterator[Finding]:
    others, total, times_s = ledger.parts.get("other_processes"), ledger.total_bytes, ledger.times_s
    if others is None or not total or ledger.is_idle:
        return
    large = others >= _OTHERS_SHARE * total
    squeezed = large & ledger.tight
    retried = 0
    for retries in (retries_of(recording, allocator) for allocator in ledger.allocators):
        at = times_s.searchsorted(retries.times_s).clip(max=len(times_s) - 1)
        retried += int(retries.counts[large[at]].sum())
        squeezed[at] |= large[at]
    if np.diff(times_s)[squeezed[:-1]].sum() < _LEAST_SQUEEZE_S and not retried:
        return
    worst = ledger.at(np.median(times_s[squeezed & (others == others[squeezed].max())]))
    taken = worst.known("other_processes")
    grew = taken - others[0] >= _OTHERS_SHARE * total
    why = f"after {duration(worst.time_s)}, {size(worst.known('free'))} of {size(total)} was free"
    if grew:
        why += f"; they held {size(others[0])} when the job began"
    if largest := neighbours(ledger, worst.time_s):
        why += f"; {named(largest)}"
    yield Finding(
        kind="contention",
        # A device that was shared from the start, with room for all, is shared on purpose.
        severity="medium" if grew or retried else "low",
        title=f"Other processes crowd the job out: they hold {size(taken)} of {ledger.device}",
        cause="other_process",
        why=why,
        advice="Stop them or move the job to another device. If the device must be shared, give"
        " each user a cap or a MIG instance.",
        device=ledger.device,
        bytes=taken,
        evidence={
            "time_s": worst.time_s,
            "free_bytes": worst.parts["free"],
            "capacity_bytes": total,
            "retries": retried,
            "pids": list(largest),
        },
    )
