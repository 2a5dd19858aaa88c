"""Profile and track the process's resident memory."""

from stormlog._legacy.profiling.call_profilers import (
    CPUMemoryProfiler,
    CPUMemorySnapshot,
    CPUProfileResult,
)
from stormlog._legacy.profiling.event_trackers import CPUMemoryTracker

__all__ = ["CPUMemoryProfiler", "CPUMemorySnapshot", "CPUMemoryTracker", "CPUProfileResult"]
