"""What each device and process holds at the end of a recording, and held before."""

from collections.abc import Iterable, Sequence
from typing import Literal

import attrs
import numpy as np

from stormlog._analysis.peak.devices import DeviceUse
from stormlog._analysis.timelines.hardware import Hardware, hardware_of
from stormlog._model import series_names
from stormlog._model.events import Imported
from stormlog._model.recording import Recording, Timeline, grouped
from stormlog._model.records import HOST, Process
from stormlog._storage.liveness import SILENCE_TO_REPORT_S, SILENCE_TO_STOP_FOLLOWING_S

# For each, the first that was measured is shown.
_OF_HOST = (series_names.JOB, series_names.RSS)
_OF_ACCELERATOR = (series_names.ALLOCATED, series_names.DRIVER)
_MARKS = {
    series_names.RSS: series_names.RSS_PEAK,
    series_names.ALLOCATED: series_names.ALLOCATED_PEAK,
}
SERIES = {*_OF_HOST, *_OF_ACCELERATOR, *_MARKS.values(), series_names.USED, series_names.STEPS}

# "ended" is no longer read, though its host still records. "silent" is of a host that does not.
State = Literal["", "ended", "silent"]


@attrs.frozen
class Level:
    """The sum of some timelines, each of which counts until it falls silent."""

    timelines: Sequence[Timeline]
    silent_s: float

    @property
    def end_s(self) -> float:
        return max(float(timeline.times_s[-1]) for timeline in self.timelines)

    @property
    def last(self) -> float:
        since_s = self.end_s - self.silent_s
        return sum(t.last for t in self.timelines if t.times_s[-1] >= since_s)

    @property
    def peak(self) -> float:
        """Peaks of different timelines do not add, since they were not at the same moment."""
        return max(self.last, *(timeline.peak for timeline in self.timelines))

    def history(self, columns: int, until_s: float) -> list[float | None]:
        """The highest in each of so many stretches of the run, or None where nothing was read."""
        edges_s = np.linspace(0, max(until_s, 1e-3), columns + 1)[:-1]
        total, is_known = np.zeros(columns), np.zeros(columns, dtype=bool)
        for timeline in self.timelines:
            times_s, values = timeline.times_s, timeline.values
            starts = times_s.searchsorted(edges_s)
            has_own = np.diff(starts, append=len(values)) > 0
            highest = values[starts - 1]
            highest[has_own] = np.maximum.reduceat(values, starts[has_own])
            inside = has_own | ((starts > 0) & (edges_s <= times_s[-1]))
            total += highest * inside
            is_known |= inside
        return [value if known else None for value, known in zip(total, is_known, strict=True)]


class _Clock:
    def __init__(self, recording: Recording) -> None:
        by_host = grouped(recording._sources, lambda source: source.manifest.host)
        self._ends_s = {host: max(s.end_s for s in own) for host, own in by_host.items()}
        intervals_s = (source.manifest.interval_s for source in recording._sources)
        self.silent_s = SILENCE_TO_REPORT_S + 2 * max(intervals_s, default=0)
        self._end_s, self._is_file = recording.duration_s, bool(recording.events(Imported))

    def state(self, host: str, read_s: float) -> State:
        if self._is_file:
            return ""
        if read_s < self._ends_s[host] - self.silent_s:
            return "ended"
        lag_s = self._end_s - read_s - self.silent_s
        return "silent" if lag_s > SILENCE_TO_STOP_FOLLOWING_S else ""


@attrs.frozen(kw_only=True)
class DeviceGauge:
    name: str
    host: str
    level: Level
    # It is the whole device's, for want of the job's share.
    is_whole: bool
    peak_bytes: float
    # By the job and all others.
    used_bytes: float | None
    capacity_bytes: int | None
    state: State


@attrs.frozen(kw_only=True)
class ProcessGauge:
    process: Process
    resident: Level | None
    on_devices: Level | None
    # On its accelerators, or if it uses none on the host.
    peak_bytes: float
    steps: int | None
    state: State


def device_gauges(recording: Recording, uses: Iterable[DeviceUse]) -> list[DeviceGauge]:
    """The job's own accelerators first. `uses` are an analysis's, which knows peaks better."""
    analysed = {(use.host, use.name): use for use in uses}
    clock = _Clock(recording)
    gauges = (
        _device_gauge(hardware, analysed.get((hardware.host, hardware.name)), clock)
        for hardware in hardware_of(recording)
    )
    return sorted(filter(None, gauges), key=lambda g: (g.is_whole, g.name == HOST, -g.peak_bytes))


def _device_gauge(hardware: Hardware, use: DeviceUse | None, clock: _Clock) -> DeviceGauge | None:
    names = (*(_OF_HOST if hardware.name == HOST else _OF_ACCELERATOR), series_names.USED)
    if not (level := _level(hardware.devices, names, clock.silent_s)):
        return None
    name = level.timelines[0].series.name
    marks = hardware.timelines(_MARKS.get(name, name))
    used = None if name == series_names.USED else hardware.timeline(series_names.USED)
    return DeviceGauge(
        name=hardware.name,
        host=hardware.host,
        level=level,
        is_whole=name == series_names.USED,
        peak_bytes=max(level.peak, (use and use.peak_bytes) or 0, *(t.peak for t in marks)),
        capacity_bytes=hardware.most_bytes(name) or (use.capacity_bytes if use else None),
        used_bytes=used.last if used else None,
        state=clock.state(hardware.host, level.end_s),
    )


def process_gauges(recording: Recording) -> list[ProcessGauge]:
    clock, gauges = _Clock(recording), []
    silent_s = clock.silent_s
    for process in recording.processes:
        own = recording.timelines(process=process)
        resident = _level(own, (series_names.RSS,), silent_s)
        on_devices = _level([t for t in own if t.series.device != HOST], _OF_ACCELERATOR, silent_s)
        if levels := [level for level in (resident, on_devices) if level]:
            steps = (int(t.last) for t in own if t.series.name == series_names.STEPS)
            mark = _MARKS.get(levels[-1].timelines[0].series.name)
            marks = (t.peak for t in own if t.series.name == mark)
            read_s = max(level.end_s for level in levels)
            gauges.append(
                ProcessGauge(
                    process=process,
                    resident=resident,
                    on_devices=on_devices,
                    peak_bytes=max([levels[-1].peak, *marks]),
                    steps=max(steps, default=None),
                    state=clock.state(process.host, read_s),
                )
            )
    return gauges


def _level(timelines: Iterable[Timeline], names: Iterable[str], silent_s: float) -> Level | None:
    by_name = grouped(timelines, lambda timeline: timeline.series.name)
    return next((Level(by_name[name], silent_s) for name in names if name in by_name), None)
