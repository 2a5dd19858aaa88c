"""Profile blocks and functions in TensorFlow."""

from stormlog._legacy.profiling.tf_profiler import MemorySnapshot, ProfileResult, TFMemoryProfiler

__all__ = ["MemorySnapshot", "ProfileResult", "TFMemoryProfiler"]
