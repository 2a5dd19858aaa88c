"""`MemoryAnalyzer`, as in Stormlog 0.4."""

from stormlog._profilers.analysis.gaps import GapFinding
from stormlog._profilers.analysis.series import JAXAnalyzer as MemoryAnalyzer

__all__ = ["GapFinding", "MemoryAnalyzer"]
