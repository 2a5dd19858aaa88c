"""Track an accelerator's memory in the background."""

from stormlog._legacy.profiling.event_trackers import MemoryTracker
from stormlog._legacy.profiling.tracker import TrackingEvent

__all__ = ["MemoryTracker", "TrackingEvent"]
