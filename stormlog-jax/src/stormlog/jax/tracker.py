"""Track JAX's memory in the background."""

from stormlog._legacy.profiling.jax_tracker import MemoryTracker, MemoryWatchdog, TrackingResult

__all__ = ["MemoryTracker", "MemoryWatchdog", "TrackingResult"]
