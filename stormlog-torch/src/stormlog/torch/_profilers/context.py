"""PyTorch's global profiler, and the functions that use it when given no other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stormlog._profilers.profiling import fork_safe_lock
from stormlog._profilers.profiling.profiler import decorator
from stormlog.torch._profilers.profiler import GPUMemoryProfiler

# By the device that was asked for. None's is the first that was made, or the one that was set.
_profilers: dict[Any, GPUMemoryProfiler] = {}
_lock = fork_safe_lock()


def get_global_profiler(device: Any = None) -> GPUMemoryProfiler:
    """The profiler that is used for `device` when none is given. It is made on first use."""
    with _lock:
        if device not in _profilers:
            new = GPUMemoryProfiler(device)
            same = (known for known in _profilers.values() if known.device == new.device)
            _profilers[device] = next(same, new)
            _profilers.setdefault(None, _profilers[device])
        return _profilers[device]


def set_global_profiler(profiler: GPUMemoryProfiler) -> None:
    """Use `profiler` wherever none is given."""
    with _lock:
        _profilers.clear()
        _profilers[None] = profiler


@contextmanager
def profile_context(
    name: str = "context", device: Any = None, profiler: GPUMemoryProfiler | None = None
) -> Iterator[GPUMemoryProfiler]:
    """Profile a block, and yield the profiler."""
    profiler = profiler or get_global_profiler(device)
    with profiler.profile_context(name):
        yield profiler


def profile_function(
    func: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    device: Any = None,
    profiler: GPUMemoryProfiler | None = None,
) -> Any:
    """Decorate a function, so that each call is profiled. It returns its own value."""
    return decorator(func, name, lambda name: profile_context(name, device, profiler))
