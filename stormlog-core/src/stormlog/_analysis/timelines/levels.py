"""Arithmetic on timelines that were not read at the same moments."""

from collections.abc import Iterable, Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from stormlog._model.recording import Timeline

Floats = NDArray[np.float64]

# A process's last reading may be this much older than the release of its memory.
_LINGERS_S = 2.0


def moments(timelines: Iterable[Timeline]) -> Floats:
    return np.unique(np.concatenate([timeline.times_s for timeline in timelines]))


def held(timeline: Timeline, times_s: Floats, before: float = 0.0) -> Floats:
    """The latest reading by each of `times_s`."""
    return np.append(before, timeline.values)[timeline.times_s.searchsorted(times_s, side="right")]


def highs(timeline: Timeline, edges_s: Floats) -> Floats:
    """The highest level between each two edges."""
    cuts = timeline.times_s.searchsorted(edges_s, side="right")
    inside = np.maximum.reduceat(np.append(timeline.values, 0.0), cuts)[:-1]
    return np.maximum(held(timeline, edges_s[:-1]), np.where(np.diff(cuts) > 0, inside, 0.0))


def stretches(marked: NDArray[np.bool_]) -> list[list[int]]:
    """Each run of marked readings, as its first index and the one after its last."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    return edges.reshape(-1, 2).tolist()


def cut(timeline: Timeline, start_s: float, end_s: float) -> Timeline:
    """The part in a span, which begins with the reading that it inherits."""
    first, last = timeline.times_s.searchsorted([start_s, end_s], side="right")
    inside = slice(max(first - 1, 0), max(last, 1))
    times_s = np.maximum(timeline.times_s[inside], start_s)
    return attrs.evolve(timeline, times_s=times_s, values=timeline.values[inside])


def released(timeline: Timeline) -> Timeline:
    """The timeline of a process that has ended, with the zero that nobody was left to write."""
    times_s = np.append(timeline.times_s, timeline.times_s[-1] + _LINGERS_S)
    return attrs.evolve(timeline, times_s=times_s, values=np.append(timeline.values, 0.0))


def remainder(whole: Timeline, parts: Sequence[Timeline]) -> Timeline:
    """What `parts` leave of `whole`, at each of its readings.

    A part that changed between two of its own readings may have done so before or after the whole
    was read. A plain difference would show that as a spike, so the remainder moves only as far as
    it must to agree with either reading.
    """
    low, high = whole.values.copy(), whole.values.copy()
    for part in parts:
        following = part.times_s.searchsorted(whole.times_s).clip(max=len(part.values) - 1)
        before, after = held(part, whole.times_s), part.values[following]
        low -= np.maximum(before, after)
        high -= np.minimum(before, after)
    low[0] = high[0] = np.clip(low[np.argmax(low == high)], low[0], high[0])
    # Each value is the one before it, clipped to its own bounds. Clips compose, so doubling the
    # reach settles them all in a few passes.
    reach = 1
    while (low < high).any():
        bounds = low[reach:], high[reach:]
        low[reach:], high[reach:] = low[:-reach].clip(*bounds), high[:-reach].clip(*bounds)
        reach *= 2
    return attrs.evolve(whole, values=low.clip(min=0))
