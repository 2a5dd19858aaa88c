"""What `MemoryTracker` reads a device with."""

from stormlog._legacy.profiling.collectors import (
    DeviceMemoryCapabilities,
    DeviceMemoryCollector,
    DeviceMemorySample,
)
from stormlog._legacy.profiling.torch_device import (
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
