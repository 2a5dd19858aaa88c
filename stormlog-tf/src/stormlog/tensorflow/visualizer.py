"""Plot TensorFlow's results."""

from stormlog._profilers.plots.series import MemoryVisualizer

__all__ = ["MemoryVisualizer"]
