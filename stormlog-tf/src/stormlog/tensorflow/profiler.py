"""TensorFlow's profiler."""

import time
from dataclasses import dataclass, field
from typing import Any

from stormlog._profilers.profiling import MIB
from stormlog._profilers.profiling.meters import resident
from stormlog._profilers.profiling.series_profiler import Profiled, SeriesProfiler
from stormlog._profilers.profiling.series_tracker import Sourced
from stormlog.plugin import Readings
from stormlog.tensorflow._profilers.device import tf_meter

__all__ = ["MemorySnapshot", "ProfileResult", "TFMemoryProfiler"]

# TensorFlow has no counters for these.
_UNMEASURED = ("gpu_memory_reserved_mb", "gpu_utilization", "num_tensors", "tensor_sizes")
_UNMEASURED_ON_HOST = ("gpu_memory_mb", *_UNMEASURED)
_UNMEASURED_TOTALS = ("total_allocations", "total_deallocations", "tensor_lifecycle")


@dataclass
class MemorySnapshot:
    """The memory at one time. The fields that `unmeasured` names are empty and mean nothing."""

    timestamp: float
    name: str
    gpu_memory_mb: float
    cpu_memory_mb: float
    gpu_memory_reserved_mb: float
    gpu_utilization: float
    num_tensors: int
    tensor_sizes: dict[str, float] = field(default_factory=dict)
    operation_name: str | None = None
    device_memory_available: bool = True
    device_memory_unavailable_reason: str | None = None
    unmeasured: tuple[str, ...] = ()


@dataclass
class ProfileResult(Profiled, Sourced):
    """All that a profiler measured, in MB. `memory_source` says of which memory."""

    peak_memory_mb: float
    average_memory_mb: float
    min_memory_mb: float
    total_allocations: int
    total_deallocations: int
    snapshots: list[MemorySnapshot] = field(default_factory=list)
    function_profiles: dict[str, dict[str, Any]] = field(default_factory=dict)
    tensor_lifecycle: dict[str, Any] = field(default_factory=dict)
    unmeasured: tuple[str, ...] = ()

    @property
    def memory_usage(self) -> list[float]:
        """The snapshots' levels, in MB."""
        return [
            each.gpu_memory_mb if each.device_memory_available else each.cpu_memory_mb
            for each in self.snapshots
        ]


class TFMemoryProfiler(SeriesProfiler[MemorySnapshot]):
    """Profiles one of TensorFlow's devices, or on the CPU the process's resident memory.

    Tensors are not counted, whatever `enable_tensor_tracking` is. `stormlog.inspect()` lists them.
    """

    _BLOCK, _SESSION, _CONTINUOUS = ("start", "end"), "context", "continuous"

    def __init__(self, device: str | None = None, enable_tensor_tracking: bool = True) -> None:
        self.device, meter = tf_meter(device)
        self.enable_tensor_tracking = enable_tensor_tracking
        super().__init__(meter)

    def _snapshot(self, name: str, readings: Readings, operation: str | None) -> MemorySnapshot:
        meter = self._meter
        gpu_mb = meter.level(readings) / MIB if meter.on_device else 0.0
        return MemorySnapshot(
            *(time.time(), name, gpu_mb, resident(readings) / MIB, 0.0, 0.0, 0, {}, operation),
            meter.on_device,
            meter.reason,
            _UNMEASURED if meter.on_device else _UNMEASURED_ON_HOST,
        )

    def _add_call(
        self, profile: dict[str, Any], peak: int, change: int, ends: list[MemorySnapshot]
    ) -> None:
        profile["total_memory_used"] = profile.get("total_memory_used", 0.0) + change / MIB
        profile["peak_memory"] = max(profile.get("peak_memory", 0.0), peak / MIB)
        profile.setdefault("snapshots", []).extend(ends)

    def get_results(self) -> ProfileResult:
        """What has been measured since the start or the last `reset`."""
        (peak, average, lowest), fields = self._totals()
        return ProfileResult(
            peak_memory_mb=peak / MIB,
            average_memory_mb=average / MIB,
            min_memory_mb=lowest / MIB,
            total_allocations=0,
            total_deallocations=0,
            unmeasured=_UNMEASURED_TOTALS,
            **fields,
        )
