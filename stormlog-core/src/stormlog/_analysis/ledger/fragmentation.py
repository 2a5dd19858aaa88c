"""Find an allocator that is short of room: fragmented, or retrying its requests."""

from collections.abc import Callable, Iterator
from functools import partial

import attrs
import numpy as np

from stormlog._analysis.advice import Advisor
from stormlog._analysis.ledger.ledger import Ledger
from stormlog._analysis.ledger.process_usage import Allocator
from stormlog._analysis.oom_advice import advice_for
from stormlog._analysis.timelines.levels import Floats, held
from stormlog._base.text import duration, size
from stormlog._model import series_names
from stormlog._model.growth import WARM_UP_STEPS
from stormlog._model.oom.figures import Figures, settings_on
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._model.retries import ALARMING_RETRIES, retried

_FRAGMENTED_SHARE = 0.1


@attrs.frozen
class Retries:
    """When an allocator emptied its cache to try a request again, and how often."""

    times_s: Floats
    counts: Floats

    @property
    def total(self) -> int:
        return int(self.counts.sum())


def short_of_room(recording: Recording, ledger: Ledger) -> Iterator[Finding]:
    """One finding for each allocator at most, since retries are how fragmentation shows."""
    for allocator in ledger.allocators:
        retries = retries_of(recording, allocator)
        advise = partial(_advice, recording, ledger, allocator)
        if finding := _fragmentation(ledger, allocator, retries.total, advise):
            yield finding
        elif retries.total:
            yield _retries(ledger, allocator, retries, advise)


def retries_of(recording: Recording, allocator: Allocator) -> Retries:
    """Those after the job's first steps, less one for each error, which has its own finding."""
    retries, ooms = map(allocator.timelines.get, (series_names.ALLOC_RETRIES, series_names.OOMS))
    if retries is None:
        return Retries(np.empty(0), np.empty(0))
    counts = np.diff(retries.values, prepend=retries.values[0]).clip(min=0)
    if ooms:
        failed = held(ooms, retries.times_s)
        counts = (counts - np.diff(failed, prepend=failed[0]).clip(min=0)).clip(min=0)
    steps = recording.timeline(series_names.STEPS, process=retries.process)
    if steps and steps.last > WARM_UP_STEPS:
        counts *= held(steps, retries.times_s) >= WARM_UP_STEPS
    return Retries(retries.times_s[counts >= 1], counts[counts >= 1])


def _advice(recording: Recording, ledger: Ledger, allocator: Allocator, cause: str) -> str:
    settings = settings_on(allocator.seen.settings)
    figures = Figures(framework=allocator.live.plugin, device=ledger.device, settings=settings)
    return advice_for(cause, figures, Advisor.of(recording))


def _fragmentation(
    ledger: Ledger, allocator: Allocator, retries: int, advise: Callable[[str], str]
) -> Finding | None:
    live, reserved, total = allocator.live, allocator.reserved, ledger.total_bytes
    split = allocator.split
    if not (total and reserved and split):
        return None
    # Between steps most of the cache is in split blocks that the next step fills again. Only what
    # stays empty even when the job needs most is lost.
    mark = allocator.timelines.get(series_names.ALLOCATED_PEAK)
    most = np.maximum.accumulate(live.values)
    most = np.maximum(most, held(mark, live.times_s)) if mark else most
    lost = np.minimum(held(split, live.times_s), held(reserved, live.times_s) - most)
    worst = int(lost.argmax())
    time_s, lost_bytes = float(live.times_s[worst]), int(lost[worst])
    if lost_bytes < _FRAGMENTED_SHARE * total:
        return None
    if not (retries or ledger.was_tight(time_s, time_s)):
        return None
    holds = int(reserved.at(time_s) or 0)
    why = f"the allocator held {size(holds)} for tensors that never took more than"
    why += f" {size(most[worst])}; the gaps between them can be neither joined nor given back"
    if retries:
        why += f", and {retried(retries)}"
    return Finding(
        kind="fragmentation",
        severity="medium" if retries else "low",
        title=f"{size(lost_bytes)} of {ledger.device} ({lost_bytes / total:.0%}) is fragmented",
        why=why,
        advice=f"{advise('fragmentation')} That can win back up to {size(lost_bytes)}.",
        process=live.process,
        device=ledger.device,
        bytes=lost_bytes,
        evidence={
            "time_s": round(time_s, 1),
            "allocated_bytes": int(most[worst]),
            "reserved_bytes": holds,
            "capacity_bytes": total,
            "retries": retries,
            "settings": allocator.seen.settings,
        },
    )


def _retries(
    ledger: Ledger, allocator: Allocator, retries: Retries, advise: Callable[[str], str]
) -> Finding:
    first_s, last_s = retries.times_s[[0, -1]].tolist()
    live, total = ledger.at_peak().known("live"), ledger.total_bytes
    share = f" of {size(total)}" if total else ""
    if total and live >= 0.75 * total:
        advice = advise("live_tensors")
    else:
        advice = f"See the parts of the device for what else fills it. {advise('fragmentation')}"
    return Finding(
        kind="allocation_retries",
        severity="medium" if retries.total >= ALARMING_RETRIES else "low",
        title=f"{ledger.device} is nearly out of memory: {retried(retries.total)}",
        why=f"from {duration(first_s)} on, the allocator had to stall the device and empty its"
        f" cache to look for room; live tensors reached {size(live)}{share}",
        advice=advice,
        process=allocator.live.process,
        device=ledger.device,
        evidence={
            "retries": retries.total,
            "first_s": round(first_s, 1),
            "last_s": round(last_s, 1),
            "allocated_bytes": live,
            "capacity_bytes": total,
        },
    )
