"""Each device's peak, from the best figure that was measured."""

from collections.abc import Iterable

import attrs

from stormlog._analysis.peak.phases import phase_totals
from stormlog._analysis.timelines.hardware import Hardware, hardware_of
from stormlog._model import series_names
from stormlog._model.events import Ended
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST, Process

_HOST_LEVELS = (series_names.JOB, series_names.RSS, series_names.RSS_PEAK)


@attrs.frozen(kw_only=True)
class DeviceUse:
    """What the job used of one device. The last two figures are its allocators' highest."""

    name: str
    peak_bytes: int | None
    capacity_bytes: int | None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    host: str | None = None


def device_uses(recording: Recording) -> list[DeviceUse]:
    """The accelerators that the job touched, fullest first, and then the host."""
    uses = (device_use(recording, hardware) for hardware in hardware_of(recording))
    return sorted(filter(None, uses), key=_order)


def device_use(recording: Recording, hardware: Hardware) -> DeviceUse | None:
    name, group = hardware.name, list(hardware.devices)
    capacity = hardware.most_bytes(series_names.ALLOCATED)
    phase_peaks = _phase_peaks(recording, {timeline.process for timeline in group})
    in_phases = [phase_peaks.get((t.process, t.series.device)) for t in group]
    if name == HOST:
        ended = [
            event.peak_bytes
            for event, source in recording._sourced(Ended)
            if source.manifest.host == hardware.host
        ]
        levels = [timeline.peak for timeline in hardware.timelines(*_HOST_LEVELS)]
        peak = _highest([*ended, *levels, *in_phases])
        return DeviceUse(name=name, peak_bytes=peak, capacity_bytes=capacity, host=hardware.host)
    allocated = _highest(
        [_peak(hardware, series_names.ALLOCATED, series_names.ALLOCATED_PEAK), *in_phases]
    )
    if not (peak := allocated or _peak(hardware, series_names.DRIVER, None)):
        return None
    return DeviceUse(
        name=name,
        peak_bytes=peak,
        capacity_bytes=capacity,
        allocated_bytes=allocated,
        reserved_bytes=_peak(hardware, series_names.RESERVED, series_names.RESERVED_PEAK),
        host=hardware.host,
    )


def _phase_peaks(
    recording: Recording, processes: set[Process | None]
) -> dict[tuple[Process | None, str], int]:
    """Phases are read at their edges and sampled fast, so they can see what the samples miss."""
    peaks: dict[tuple[Process | None, str], int] = {}
    for runs in (r for r in phase_totals(recording) if r.process and r.process in processes):
        for peak in runs.peaks:
            key = runs.process, peak.device
            peaks[key] = max(peak.peak_bytes, peaks.get(key, 0))
    return peaks


def _order(use: DeviceUse) -> tuple[bool, bool, float, int]:
    """A driver's figure may be an idle context, or the pool of a device that is also listed."""
    peak = use.peak_bytes or 0
    fullness = peak / use.capacity_bytes if use.capacity_bytes else 0.0
    return use.name == HOST, use.allocated_bytes is None, -fullness, -peak


def _highest(values: Iterable[float | None]) -> int | None:
    return max((int(value) for value in values if value is not None), default=None)


def _peak(hardware: Hardware, level: str, mark: str | None) -> int | None:
    """Marks of different processes do not add, since they were not set at the same moment."""
    levels = hardware.timelines(level)
    peaks = [timeline.peak for timeline in (*levels, *hardware.timelines(mark or ""))]
    if len(levels) > 1:
        peaks.append(_highest_total(levels, hardware.rolled_up_until_s))
        if hardware.window_s:
            peaks += (_least_total_at_peak(each, levels, hardware.window_s) for each in levels)
    return _highest(peaks)


def _highest_total(timelines: list[Timeline], from_s: float) -> float:
    import numpy as np  # not at the top: the watcher imports the analyzers before it needs them

    # Each timeline joins the total with its first reading, and leaves it after its last.
    times_s = np.concatenate([np.append(t.times_s, t.times_s[-1] + 1e-6) for t in timelines])
    changes = np.concatenate([np.diff(t.values, prepend=0, append=0) for t in timelines])
    order = np.lexsort((changes, times_s))
    totals = changes[order].cumsum()
    return float((totals[times_s[order] >= from_s] if from_s else totals).max(initial=0))


def _least_total_at_peak(timeline: Timeline, everyone: list[Timeline], window_s: float) -> float:
    """In a roll-up, the others are only known to have held at least their window's low."""
    time_s = timeline.times_s[timeline.values.argmax()]
    total = timeline.peak
    for other in everyone:
        if other is not timeline and other.times_s[0] <= time_s <= other.times_s[-1]:
            first, last = other.times_s.searchsorted([time_s - window_s, time_s + window_s])
            total += other.values[max(first - 1, 0) : last + 1].min()
    return total
