"""Choose the readings that stand for a long series, so that no peak is lost."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stormlog._analysis.levels import Floats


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
