"""Sizes, and a GPU's description."""

from typing import TYPE_CHECKING

from stormlog._base.lazy import lazy_imports
from stormlog._profilers.profiling.units import convert_bytes, format_bytes

if TYPE_CHECKING:
    from stormlog.torch import get_gpu_info
else:
    __getattr__, __dir__ = lazy_imports(globals())

__all__ = ["convert_bytes", "format_bytes", "get_gpu_info"]
