"""Profile blocks and functions in JAX."""

from stormlog.jax._profilers.profiler import JAXMemoryProfiler, MemorySnapshot, ProfileResult

__all__ = ["JAXMemoryProfiler", "MemorySnapshot", "ProfileResult"]
