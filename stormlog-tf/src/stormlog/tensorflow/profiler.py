"""Profile blocks and functions in TensorFlow."""

from stormlog.tensorflow._profilers.profiler import MemorySnapshot, ProfileResult, TFMemoryProfiler

__all__ = ["MemorySnapshot", "ProfileResult", "TFMemoryProfiler"]
