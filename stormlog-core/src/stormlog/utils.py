"""Sizes, and a GPU's description."""

from stormlog._legacy.profiling.torch_device import get_gpu_info
from stormlog._legacy.profiling.units import convert_bytes, format_bytes

__all__ = ["convert_bytes", "format_bytes", "get_gpu_info"]
