"""Choose the readings that stand for a long series, so that no peak is lost."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stormlog._analysis.timelines.levels import Floats, stretches

# A reading this far above those around it is a spike.
SPIKE_FACTOR = 1.05
# The usual high is the median of a window's own and those of so many on each side.
_WINDOWS, _NEIGHBOURS = 10_000, 5


def thinned(times_s: Floats, curves: Sequence[Floats], most: int) -> NDArray[np.intp]:
    """Up to `most` indices: the first, and for each window its last and each curve's highest.

    Pass a curve's negative as well to keep its lows.
    """
    if len(times_s) <= most:
        return np.arange(len(times_s))
    windows = max((most - 1) // (len(curves) + 1), 1)
    edges_s = np.linspace(times_s[0], times_s[-1], windows, endpoint=False)
    starts = np.unique(times_s.searchsorted(edges_s))
    lengths = np.diff(starts, append=len(times_s))
    kept = [starts[:1], starts + lengths - 1]
    for curve in curves:
        highest = np.flatnonzero(curve == np.maximum.reduceat(curve, starts).repeat(lengths))
        kept.append(highest[highest.searchsorted(starts)])
    return np.unique(np.concatenate(kept))


def spikes_in(values: Floats, most: int) -> NDArray[np.intp]:
    """Up to `most` indices: the top of each of the highest spikes, and the reading after it.

    Of two spikes in one window, `thinned` has only the higher.
    """
    starts = np.unique(np.linspace(0, len(values), _WINDOWS, endpoint=False).astype(int))
    highs = np.pad(np.maximum.reduceat(values, starts), _NEIGHBOURS, mode="reflect")
    usual = np.median(sliding_window_view(highs, 2 * _NEIGHBOURS + 1), axis=1)
    above = values > SPIKE_FACTOR * usual.repeat(np.diff(starts, append=len(values)))
    spikes = [(first + values[first:end].argmax(), end) for first, end in stretches(above)]
    spikes.sort(key=lambda spike: -values[spike[0]])
    return np.array(spikes[: most // 2], np.intp).ravel().clip(max=len(values) - 1)
