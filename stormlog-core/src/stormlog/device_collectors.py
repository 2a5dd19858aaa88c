"""What `MemoryTracker` reads a device with."""

from stormlog._profilers.profiling.collectors import (
    DeviceMemoryCapabilities,
    DeviceMemoryCollector,
    DeviceMemorySample,
)
from stormlog.torch._profilers.device import (
    build_device_memory_collector,
    detect_torch_runtime_backend,
)

__all__ = [
    "DeviceMemoryCapabilities",
    "DeviceMemoryCollector",
    "DeviceMemorySample",
    "build_device_memory_collector",
    "detect_torch_runtime_backend",
]
