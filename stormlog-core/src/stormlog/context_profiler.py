"""Profile with PyTorch's global profiler."""

from stormlog.torch._profilers.context import (
    get_global_profiler,
    profile_context,
    profile_function,
    set_global_profiler,
)

__all__ = ["get_global_profiler", "profile_context", "profile_function", "set_global_profiler"]
