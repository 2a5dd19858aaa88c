"""What every profiler does: keep snapshots and a peak, and sample in the background on request."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from stormlog._base.wrapping import within_block
from stormlog._model.interfaces import Readings
from stormlog._process.threads import fork_safe_lock
from stormlog._profilers.profiling.meters import Meter, Span
from stormlog._profilers.profiling.ticker import Ticker, check_positive

Snapshot = TypeVar("Snapshot")


def name_of(function: object) -> str:
    """A partial or a model has no name of its own."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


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


class Profiler(Generic[Snapshot]):
    def __init__(self, meter: Meter) -> None:
        self._meter, self._lock = meter, fork_safe_lock()
        self._ticker: Ticker[Readings] | None = None
        self._peak = 0
        self.snapshots: list[Snapshot] = []

    def _start_sampling(self, interval_s: float, keep: Callable[[Readings], object]) -> None:
        check_positive("interval", interval_s)

        def deliver(readings: Readings) -> None:
            with self._lock:
                keep(readings)
                self._peak = max(self._peak, self._span.peak_with(readings))

        if self._ticker is None:
            self._begin_span()
            self._ticker = Ticker(interval_s, self._meter.read, deliver)
            self._ticker.begin()

    def _begin_span(self) -> None:
        self._span = Span(self._meter)
        self._span.peak_with(self._meter.read())

    def _stop_sampling(self) -> None:
        ticker, self._ticker = self._ticker, None
        if ticker:
            ticker.halt()

    def _clear(self) -> None:
        with self._lock:
            self.snapshots.clear()
            self._peak = 0
            if self._ticker:
                self._begin_span()
