"""Plot a profiler's results."""

from stormlog._legacy.plots.calls import MemoryVisualizer

__all__ = ["MemoryVisualizer"]
