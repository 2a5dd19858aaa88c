"""Plot JAX's results."""

from stormlog._legacy.plots.series import JAXVisualizer as MemoryVisualizer

__all__ = ["MemoryVisualizer"]
