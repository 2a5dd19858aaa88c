"""Profilers that keep one result for each profiled call: the CPU's, and the base of the GPU's."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stormlog._base.wrapping import is_not_yet_run
from stormlog._model.interfaces import Readings
from stormlog._profilers.profiling.listener import log
from stormlog._profilers.profiling.meters import VIRTUAL, Meter, Region, resident
from stormlog._profilers.profiling.profiler import Profiler, Snapshot, name_of

Result = TypeVar("Result")
Self = TypeVar("Self", bound="CallProfiler[Any, Any]")


class CallProfiler(Profiler[Snapshot], Generic[Snapshot, Result]):
    def __init__(self, meter: Meter, max_snapshots: int | None = None) -> None:
        super().__init__(meter)
        self.max_snapshots = max_snapshots
        self.results: list[Result] = []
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
        self._start_sampling(interval, self._monitored)

    def _monitored(self, readings: Readings) -> None:
        self.snapshots.append(self._snapshot(readings, "monitor"))
        if self.max_snapshots:
            del self.snapshots[: -self.max_snapshots]

    def stop_monitoring(self) -> None:
        """Take a last snapshot, and stop."""
        self._stop_sampling()

    def clear_results(self) -> None:
        """Forget the results and snapshots, and take a new baseline."""
        self._clear()
        self.results.clear()
        self.function_stats.clear()
        self._peak = self._baseline = self._meter.level(self._meter.read())

    @staticmethod
    def _instances(cls: type) -> list[Any]:
        from stormlog._census.unreachable import instances

        return instances(cls)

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


class CPUMemoryProfiler(CallProfiler[CPUMemorySnapshot, CPUProfileResult]):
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


def snapshot_of(time_s: float, figures: dict[str, int | None], **more: Any) -> MemorySnapshot:
    """`figures` are its counters, with None for those that were not measured."""
    unmeasured = tuple(name for name, value in figures.items() if value is None)
    known: dict[str, Any] = {name: value or 0 for name, value in figures.items()}
    return MemorySnapshot(time_s, **known, **more, unmeasured=unmeasured)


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
