"""What a report says of a recording that a reader made from another tool's file."""

from typing import cast

import attrs

from stormlog._analysis.peak.devices import DeviceUse, device_use
from stormlog._analysis.status import Status
from stormlog._analysis.timelines.hardware import Hardware, hardware_of
from stormlog._model import series_names
from stormlog._model.events import Imported
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Finding


@attrs.frozen(kw_only=True)
class FileRead:
    format: str
    partial: bool
    # It describes one moment, and the devices' allocated and reserved bytes are as of then.
    dump: bool
    figures: dict[str, int | None]


def file_read(recording: Recording) -> FileRead | None:
    for read in recording.events(Imported):
        return FileRead(
            format=read.format, partial=bool(read.partial), dump=read.dump, figures=read.figures
        )
    return None


def status_in_file(
    recording: Recording, recorded: Status, findings: list[Finding]
) -> Status | None:
    read = next(iter(recording.events(Imported)), None)
    if read is None or recorded != "incomplete":
        return recorded
    if any(f.kind == "oom" and (f.severity == "critical" or f.accepted) for f in findings):
        return "oom"
    return cast(Status | None, read.status or ("incomplete" if read.partial else None))


def devices_in_file(file: FileRead, recording: Recording) -> list[DeviceUse]:
    """Every device that the file has figures for, since it cannot know which the job used."""
    uses = filter(None, (_use(file, recording, hardware) for hardware in hardware_of(recording)))
    return sorted(uses, key=lambda use: (use.name == HOST, -(use.peak_bytes or 0), use.name))


def _use(file: FileRead, recording: Recording, hardware: Hardware) -> DeviceUse | None:
    use, capacity = device_use(recording, hardware), hardware.capacity_bytes()
    level = hardware.timeline(series_names.ALLOCATED) or hardware.timeline(series_names.USED)
    if use is None and level:
        name, host = hardware.name, hardware.host or None
        use = DeviceUse(name=name, peak_bytes=int(level.peak), capacity_bytes=capacity, host=host)
    if use is None or not file.dump:
        return use

    def last(name: str) -> int | None:
        timelines = hardware.timelines(name)
        return int(sum(timeline.last for timeline in timelines)) if timelines else None

    return attrs.evolve(
        use,
        allocated_bytes=last(series_names.ALLOCATED),
        reserved_bytes=last(series_names.RESERVED),
    )
