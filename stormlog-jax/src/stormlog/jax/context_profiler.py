"""JAX's global profiler, and its loops."""

from collections.abc import Callable
from typing import Any

from stormlog._profilers.profiling import loops
from stormlog._profilers.profiling.global_profiler import GlobalProfiler
from stormlog._profilers.profiling.profiler import name_of
from stormlog.jax.profiler import JAXMemoryProfiler, ProfileResult

__all__ = [
    "JAXProfiler",
    "ProfiledFunction",
    "clear_global_profiler",
    "get_global_profiler",
    "profile_context",
    "profile_function",
    "set_global_profiler",
]

_global = GlobalProfiler(JAXMemoryProfiler)
get_global_profiler = _global.get_global_profiler
set_global_profiler = _global.set_global_profiler
clear_global_profiler = _global.clear_global_profiler
profile_function = _global.profile_function
profile_context = _global.profile_context


class ProfiledFunction:
    """A callable that profiles each call of `func`."""

    def __init__(
        self,
        func: Callable[..., Any],
        profiler: JAXMemoryProfiler | None = None,
        name: str | None = None,
    ) -> None:
        self.func, self.name = func, name or name_of(func)
        self.profiler = profiler or get_global_profiler()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.profiler.profile_context(self.name):
            return self.func(*args, **kwargs)


class JAXProfiler:
    """Profiles whole loops. Its `profiler` becomes the global one."""

    def __init__(self, device_index: Any = 0) -> None:
        self.profiler = JAXMemoryProfiler(device_index)
        set_global_profiler(self.profiler)

    def profile_training(
        self,
        train_step_fn: Callable[[Any], object],
        dataset: Any,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
    ) -> None:
        """Call `train_step_fn(batch)` in regions named `training`, `epoch_N` and `step_N`.

        An iterable is walked each epoch, even if it is callable. A one-shot iterator's batches are
        stored, up to `steps_per_epoch`, and replayed. A function is called once for each epoch.
        """
        loops.train(self.profiler, train_step_fn, dataset, epochs, steps_per_epoch)

    def profile_inference(
        self, inference_fn: Callable[[Any], object], data: Any, batch_size: int = 32
    ) -> None:
        """Call `inference_fn` on slices of an array, or on each item of any other iterable."""
        loops.infer(self.profiler, inference_fn, data, batch_size)

    def get_results(self) -> ProfileResult:
        """What has been measured since the start or the last `reset`."""
        return self.profiler.get_results()

    def reset(self) -> None:
        """Forget all that was measured."""
        self.profiler.reset()
