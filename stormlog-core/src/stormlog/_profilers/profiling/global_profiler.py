"""The global profiler of a framework, and the functions that use it when given no other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from stormlog._process.threads import fork_safe_lock
from stormlog._profilers.profiling.profiler import decorator
from stormlog._profilers.profiling.series_profiler import SeriesProfiler

P = TypeVar("P", bound=SeriesProfiler[Any])


class GlobalProfiler(Generic[P]):
    def __init__(self, create: Callable[[], P]) -> None:
        self._create = create
        self._profiler: P | None = None
        self._lock = fork_safe_lock()

    def get_global_profiler(self) -> P:
        """The profiler that is used when none is given. It is made on first use."""
        with self._lock:
            if self._profiler is None:
                self._profiler = self._create()
            return self._profiler

    def set_global_profiler(self, profiler: P) -> None:
        """Use `profiler` wherever none is given."""
        self._profiler = profiler

    def clear_global_profiler(self) -> None:
        """Reset the global profiler and drop it."""
        with self._lock:
            profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop_continuous_profiling()
            profiler.reset()

    def profile_function(
        self,
        func: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        profiler: P | None = None,
    ) -> Any:
        """Decorate a function, so that each call is profiled. It returns its own value."""
        return decorator(
            func, name, lambda name: (profiler or self.get_global_profiler())._region(name)
        )

    @contextmanager
    def profile_context(self, name: str = "context", profiler: P | None = None) -> Iterator[P]:
        """Profile a block, and yield the profiler."""
        profiler = profiler or self.get_global_profiler()
        with profiler.profile_context(name):
            yield profiler
