"""What `MemoryTracker` reads a device with."""

from typing import TYPE_CHECKING

from stormlog._base.lazy import lazy_imports
from stormlog._profilers.profiling.collectors import (
    DeviceMemoryCapabilities,
    DeviceMemoryCollector,
    DeviceMemorySample,
)

if TYPE_CHECKING:
    from stormlog.torch import (
        build_device_memory_collector,
        detect_torch_runtime_backend,
    )
else:
    __getattr__, __dir__ = lazy_imports(globals())

__all__ = [
    "DeviceMemoryCapabilities",
    "DeviceMemoryCollector",
    "DeviceMemorySample",
    "build_device_memory_collector",
    "detect_torch_runtime_backend",
]
