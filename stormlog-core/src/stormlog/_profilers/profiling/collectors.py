"""What a tracker reads: the interface that users subclass, and a meter behind that interface."""

import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass

from stormlog._model import series_names
from stormlog._model.interfaces import Readings
from stormlog._profilers.profiling.meters import INACTIVE, DeviceMeter, Meter

# A sample's counters, each with its name in a telemetry record.
COUNTERS = {
    "allocated_bytes": "allocator_allocated_bytes",
    "reserved_bytes": "allocator_reserved_bytes",
    "used_bytes": "device_used_bytes",
    "free_bytes": "device_free_bytes",
    "total_bytes": "device_total_bytes",
    "active_bytes": "allocator_active_bytes",
    "inactive_bytes": "allocator_inactive_bytes",
}


@dataclass(frozen=True)
class DeviceMemorySample:
    """One reading of a device. What was not measured is None."""

    allocated_bytes: int | None
    reserved_bytes: int | None
    used_bytes: int | None
    free_bytes: int | None
    total_bytes: int | None
    active_bytes: int | None
    inactive_bytes: int | None
    device_id: int


@dataclass(frozen=True)
class DeviceMemoryCapabilities:
    """Which counters a collector measures. A tracker leaves out the others."""

    backend: str
    telemetry_collector: str
    sampling_source: str
    supports_allocator_allocated: bool = False
    supports_allocator_reserved: bool = False
    supports_allocator_active: bool = False
    supports_allocator_inactive: bool = False
    supports_device_used: bool = False
    supports_device_free: bool = False
    supports_device_total: bool = False
    supports_native_allocator_history: bool = False
    supports_fragmentation_analysis: bool = False
    supports_allocator_attribution: bool = False
    supports_bounded_profiling: bool = False


class DeviceMemoryCollector(ABC):
    """Subclass this to track a device of your own with `MemoryTracker(collector=...)`."""

    @abstractmethod
    def name(self) -> str:
        """The backend's name, such as "cuda"."""

    @abstractmethod
    def is_available(self) -> bool:
        """Whether the device can be read on this machine."""

    @abstractmethod
    def sample(self) -> DeviceMemorySample:
        """Read the device. If this raises or hangs, it is retried with back-off."""

    @abstractmethod
    def capabilities(self) -> DeviceMemoryCapabilities:
        """Which counters `sample` fills."""


def empty_sample(device_id: int) -> DeviceMemorySample:
    return DeviceMemorySample(**dict.fromkeys(COUNTERS), device_id=device_id)


def supported(capabilities: DeviceMemoryCapabilities) -> list[str]:
    flags = {name: f"supports_{field.removesuffix('_bytes')}" for name, field in COUNTERS.items()}
    return [name for name, flag in flags.items() if getattr(capabilities, flag)]


def checked(sample: DeviceMemorySample, counters: list[str]) -> DeviceMemorySample:
    """Keep `counters`, as plain integers. A sample that no reader would accept is a ValueError."""
    values: dict[str, int | None] = dict.fromkeys(COUNTERS)
    for name in counters:
        if (value := getattr(sample, name)) is not None:
            if value < 0 or value != int(value):
                raise ValueError(f"{COUNTERS[name]} must be a whole number >= 0, not {value}")
            values[name] = int(value)
    if not any(value is not None for value in values.values()):
        raise ValueError("the sample has none of the counters that the collector supports")
    for name in ("used_bytes", "free_bytes"):
        if (total := values["total_bytes"]) is not None and (values[name] or 0) > total:
            raise ValueError(f"{COUNTERS[name]} cannot exceed device_total_bytes")
    return DeviceMemorySample(**values, device_id=operator.index(sample.device_id))


class MeterCollector(DeviceMemoryCollector):
    def __init__(self, meter: Meter, telemetry_collector: str) -> None:
        self.meter, self._telemetry_collector = meter, telemetry_collector
        self._last = empty_sample(meter.device_id)

    def name(self) -> str:
        return self.meter.backend

    def is_available(self) -> bool:
        return True

    def sample(self) -> DeviceMemorySample:
        return self.sample_of(self.meter.read())

    def sample_of(self, readings: Readings) -> DeviceMemorySample:
        meter, level = self.meter, self.meter.level(readings)
        if not isinstance(meter, DeviceMeter):
            # A frozen dataclass is slow to build.
            if (sample := self._last).allocated_bytes != level:
                figures = (level, level, level, None, None, None, None)
                sample = self._last = DeviceMemorySample(*figures, meter.device_id)
            return sample
        reserved = meter.total(readings, series_names.RESERVED)
        # These frameworks do not ask the driver, so what they hold is all that is known to be used.
        used = level if reserved is None else reserved
        total = meter.capacity_bytes
        if total is not None and used > total:  # unified memory can exceed the limit
            total = None
        inactive = meter.total(readings, INACTIVE)
        return DeviceMemorySample(
            level, reserved, used, None, total, None, inactive, meter.device_id
        )

    def capabilities(self) -> DeviceMemoryCapabilities:
        meter = self.meter
        gauges = meter.gauges if isinstance(meter, DeviceMeter) else (series_names.RESERVED,)
        return DeviceMemoryCapabilities(
            meter.backend,
            self._telemetry_collector,
            meter.source,
            supports_allocator_allocated=True,
            supports_allocator_reserved=series_names.RESERVED in gauges,
            supports_allocator_inactive=INACTIVE in gauges,
            supports_device_used=True,
            supports_device_total=meter.on_device,
            supports_fragmentation_analysis=INACTIVE in gauges,
            supports_allocator_attribution=True,
            supports_bounded_profiling=True,
        )
