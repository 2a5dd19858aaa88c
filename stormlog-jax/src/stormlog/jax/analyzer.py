"""Analyse the results of JAX's profiler and tracker."""

from stormlog._profilers.analysis.gaps import GapFinding
from stormlog._profilers.analysis.series import SeriesAnalyzer

__all__ = ["GapFinding", "MemoryAnalyzer"]


class MemoryAnalyzer(SeriesAnalyzer):
    """Analyses JAX results, whose memory is in bytes, and events. Efficiency is from 0 to 1."""

    _FRAMEWORK, _UNIT, _BEST = "jax", 1, 1.0
    _LEAK, _CYCLE = "leak", "periodic"
    _USE_AND_RESERVE = "device_memory_bytes", "device_memory_reserved_bytes"
