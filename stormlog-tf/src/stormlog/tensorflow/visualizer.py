"""Plot TensorFlow's results."""

from stormlog._profilers.plots.series import SeriesVisualizer

__all__ = ["MemoryVisualizer"]


class MemoryVisualizer(SeriesVisualizer):
    """Plots and exports a profiler's or a tracker's result, whose `memory_usage` is in MB.

    A plot with a path is saved, and one without is shown. One with no data is a logged warning.
    """

    _UNIT = 2**20
