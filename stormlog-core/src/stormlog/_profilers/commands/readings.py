"""One device's counters at each interval of a recording, which stores only their changes."""

from dataclasses import dataclass

import numpy as np

from stormlog._analysis.peak.devices import DeviceUse, device_uses
from stormlog._analysis.timelines.hardware import hardware_of
from stormlog._analysis.timelines.levels import Floats, held
from stormlog._model import series_names
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST
from stormlog._storage.write.writer import REPEAT_S

LEVEL = "allocator_allocated_bytes"
# All that is read here, or that tells the devices apart.
SERIES = (
    *(series_names.JOB, series_names.RSS, series_names.USED, series_names.DRIVER),
    *(series_names.ALLOCATED, series_names.ALLOCATED_PEAK),
    *(series_names.RESERVED, series_names.INACTIVE_SPLIT),
)
_SILENT_S = 2 * REPEAT_S


@dataclass(frozen=True)
class Readings:
    use: DeviceUse
    source: str
    times_s: Floats
    counters: dict[str, Floats]

    @property
    def levels(self) -> Floats:
        return self.counters[LEVEL]


def readings_of(
    recording: Recording,
    device: str | int | None,
    interval_s: float,
    since_s: float,
    until_s: float,
) -> Readings:
    """`device` is the host, an accelerator's index, or None for the fullest accelerator.

    If the job was not seen there, these are the host's.
    """
    uses, ending = device_uses(recording), device if device == HOST else f":{device}"
    chosen = [use for use in uses if device is None or use.name.endswith(ending)]
    unseen = DeviceUse(name=HOST, peak_bytes=None, capacity_bytes=None)
    use = next(iter(chosen or [use for use in uses if use.name == HOST]), unseen)
    source, parts = _timelines(recording, use.name)
    if not parts[LEVEL]:
        return Readings(use, "unavailable", np.empty(0), {LEVEL: np.empty(0)})
    start_s = min(timeline.times_s[0] for timeline in parts[LEVEL])
    end_s = max(timeline.times_s[-1] for timeline in parts[LEVEL])
    # A recorder stores its last reading. The watcher cannot, as the process is gone by then.
    end_s = min(until_s, end_s + (REPEAT_S if use.name == HOST else 0))
    times_s = np.arange(start_s, end_s + 1e-6, interval_s)
    times_s = times_s[times_s >= since_s]
    # Half an interval on, so that a reading that came a little late still counts for its turn.
    asked_s = times_s + interval_s / 2

    def total(timelines: list[Timeline]) -> Floats:
        present = (asked_s <= t.times_s[-1] + _SILENT_S + interval_s for t in timelines)
        levels = [held(t, asked_s) * there for t, there in zip(timelines, present, strict=True)]
        return np.asarray(np.sum(levels, axis=0))

    return Readings(use, source, times_s, {name: total(own) for name, own in parts.items() if own})


def on_host(recording: Recording) -> list[Timeline]:
    """The total of the job's processes with shared pages counted once, or else its first's."""
    return recording.timelines(series_names.JOB)[:1] or recording.timelines(series_names.RSS)[:1]


def _timelines(recording: Recording, device: str) -> tuple[str, dict[str, list[Timeline]]]:
    """Where the level comes from, and for each counter the timelines that add up to it."""
    if device == HOST:
        copies = (LEVEL, "allocator_reserved_bytes", "device_used_bytes")
        return "process_rss", dict.fromkeys(copies, on_host(recording))
    hardware = next(each for each in hardware_of(recording) if each.name == device)
    allocated, driver = (
        hardware.timelines(series_names.ALLOCATED),
        hardware.timelines(series_names.DRIVER),
    )
    return "device_allocator" if allocated else "device_driver", {
        LEVEL: allocated or driver,
        "allocator_reserved_bytes": hardware.timelines(series_names.RESERVED),
        "allocator_inactive_bytes": hardware.timelines(series_names.INACTIVE_SPLIT),
        # The job's share and not the whole device, so that no neighbour shows as its gap.
        "device_used_bytes": driver,
    }
