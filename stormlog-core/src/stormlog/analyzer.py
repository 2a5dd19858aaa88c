"""`MemoryAnalyzer`, as in Stormlog 0.4."""

from stormlog._profilers.analysis.analyzers import MemoryAnalyzer
from stormlog._profilers.analysis.calls import MemoryPattern, PerformanceInsight
from stormlog._profilers.analysis.gaps import GapFinding

__all__ = ["GapFinding", "MemoryAnalyzer", "MemoryPattern", "PerformanceInsight"]
