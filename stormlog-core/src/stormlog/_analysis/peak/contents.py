"""What filled each device when it was fullest, of the moments at which a census was taken."""

import attrs

from stormlog._model import series_names
from stormlog._model.observations import Census, DeviceContents
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Process

# A process is counted again when an array has reached its holder, and may be a little smaller then.
_AS_FULL = 0.99


@attrs.frozen(kw_only=True)
class PeakContents:
    contents: DeviceContents
    process: Process | None
    time_s: float
    # That process's own peak on the device. A census can only come near it.
    peak_bytes: int | None


def peak_contents(recording: Recording) -> list[PeakContents]:
    fullest: dict[str, tuple[Census, DeviceContents]] = {}
    highest: dict[str, int] = {}
    for census in recording.events(Census):
        for contents in census.devices:
            device, level = contents.device, _level(contents)
            highest[device] = max(level, highest.get(device, 0))
            is_again = device in fullest and fullest[device][0].process == census.process
            if level >= (_AS_FULL if is_again else 1) * highest[device]:
                fullest[device] = census, contents
    return [
        PeakContents(
            contents=contents,
            process=census.process,
            time_s=census.time_s,
            peak_bytes=_peak(recording, device, census.process),
        )
        for device, (census, contents) in sorted(
            fullest.items(), key=lambda d: (d[0] == HOST, d[0])
        )
    ]


def _level(contents: DeviceContents) -> int:
    return sum(contents.roles.values()) if contents.used_bytes is None else contents.used_bytes


def _peak(recording: Recording, device: str, process: Process | None) -> int | None:
    on_host = (series_names.RSS_PEAK, series_names.RSS)
    names = on_host if device == HOST else (series_names.ALLOCATED_PEAK, series_names.ALLOCATED)
    timelines = [t for n in names for t in recording.timelines(n, device=device, process=process)]
    return max((int(timeline.peak) for timeline in timelines), default=None)
