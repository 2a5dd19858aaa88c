"""`MemoryAnalyzer`, as in Stormlog 0.4."""

from stormlog._legacy.analysis.gaps import GapFinding
from stormlog._legacy.analysis.series import JAXAnalyzer as MemoryAnalyzer

__all__ = ["GapFinding", "MemoryAnalyzer"]
