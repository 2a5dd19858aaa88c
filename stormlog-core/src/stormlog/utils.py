"""Sizes, and a GPU's description."""

from stormlog._profilers.profiling.units import convert_bytes, format_bytes
from stormlog.torch._profilers.device import get_gpu_info

__all__ = ["convert_bytes", "format_bytes", "get_gpu_info"]
