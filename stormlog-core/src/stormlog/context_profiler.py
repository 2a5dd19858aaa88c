"""Profile with PyTorch's global profiler."""

from stormlog._legacy.profiling.torch_context import (
    get_global_profiler,
    profile_context,
    profile_function,
    set_global_profiler,
)

__all__ = ["get_global_profiler", "profile_context", "profile_function", "set_global_profiler"]
