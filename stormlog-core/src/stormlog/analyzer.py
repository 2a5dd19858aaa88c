"""`MemoryAnalyzer`, as in Stormlog 0.4."""

from stormlog._legacy.analysis.analyzers import MemoryAnalyzer
from stormlog._legacy.analysis.calls import MemoryPattern, PerformanceInsight
from stormlog._legacy.analysis.gaps import GapFinding

__all__ = ["GapFinding", "MemoryAnalyzer", "MemoryPattern", "PerformanceInsight"]
