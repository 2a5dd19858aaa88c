"""What TensorFlow's and JAX's profilers share: a list of snapshots, and totals for each name."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from stormlog._model.interfaces import Readings
from stormlog._profilers.profiling.meters import Meter, Region
from stormlog._profilers.profiling.profiler import Profiler, Snapshot, decorator
from stormlog._profilers.profiling.series_tracker import Timed

Self = TypeVar("Self", bound="SeriesProfiler[Any]")


class Profiled(Timed):
    """What both kinds of result derive from their fields."""

    peak_memory_mb: Any
    min_memory_mb: Any
    snapshots: list[Any]

    @property
    def memory_growth_rate(self) -> float:
        """From the minimum to the peak, in MB/s."""
        return self._rate(self.peak_memory_mb - self.min_memory_mb)

    @property
    def timestamps(self) -> list[float]:
        """The snapshots' times."""
        return [snapshot.timestamp for snapshot in self.snapshots]


class SeriesProfiler(Profiler[Snapshot]):
    # How snapshots are named: at the ends of a block, of `with profiler:`, and in between.
    _BLOCK: tuple[str, str]
    _SESSION: str
    _CONTINUOUS: str

    def __init__(self, meter: Meter) -> None:
        super().__init__(meter)
        self._sessions: list[AbstractContextManager[object]] = []
        self.function_profiles: dict[str, dict[str, Any]] = {}
        self.reset()

    def _snapshot(self, name: str, readings: Readings, operation: str | None) -> Snapshot:
        raise NotImplementedError

    def _add_call(
        self, profile: dict[str, Any], peak: int, change: int, ends: list[Snapshot]
    ) -> None:
        """Add one call's memory to its name's totals."""
        raise NotImplementedError

    def _take(self, name: str, readings: Readings, operation: str | None = None) -> Snapshot:
        level = self._meter.level(readings)
        with self._lock:
            self.snapshots.append(snapshot := self._snapshot(name, readings, operation))
            self._points.append((time.time(), level))
            self._peak = max(self._peak, level)
        return snapshot

    @contextmanager
    def _region(
        self, name: str, ends: tuple[str, str] = ("before", "after"), *, is_call: bool = True
    ) -> Iterator[Snapshot]:
        region, before = Region(self._meter), None
        try:
            before = self._take(f"{name}_{ends[0]}", region.before, name)
            yield before
        finally:
            region.end(self._finish, name, ends[1], before if is_call else None)

    def _finish(self, region: Region, name: str, end: str, before: Snapshot | None) -> None:
        """With the snapshot from `before`, the region counts as a call."""
        with self._lock:
            after = self._take(f"{name}_{end}", region.after, name)
            self._peak = max(self._peak, region.peak_bytes)
            if before is None:
                return
            change = self._meter.level(region.after) - self._meter.level(region.before)
            profile = self.function_profiles.setdefault(name, {})
            profile["calls"] = profile.get("calls", 0) + 1
            profile["total_duration"] = profile.get("total_duration", 0) + region.duration_s
            profile["peak_is_exact"] = profile.get("peak_is_exact", True) and region.exact
            self._add_call(profile, region.peak_bytes, change, [before, after])

    def profile_function(
        self, func: Callable[..., Any] | None = None, *, name: str | None = None
    ) -> Any:
        """Decorate a function, so that each call is profiled. It returns its own value."""
        return decorator(func, name, self._region)

    def profile_context(self, name: str = "context") -> AbstractContextManager[Snapshot]:
        """Profile a block, also if it raises. It yields the snapshot from its start."""
        return self._region(name, self._BLOCK)

    def capture_snapshot(
        self, name: str = "snapshot", operation_name: str | None = None
    ) -> Snapshot:
        """Read the memory now, and add that to the results."""
        return self._take(name, self._meter.read(), operation_name)

    def start_continuous_profiling(self, interval: float = 1.0) -> None:
        """Take a snapshot every `interval` seconds."""
        names = map(self._CONTINUOUS.format, itertools.count())
        self._start_sampling(interval, lambda readings: self._take(next(names), readings))

    def stop_continuous_profiling(self) -> None:
        """Take a last snapshot, and stop."""
        self._stop_sampling()

    def reset(self) -> None:
        """Forget all that was measured."""
        with self._lock:
            self._clear()
            self.function_profiles.clear()
            self._points: list[tuple[float, int]] = []

    def _totals(self) -> tuple[tuple[int, float, int], dict[str, Any]]:
        """The peak, average and lowest level, and the fields that both kinds of result have."""
        with self._lock:
            times = [when for when, _ in self._points]
            levels = [level for _, level in self._points] or [0]
            return (self._peak, sum(levels) / len(levels), min(levels)), {
                "start_time": times[0] if times else (now := time.time()),
                "end_time": times[-1] if times else now,
                "snapshots": list(self.snapshots),
                "function_profiles": {n: dict(p) for n, p in self.function_profiles.items()},
                **self._meter.origin(bool(times)),
            }

    def __enter__(self: Self) -> Self:
        session = self._region(self._SESSION, ("start", "end"), is_call=False)
        session.__enter__()
        self._sessions.append(session)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_continuous_profiling()
        self._sessions.pop().__exit__(None, None, None)
