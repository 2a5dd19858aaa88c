"""PyTorch's profiler."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stormlog._profilers.profiling import series_names
from stormlog._profilers.profiling.call_profilers import (
    CallProfiler,
    MemorySnapshot,
    ProfileResult,
    snapshot_of,
)
from stormlog._profilers.profiling.meters import INACTIVE, Region, resident
from stormlog._profilers.profiling.ticker import check_positive
from stormlog.plugin import Readings
from stormlog.torch._profilers.device import TorchMeter


class GPUMemoryProfiler(CallProfiler[MemorySnapshot, ProfileResult]):
    """Profiles one of PyTorch's accelerators, without resetting its peak counters.

    Tensors are counted only with `track_tensors`, which scans every object at both ends of a call.
    """

    _meter: TorchMeter

    def __init__(
        self,
        device: Any = None,
        track_tensors: bool = False,
        track_cpu_memory: bool = True,
        collect_stack_traces: bool = False,
        max_snapshots: int = 10000,
    ) -> None:
        check_positive("max_snapshots", max_snapshots)
        self.track_tensors, self.track_cpu_memory = track_tensors, track_cpu_memory
        self.collect_stack_traces = collect_stack_traces
        super().__init__(TorchMeter(device), max_snapshots)
        self.device = self._meter.device

    def _snapshot(self, readings: Readings, operation: str) -> MemorySnapshot:
        meter = self._meter
        figures = {
            "allocated_memory": meter.level(readings),
            "reserved_memory": meter.total(readings, series_names.RESERVED),
            "max_memory_allocated": meter.total(readings, series_names.ALLOCATED_PEAK),
            "max_memory_reserved": meter.total(readings, series_names.RESERVED_PEAK),
            "active_memory": meter.details().get("active"),
            "inactive_memory": meter.total(readings, INACTIVE),
            "cpu_memory": resident(readings) if self.track_cpu_memory else None,
        }
        traced = self.collect_stack_traces and operation != "monitor"
        stack = "".join(traceback.format_stack()[:-1]) if traced else None
        return snapshot_of(
            time.time(), figures, device_id=meter.device_id, operation=operation, stack_trace=stack
        )

    def _tensor_count(self) -> int:
        if not self.track_tensors:
            return 0
        wanted = (self.device.type, self._meter.device_id)
        found = self._instances(self._meter.torch.Tensor)
        return sum((t.device.type, t.device.index or 0) == wanted for t in found)

    def _begin(self, name: str, readings: Readings) -> Callable[[Region], ProfileResult]:
        before, totals = self._snapshot(readings, f"before_{name}"), self._meter.details()
        tensors = self._tensor_count()

        def conclude(region: Region) -> ProfileResult:
            after, now = self._snapshot(region.after, f"after_{name}"), self._meter.details()
            peak, made = region.peak_bytes, self._tensor_count() - tensors
            reserved = max(before.reserved_memory, after.reserved_memory)
            if after.max_memory_reserved != before.max_memory_reserved:
                reserved = max(reserved, after.max_memory_reserved)
            # Without running totals, the peak shows the least that can have been taken and freed.
            allocated, freed = (
                max(now.get(total, 0) - totals.get(total, 0), peak - end.allocated_memory)
                for total, end in (("allocated", before), ("freed", after))
            )
            highest = replace(
                after, allocated_memory=peak, reserved_memory=reserved, operation=f"peak_{name}"
            )
            return ProfileResult(
                *(name, region.duration_s, before, after, highest, allocated, freed),
                tensors_created=max(made, 0),
                tensors_deleted=max(-made, 0),
                peak_is_exact=region.exact,
            )

        return conclude

    def get_summary(self) -> dict[str, Any]:
        """Totals over all results and for each name, or only a `message` while there are none."""
        if not (results := list(self.results)):
            return {"message": "No profiling results available"}
        allocated = sum(result.memory_allocated for result in results)
        freed = sum(result.memory_freed for result in results)
        return self._summary() | {
            "device": str(self.device),
            "total_functions_profiled": len(self.function_stats),
            "total_execution_time": sum(result.execution_time for result in results),
            "total_memory_allocated": allocated,
            "total_memory_freed": freed,
            "net_memory_change": allocated - freed,
            "baseline_memory_usage": self._baseline,
            "monitoring_active": self._ticker is not None,
            "function_summaries": {
                name: _summarize(calls)
                for name, calls in dict(self.function_stats).items()
                if calls
            },
        }


def _summarize(calls: list[ProfileResult]) -> dict[str, Any]:
    seconds = sum(call.execution_time for call in calls)
    allocated = sum(call.memory_allocated for call in calls)
    return {
        "call_count": len(calls),
        "total_time": seconds,
        "avg_time": seconds / len(calls),
        "total_memory_allocated": allocated,
        "avg_memory_allocated": allocated / len(calls),
        "peak_memory": max(call.peak_memory_usage() for call in calls),
    }
