"""Track TensorFlow's memory in the background."""

from stormlog._legacy.profiling.tf_tracker import MemoryTracker, TrackingResult

__all__ = ["MemoryTracker", "TrackingResult"]
