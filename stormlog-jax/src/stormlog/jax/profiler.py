"""Profile blocks and functions in JAX."""

from stormlog._legacy.profiling.jax_profiler import JAXMemoryProfiler, MemorySnapshot, ProfileResult

__all__ = ["JAXMemoryProfiler", "MemorySnapshot", "ProfileResult"]
