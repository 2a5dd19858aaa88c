"""What TensorFlow's and JAX's profilers share: a list of snapshots, and totals for each name."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

from stormlog._base.wrapping import within_block
from stormlog._model.interfaces import Readings
from stormlog._process.threads import fork_safe_lock
from stormlog._profilers.profiling.call_profilers import name_of
from stormlog._profilers.profiling.meters import Meter, Region
from stormlog._profilers.profiling.series_tracker import sourced
from stormlog._profilers.profiling.ticker import Ticker, check_positive

Snapshot = TypeVar("Snapshot")
Self = TypeVar("Self", bound="SeriesProfiler[Any]")


def decorator(
    func: Callable[..., Any] | None,
    name: str | None,
    block: Callable[[str], AbstractContextManager[object]],
) -> Any:
    """Serve `@profile` and `@profile(name=...)` alike. `block` opens a region for each call."""
    if func is None:
        return lambda func: decorator(func, name, block)
    if not callable(func):
        raise TypeError(f"Expected a function, not {func!r}. Give a name as name=...")
    label = name or name_of(func)
    return within_block(func, lambda: block(label))


class SeriesProfiler(Generic[Snapshot]):
    # How snapshots are named: at the ends of a block, of `with profiler:`, and in between.
    _BLOCK: tuple[str, str]
    _SESSION: str
    _CONTINUOUS: str

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._lock = fork_safe_lock()
        self._ticker: Ticker[Readings] | None = None
        self._sessions: list[AbstractContextManager[object]] = []
        self._peak = 0
        self.snapshots: list[Snapshot] = []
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
        check_positive("interval", interval)
        if self._ticker is not None:
            return
        numbers, self._watch = itertools.count(), self._meter.watch()

        def deliver(readings: Readings) -> None:
            with self._lock:
                self._watch.observe(readings)
                self._take(self._CONTINUOUS.format(next(numbers)), readings)
                self._peak = max(self._peak, self._meter.peak(self._watch))

        self._ticker = Ticker(interval, self._meter.read, deliver)
        self._ticker.begin()

    def stop_continuous_profiling(self) -> None:
        """Take a last snapshot, and stop."""
        ticker, self._ticker = self._ticker, None
        if ticker:
            ticker.halt()

    def reset(self) -> None:
        """Forget all that was measured."""
        with self._lock:
            self.snapshots.clear()
            self.function_profiles.clear()
            self._points: list[tuple[float, int]] = []
            self._peak = 0
            if self._ticker:
                self._watch = self._meter.watch()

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
                **sourced(self._meter, bool(times)),
            }

    def __enter__(self: Self) -> Self:
        session = self._region(self._SESSION, ("start", "end"), is_call=False)
        session.__enter__()
        self._sessions.append(session)
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_continuous_profiling()
        self._sessions.pop().__exit__(None, None, None)
