"""What events measured, apart from the zeros and copies with which 0.4 fills the rest."""

from collections.abc import Iterable
from dataclasses import dataclass

from stormlog._model.recording import grouped
from stormlog._model.records import HOST
from stormlog._profilers.formats.events import TelemetryEventV4

# The collector of a file that does not say whether it measured the host or a device.
UNNAMED = "legacy.unnamed_device"


@dataclass(frozen=True)
class Stream:
    """One process's readings of one device, in time order."""

    device: str
    samples: list[TelemetryEventV4]
    peaks: list[TelemetryEventV4]
    # All events of the process's session, also those that measured nothing.
    events: list[TelemetryEventV4]

    def counter(self, name: str) -> list[int | None]:
        return [measured(event, name) for event in self.samples]

    @property
    def total_bytes(self) -> int | None:
        return max(filter(None, self.counter("device_total_bytes")), default=None)

    @property
    def levels(self) -> list[int | None]:
        """What the process held, or where a collector cannot tell, what the device did."""
        allocated = self.counter("allocator_allocated_bytes")
        known = any(level is not None for level in allocated)
        return allocated if known else self.counter("device_used_bytes")

    @property
    def points(self) -> list[tuple[float, int | None]]:
        """Each sample's time in seconds, and its level."""
        pairs = zip(self.samples, self.levels, strict=True)
        return [(event.timestamp_ns / 1e9, level) for event, level in pairs]


def streams_of(events: Iterable[TelemetryEventV4]) -> list[Stream]:
    ordered = sorted(events, key=lambda event: event.timestamp_ns)
    streams = []
    for own in grouped(ordered, lambda event: (event.session_id, event.rank)).values():
        for device, readings in grouped(filter(_has_level, own), device_of).items():
            # An early tracker wrote its readings only as allocations and peaks.
            samples = [event for event in readings if event.event_type == "sample"] or readings
            end_ns = samples[-1].timestamp_ns
            peaks = [e for e in readings if e.event_type == "peak" and e.timestamp_ns <= end_ns]
            streams.append(Stream(device, samples, peaks, own))
    return streams


def _has_level(event: TelemetryEventV4) -> bool:
    levels = (measured(event, name) for name in ("allocator_allocated_bytes", "device_used_bytes"))
    return any(level is not None for level in levels)


def measured(event: TelemetryEventV4, name: str) -> int | None:
    value: int | None = getattr(event, name)
    if value != 0:
        return value
    degraded = event.metadata.get("collector_health_status") == "unhealthy"
    missing = name in str(event.metadata.get("collector_partial_fields"))
    is_real = event.event_type == "sample" and device_of(event) != HOST
    return 0 if is_real and not (degraded or missing) else None


def device_of(event: TelemetryEventV4) -> str:
    stated = event.metadata["memory_capabilities"]
    backend, source = stated["backend"], event.metadata.get("memory_source")
    copies = {event.allocator_reserved_bytes, event.device_used_bytes} - {None}
    like_rss = copies <= {event.allocator_allocated_bytes}
    if backend == "cpu" or source == "process_rss" or (event.device_id < 0 and like_rss):
        return HOST
    if event.collector == UNNAMED or event.device_id < 0:
        return "device"
    prefix = {"tensorflow": "GPU", "rocm": "cuda", "unknown": "device"}.get(backend, backend)
    return f"{prefix}:{event.device_id}"
