"""Track TensorFlow's memory in the background."""

from stormlog.tensorflow._profilers.tracker import MemoryTracker, TrackingResult

__all__ = ["MemoryTracker", "TrackingResult"]
