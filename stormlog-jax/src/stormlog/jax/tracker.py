"""Track JAX's memory in the background."""

from stormlog.jax._profilers.tracker import MemoryTracker, MemoryWatchdog, TrackingResult

__all__ = ["MemoryTracker", "MemoryWatchdog", "TrackingResult"]
