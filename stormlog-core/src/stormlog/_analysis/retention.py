"""What a long run did to its own recording: pools of workers, roll-ups, and collectors' health."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal

import attrs

from stormlog._analysis.timelines.hardware import hardware_of
from stormlog._base.text import counted, duration, size
from stormlog._model import series_names
from stormlog._model.events import INSPECTOR, PluginFault
from stormlog._model.format import Dropped, Pooled, RolledUp
from stormlog._model.recording import Recording
from stormlog._model.records import Process


@attrs.frozen(kw_only=True)
class WorkerPool:
    """All the child processes of one rank, over the whole run."""

    host: str
    rank: int | None
    workers: int
    # Those of which only this count is left.
    pooled: int
    # The resident memory of the largest.
    peak_bytes: int | None


@attrs.frozen(kw_only=True)
class Retention:
    readings_kept: int
    events_kept: int
    # Given up to stay under the cap, or with the workers that were pooled.
    readings_rolled_up: int
    events_rolled_up: dict[str, int]
    # Up to this time, a series has only the extremes of windows up to this wide.
    rolled_up_until_s: float | None
    window_s: float | None
    # Given up because the disk did not keep pace.
    records_dropped: int


@attrs.frozen(kw_only=True)
class HealthChange:
    time_s: float
    state: Literal["degraded", "recovered"]
    plugin: str | None
    collector: str | None
    process: Process | None
    reason: str | None


def worker_pools(recording: Recording) -> list[WorkerPool]:
    whole = Counter((p.host, p.rank) for p in recording.processes if p.role == "child")
    pooled: Counter[tuple[str, int | None]] = Counter()
    peaks: dict[tuple[str, int | None], list[float]] = defaultdict(list)
    for event, source in recording._sourced(Pooled):
        pooled[source.manifest.host, event.rank] += event.count
        peaks[source.manifest.host, event.rank] += filter(None, [event.peak_bytes])
    for timeline in (
        *recording.timelines(series_names.RSS),
        *recording.timelines(series_names.RSS_PEAK),
    ):
        if (process := timeline.process) and process.role == "child":
            peaks[process.host, process.rank].append(timeline.peak)
    return [
        WorkerPool(
            host=host,
            rank=rank,
            workers=count,
            pooled=pooled[host, rank],
            peak_bytes=int(max(peaks[host, rank], default=0)) or None,
        )
        for (host, rank), count in (whole + pooled).items()
    ]


def retention_of(recording: Recording) -> Retention:
    rolled = recording._sourced(RolledUp)
    windowed = [(event, source) for event, source in rolled if event.window_s]
    ends_s = (round(source.start_s + event.until_s, 3) for event, source in windowed)
    return Retention(
        readings_kept=sum(len(timeline.values) for timeline in recording.timelines()),
        events_kept=len(recording._events),
        readings_rolled_up=sum(event.count for event, _ in rolled),
        events_rolled_up=dict(sum((Counter(event.events) for event, _ in rolled), Counter[str]())),
        rolled_up_until_s=max(ends_s, default=None),
        window_s=max((event.window_s for event, _ in windowed), default=None),
        records_dropped=sum(event.count for event in recording.events(Dropped)),
    )


def retention_notes(recording: Recording) -> Iterator[str]:
    kept = retention_of(recording)
    if kept.window_s and kept.rolled_up_until_s:
        cap_bytes = recording.events(RolledUp)[-1].cap_bytes
        yield (
            f"To keep the recording under {size(cap_bytes)} (--max-disk),"
            f" the first {duration(kept.rolled_up_until_s)} keep only the lowest and highest"
            f" readings of every {duration(kept.window_s)} or less:"
            f" {counted(kept.readings_kept, 'reading')} kept, {kept.readings_rolled_up:,} dropped."
        )
        for hardware in hardware_of(recording):
            users = {
                t.process for t in hardware.timelines(series_names.ALLOCATED, series_names.DRIVER)
            }
            if hardware.window_s and len(users) > 1:
                yield (
                    "Where several processes share a device, their sum is approximate in that"
                    " stretch, and their joint peak is a lower bound."
                )
                break
    if kept.events_rolled_up:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in kept.events_rolled_up.items())
        yield f"These events were dropped to save room, and no count above includes them: {counts}."


def health_changes(recording: Recording) -> list[HealthChange]:
    return [
        HealthChange(
            time_s=fault.time_s,
            state="degraded" if fault.reason else "recovered",
            plugin=fault.plugin,
            collector=fault.collector,
            process=fault.process,
            reason=fault.reason,
        )
        for fault in recording.events(PluginFault)
    ]


def health_notes(recording: Recording, failures: dict[str, str]) -> Iterator[str]:
    """`failures` are those of plugins during the analysis."""
    # One collector's recovery says nothing of another's, nor of its own in another process.
    latest: dict[tuple[str | None, str | None, Process | None], tuple[str, bool]] = {}
    for fault in recording.events(PluginFault):
        key = fault.plugin, fault.collector, fault.process
        if fault.reason or key in latest:
            latest[key] = (fault.reason or latest[key][0], not fault.reason)
    faults: dict[tuple[str | None, str | None], tuple[str, bool]] = {}
    for (plugin, collector, _), state in sorted(latest.items(), key=lambda item: not item[1][1]):
        faults[plugin, None if plugin and collector != INSPECTOR else collector] = state
    faults |= {(name, None): (failure, False) for name, failure in failures.items()}
    for (plugin, part), (reason, recovered) in faults.items():
        if part == INSPECTOR:
            yield f"Plugin {plugin} failed on some objects: {reason}"
        elif part:
            yield f"{'For a time' if recovered else 'Until the end'}, {reason}."
        else:
            who = f"Plugin {plugin}" if plugin else "Part of Stormlog"
            yield f"{who} failed and {'recovered' if recovered else 'was switched off'}: {reason}"
