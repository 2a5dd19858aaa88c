"""Plot a profiler's results."""

from stormlog._profilers.plots.calls import MemoryVisualizer

__all__ = ["MemoryVisualizer"]
