"""Plot TensorFlow's results."""

from stormlog._legacy.plots.series import MemoryVisualizer

__all__ = ["MemoryVisualizer"]
