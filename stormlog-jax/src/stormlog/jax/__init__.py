"""Stormlog's JAX plugin."""

from typing import TYPE_CHECKING

from stormlog import __version__
from stormlog.plugin import lazy_imports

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
__getattr__, __dir__ = lazy_imports(globals())
