"""JAX's profiler."""

import time
from dataclasses import dataclass, field
from typing import Any

from stormlog._profilers.profiling import MIB
from stormlog._profilers.profiling.meters import resident
from stormlog._profilers.profiling.series_profiler import Profiled, SeriesProfiler
from stormlog._profilers.profiling.series_tracker import Sourced
from stormlog.jax._profilers.device import jax_meter, resolve_devices, statistics, waiter
from stormlog.jax.tracker import InMegabytes
from stormlog.plugin import Readings

__all__ = ["JAXMemoryProfiler", "MemorySnapshot", "ProfileResult"]


@dataclass
class MemorySnapshot:
    """The memory at one time. Unless `device_memory_available`, the device's 0 means nothing."""

    timestamp: float
    name: str
    device_memory_bytes: int
    cpu_memory_bytes: int
    device_id: int
    device_memory_reserved_bytes: int = 0
    memory_stats: dict[str, int] = field(default_factory=dict)
    operation_name: str | None = None
    device_memory_available: bool = True
    device_memory_unavailable_reason: str | None = None

    @property
    def device_memory_mb(self) -> float:
        return self.device_memory_bytes / MIB

    @property
    def cpu_memory_mb(self) -> float:
        return self.cpu_memory_bytes / MIB

    @property
    def device_memory_reserved_mb(self) -> float:
        return self.device_memory_reserved_bytes / MIB


@dataclass
class ProfileResult(Profiled, Sourced, InMegabytes):
    """All that a profiler measured. `memory_source` says of which memory."""

    peak_memory_bytes: int
    average_memory_bytes: int
    min_memory_bytes: int
    snapshots: list[MemorySnapshot] = field(default_factory=list)
    function_profiles: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def memory_usage(self) -> list[int]:
        """The snapshots' levels, in bytes."""
        return [
            each.device_memory_bytes if each.device_memory_available else each.cpu_memory_bytes
            for each in self.snapshots
        ]


class JAXMemoryProfiler(SeriesProfiler[MemorySnapshot]):
    """Profiles the sum over some of JAX's devices, or on the CPU the process's resident memory.

    Either argument is an index, a platform ("cpu", "gpu", "tpu", "metal") or "all", a device, a
    mesh, a sharding, or a list of those. A region waits at its end for the work that it queued.
    """

    _BLOCK, _SESSION, _CONTINUOUS = ("before", "after"), "session", "continuous_{}"

    def __init__(self, device_index: Any = 0, *, device: Any = None) -> None:
        self._devices = resolve_devices(device_index if device is None else device)
        super().__init__(jax_meter(self._devices))
        self._meter.wait = waiter(self._devices)

    def _snapshot(self, name: str, readings: Readings, operation: str | None) -> MemorySnapshot:
        meter = self._meter
        stats = statistics(self._devices) if meter.on_device else {}
        level = meter.level(readings) if meter.on_device else 0
        # Without a pool, as on a TPU, what is in use is all that is held.
        reserved = stats.get("pool_bytes", level)
        return MemorySnapshot(
            *(time.time(), name, level, resident(readings), meter.device_id, reserved, stats),
            *(operation, meter.on_device, meter.reason),
        )

    def _add_call(
        self, profile: dict[str, Any], peak: int, change: int, ends: list[MemorySnapshot]
    ) -> None:
        profile["peak_memory_bytes"] = max(profile.get("peak_memory_bytes", 0), peak)
        profile["total_memory_delta"] = profile.get("total_memory_delta", 0) + change
        profile["last_memory_delta"] = change
        profile["device_memory_available"] = self._meter.on_device

    def get_results(self) -> ProfileResult:
        """What has been measured since the start or the last `reset`."""
        (peak, average, lowest), fields = self._totals()
        return ProfileResult(
            peak_memory_bytes=peak,
            average_memory_bytes=round(average),
            min_memory_bytes=lowest,
            **fields,
        )
