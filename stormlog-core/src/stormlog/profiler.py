"""Profile calls on one of PyTorch's accelerators."""

from typing import TYPE_CHECKING

from stormlog._base.lazy import lazy_imports
from stormlog._profilers.profiling.call_profilers import MemorySnapshot, ProfileResult

if TYPE_CHECKING:
    from stormlog.torch import GPUMemoryProfiler
else:
    __getattr__, __dir__ = lazy_imports(globals())

__all__ = ["GPUMemoryProfiler", "MemorySnapshot", "ProfileResult"]
