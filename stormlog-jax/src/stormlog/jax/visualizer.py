"""Plot JAX's results."""

from stormlog._profilers.plots.series import JAXVisualizer as MemoryVisualizer

__all__ = ["MemoryVisualizer"]
