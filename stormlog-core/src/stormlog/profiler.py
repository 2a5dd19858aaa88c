"""Profile calls on one of PyTorch's accelerators."""

from stormlog._profilers.profiling.call_profilers import (
    GPUMemoryProfiler,
    MemorySnapshot,
    ProfileResult,
)

__all__ = ["GPUMemoryProfiler", "MemorySnapshot", "ProfileResult"]
