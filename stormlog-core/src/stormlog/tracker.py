"""Track an accelerator's memory in the background."""

from stormlog._profilers.profiling.event_trackers import MemoryTracker
from stormlog._profilers.profiling.tracker import TrackingEvent

__all__ = ["MemoryTracker", "TrackingEvent"]
