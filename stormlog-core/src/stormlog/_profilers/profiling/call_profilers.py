"""`GPUMemoryProfiler` and `CPUMemoryProfiler`, which keep one result for each profiled call."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from stormlog._base.wrapping import is_not_yet_run
from stormlog._model import series_names
from stormlog._model.interfaces import Readings
from stormlog._profilers.profiling.listener import log
from stormlog._profilers.profiling.meters import INACTIVE, VIRTUAL, Meter, Region, resident
from stormlog._profilers.profiling.ticker import Ticker, check_positive
from stormlog.torch._profilers.device import TorchMeter

Snapshot = TypeVar("Snapshot")
Result = TypeVar("Result")
Self = TypeVar("Self", bound="_CallProfiler[Any, Any]")


def name_of(function: object) -> str:
    """A partial or a model has no name of its own."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


class _CallProfiler(Generic[Snapshot, Result]):
    def __init__(self, meter: Meter, max_snapshots: int | None = None) -> None:
        self._meter, self.max_snapshots = meter, max_snapshots
        self._ticker: Ticker[Readings] | None = None
        self._peak = 0
        self.results: list[Result] = []
        self.snapshots: list[Snapshot] = []
        self.function_stats: dict[str, list[Result]] = {}
        self.clear_results()

    def _snapshot(self, readings: Readings, operation: str) -> Snapshot:
        raise NotImplementedError

    def _begin(self, name: str, readings: Readings) -> Callable[[Region], Result]:
        """Note the start of a region, and return what makes its result."""
        raise NotImplementedError

    def _open(self, name: str) -> tuple[Region, Callable[[Region], Result]]:
        region = Region(self._meter)
        try:
            return region, self._begin(name, region.before)
        except BaseException:
            region.end(bool)
            raise

    def _finish(self, region: Region, name: str, conclude: Callable[[Region], Result]) -> Result:
        self.results.append(result := conclude(region))
        self.function_stats.setdefault(name, []).append(result)
        self._peak = max(self._peak, region.peak_bytes)
        return result

    def profile_function(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Result:
        """Call `func` now, and return what was measured instead of its value."""
        region, conclude = self._open(name := name_of(func))
        try:
            # It is held until the region ends, as the caller would hold it.
            value = func(*args, **kwargs)
        finally:
            result = region.end(self._finish, name, conclude)
        if is_not_yet_run(value):
            log.warning(
                "%s returned a %s that nothing runs, so its work was not measured. Profile the"
                " code that uses it.",
                name,
                type(value).__name__,
            )
        del value
        if result is None:
            raise RuntimeError(f"{name} ran, but the memory could not be read after it.")
        return result

    @contextmanager
    def profile_context(self: Self, name: str = "context") -> Iterator[Self]:
        """Add the block's result to `results`, also if it raises."""
        region, conclude = self._open(name)
        try:
            yield self
        finally:
            region.end(self._finish, name, conclude)

    def start_monitoring(self, interval: float = 0.1) -> None:
        """Add to `snapshots` every `interval` seconds."""
        check_positive("interval", interval)
        if self._ticker is None:
            self._monitoring = self._meter.watch()
            self._ticker = Ticker(interval, self._meter.read, self._monitored)
            self._ticker.begin()

    def _monitored(self, readings: Readings) -> None:
        self._monitoring.observe(readings)
        self._peak = max(self._peak, self._meter.peak(self._monitoring))
        self.snapshots.append(self._snapshot(readings, "monitor"))
        if self.max_snapshots:
            del self.snapshots[: -self.max_snapshots]

    def stop_monitoring(self) -> None:
        """Take a last snapshot, and stop."""
        ticker, self._ticker = self._ticker, None
        if ticker:
            ticker.halt()

    def clear_results(self) -> None:
        """Forget the results and snapshots, and take a new baseline."""
        for kept in (self.results, self.snapshots, self.function_stats):
            kept.clear()
        self._monitoring = self._meter.watch()
        self._peak = self._baseline = self._meter.peak(self._monitoring)

    def _summary(self) -> dict[str, Any]:
        now = self._meter.level(self._meter.read())
        return {
            "snapshots_collected": len(self.snapshots),
            "peak_memory_usage": self._peak,
            "current_memory_usage": now,
            "memory_change_from_baseline": now - self._baseline,
            "total_function_calls": len(self.results),
        }

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_monitoring()


@dataclass
class CPUMemorySnapshot:
    """The process's memory, and its use of the CPU since the snapshot before."""

    timestamp: float
    rss: int
    vms: int
    cpu_percent: float

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass
class CPUProfileResult:
    """One profiled call. Unless `peak_is_exact`, `peak_rss` is the highest of fast samples."""

    name: str
    duration: float
    snapshot_before: CPUMemorySnapshot
    snapshot_after: CPUMemorySnapshot
    peak_rss: int
    peak_is_exact: bool = False

    def memory_diff(self) -> int:
        return self.snapshot_after.rss - self.snapshot_before.rss

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "duration": self.duration,
            "memory_diff": self.memory_diff(),
            "peak_rss": self.peak_rss,
            "peak_is_exact": self.peak_is_exact,
            "before": self.snapshot_before.to_dict(),
            "after": self.snapshot_after.to_dict(),
        }


class CPUMemoryProfiler(_CallProfiler[CPUMemorySnapshot, CPUProfileResult]):
    """Profiles the process's resident memory. It needs no framework."""

    def __init__(self) -> None:
        self._clocks = time.monotonic(), time.process_time()
        super().__init__(Meter())

    def _snapshot(self, readings: Readings, operation: str = "") -> CPUMemorySnapshot:
        then_s, spent_then_s = self._clocks
        now_s, spent_s = self._clocks = time.monotonic(), time.process_time()
        percent = 100 * (spent_s - spent_then_s) / (now_s - then_s) if now_s > then_s else 0.0
        if (virtual := readings[VIRTUAL]) is None:
            import psutil

            virtual = psutil.Process().memory_info().vms
        return CPUMemorySnapshot(time.time(), resident(readings), int(virtual), percent)

    def _begin(self, name: str, readings: Readings) -> Callable[[Region], CPUProfileResult]:
        before = self._snapshot(readings)
        return lambda region: CPUProfileResult(
            name,
            region.duration_s,
            before,
            self._snapshot(region.after),
            region.peak_bytes,
            region.exact,
        )

    def get_summary(self) -> dict[str, Any]:
        """The peak over all profiled calls and monitoring, and the change from the baseline."""
        return {"mode": "cpu", **self._summary(), "baseline_rss": self._baseline}


@dataclass
class MemorySnapshot:
    """An accelerator's counters. The fields that `unmeasured` names hold 0 and mean nothing."""

    timestamp: float
    allocated_memory: int
    reserved_memory: int
    max_memory_allocated: int
    max_memory_reserved: int
    active_memory: int
    inactive_memory: int
    cpu_memory: int
    device_id: int = 0
    operation: str | None = None
    stack_trace: str | None = None
    unmeasured: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields, with None for those that were not measured."""
        fields = {name: value for name, value in vars(self).items() if name != "unmeasured"}
        return fields | dict.fromkeys(self.unmeasured)


@dataclass
class ProfileResult:
    """One profiled call. Unless `peak_is_exact`, the peak is the highest of fast samples."""

    function_name: str
    execution_time: float
    memory_before: MemorySnapshot
    memory_after: MemorySnapshot
    memory_peak: MemorySnapshot
    memory_allocated: int
    memory_freed: int
    tensors_created: int
    tensors_deleted: int
    call_count: int = 1
    peak_is_exact: bool = False

    def memory_diff(self) -> int:
        return self.memory_after.allocated_memory - self.memory_before.allocated_memory

    def peak_memory_usage(self) -> int:
        return self.memory_peak.allocated_memory

    def to_dict(self) -> dict[str, Any]:
        fields = {
            name: value.to_dict() if isinstance(value, MemorySnapshot) else value
            for name, value in vars(self).items()
        }
        derived = {"memory_diff": self.memory_diff(), "peak_memory_usage": self.peak_memory_usage()}
        return fields | derived


class GPUMemoryProfiler(_CallProfiler[MemorySnapshot, ProfileResult]):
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
        return MemorySnapshot(
            time.time(),
            **dict[str, Any]({name: value or 0 for name, value in figures.items()}),
            device_id=meter.device_id,
            operation=operation,
            stack_trace="".join(traceback.format_stack()[:-1]) if traced else None,
            unmeasured=tuple(name for name, value in figures.items() if value is None),
        )

    def _tensor_count(self) -> int:
        if not self.track_tensors:
            return 0
        from stormlog._census.unreachable import instances

        wanted = (self.device.type, self._meter.device_id)
        found = instances(self._meter.torch.Tensor)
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
