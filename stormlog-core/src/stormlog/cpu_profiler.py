"""Profile and track the process's resident memory."""

from stormlog._profilers.profiling.call_profilers import (
    CPUMemoryProfiler,
    CPUMemorySnapshot,
    CPUProfileResult,
)
from stormlog._profilers.profiling.event_trackers import CPUMemoryTracker

__all__ = ["CPUMemoryProfiler", "CPUMemorySnapshot", "CPUMemoryTracker", "CPUProfileResult"]
