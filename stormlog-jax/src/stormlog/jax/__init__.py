"""Stormlog's JAX plugin."""

from typing import TYPE_CHECKING

from stormlog._base import lazy as _lazy
from stormlog._base.version import __version__

if TYPE_CHECKING:
    from stormlog.jax._estimate import estimate
    from stormlog.jax.analyzer import MemoryAnalyzer
    from stormlog.jax.context_profiler import (
        JAXProfiler,
        ProfiledFunction,
        profile_context,
        profile_function,
    )
    from stormlog.jax.profiler import JAXMemoryProfiler, MemorySnapshot, ProfileResult
    from stormlog.jax.tracker import MemoryTracker, MemoryWatchdog, TrackingResult
    from stormlog.jax.utils import get_device_info, get_system_info
    from stormlog.jax.visualizer import MemoryVisualizer

__all__ = [
    "JAXMemoryProfiler",
    "JAXProfiler",
    "MemoryAnalyzer",
    "MemorySnapshot",
    "MemoryTracker",
    "MemoryVisualizer",
    "MemoryWatchdog",
    "ProfileResult",
    "ProfiledFunction",
    "TrackingResult",
    "__version__",
    "estimate",
    "get_device_info",
    "get_system_info",
    "profile_context",
    "profile_function",
]

# Every recorded job imports this package, so its names load on first use.
_HOMES = {
    "JAXMemoryProfiler": "profiler",
    "JAXProfiler": "context_profiler",
    "MemoryAnalyzer": "analyzer",
    "MemorySnapshot": "profiler",
    "MemoryTracker": "tracker",
    "MemoryVisualizer": "visualizer",
    "MemoryWatchdog": "tracker",
    "ProfileResult": "profiler",
    "ProfiledFunction": "context_profiler",
    "TrackingResult": "tracker",
    "estimate": "_estimate",
    "get_device_info": "utils",
    "get_system_info": "utils",
    "profile_context": "context_profiler",
    "profile_function": "context_profiler",
}
__getattr__ = _lazy.loader(__name__, _HOMES)


def __dir__() -> list[str]:
    return _lazy.listed(__all__)
