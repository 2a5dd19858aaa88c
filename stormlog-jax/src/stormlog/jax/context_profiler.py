"""Profile loops, and use JAX's global profiler."""

from stormlog.jax._profilers.context import (
    JAXProfiler,
    ProfiledFunction,
    clear_global_profiler,
    get_global_profiler,
    profile_context,
    profile_function,
    set_global_profiler,
)

__all__ = [
    "JAXProfiler",
    "ProfiledFunction",
    "clear_global_profiler",
    "get_global_profiler",
    "profile_context",
    "profile_function",
    "set_global_profiler",
]
