"""Track an accelerator's memory in the background."""

from typing import Any

from stormlog import device_collectors
from stormlog._profilers.profiling.event_trackers import DeviceTracker
from stormlog._profilers.profiling.tracker import TrackingEvent

__all__ = ["MemoryTracker", "TrackingEvent"]


class MemoryTracker(DeviceTracker):
    """Samples one of PyTorch's accelerators, or a `collector` of yours, and raises alerts."""

    def _collector_of(self, device: Any) -> device_collectors.DeviceMemoryCollector:
        return device_collectors.build_device_memory_collector(device)
