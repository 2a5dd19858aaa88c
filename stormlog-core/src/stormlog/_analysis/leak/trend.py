"""Run the growth detector over a recorded timeline."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import attrs
import numpy as np
from numpy.typing import NDArray

from stormlog._model import series_names
from stormlog._model.growth import (
    LEAST_BYTES,
    LEAST_FAINT_BYTES,
    LEAST_SHARE,
    MOST_SLOW_STEPS,
    SLOW_STEP_S,
    STEPS_OF_A_TREND,
    Growth,
    find_growth,
    growth_by_step,
)
from stormlog._model.recording import Timeline

_WINDOWS = 120
_SHORTEST_WINDOW_S = 0.1
_ZOOM = 4
_LEAST_JITTERS = 5


def growth_of(
    timeline: Timeline,
    *,
    end_s: float,
    warm_ups: Sequence[tuple[float, float]],
    least_s: float,
    may_be_faint: bool = False,
) -> Growth | None:
    """Look at the whole run, then ever closer at its end, where a leak may have only just begun."""
    start_s = float(timeline.times_s[0])
    span_s = min(end_s, float(timeline.times_s[-1])) - start_s
    end_s = start_s + span_s
    while span_s >= least_s:
        times_s, lows = _lows(timeline, end_s - span_s, end_s)
        width_s = span_s / len(lows)
        excused = [False] * len(lows)
        for began_s, ended_s in warm_ups:
            # A rise shows in the lows one window after it happened.
            first = max(int((began_s - end_s + span_s) // width_s), 0)
            last = min(int((ended_s - end_s + span_s) // width_s) + 1, len(lows) - 1)
            for index in range(first, last + 1):
                excused[index] = True
        # In a long view, a rise that only just registers may be the last of many teeth.
        growth = find_growth(
            times_s,
            lows,
            excused=excused,
            least_s=max(least_s, span_s / 8),
            least_bytes=LEAST_FAINT_BYTES if may_be_faint else LEAST_BYTES,
            least_share=0 if may_be_faint else LEAST_SHARE,
        )
        if growth:
            warm_s = max((end for _, end in warm_ups if end <= growth.start_s), default=start_s)
            return (
                None
                if _is_familiar(timeline, growth) or _fades(timeline, growth, warm_s)
                else growth
            )
        span_s /= _ZOOM
    return None


def growth_of_slow_steps(timeline: Timeline, steps: Timeline | None) -> Growth | None:
    ends_s = _counted_s(steps)[-MOST_SLOW_STEPS:]
    if len(ends_s) <= STEPS_OF_A_TREND + 1 or np.median(np.diff(ends_s)) < SLOW_STEP_S:
        return None
    floors = [min(_lows(timeline, *span)[1]) for span in pairwise(ends_s)]
    growth = growth_by_step(ends_s[1:].tolist(), floors, LEAST_BYTES)
    return growth if growth and growth.start_s <= ends_s[-1 - STEPS_OF_A_TREND] else None


def _counted_s(steps: Timeline | None) -> NDArray[np.float64]:
    """When the count of steps moved."""
    return steps.times_s[np.diff(steps.values, prepend=0) != 0] if steps else np.empty(0)


def between_passes(timeline: Timeline, ages: Timeline | None) -> Timeline:
    """The timeline without what each slow pass through a model added while it ran."""
    if ages is None:
        return timeline
    values = timeline.values.copy()
    is_last = np.diff(ages.values, append=0) < 0
    # The reading after a pass's last says that it is over. A job that was killed has none.
    ends_s = np.append(ages.times_s[1:], np.inf)[is_last]
    starts_s = (ages.times_s - ages.values)[is_last]
    firsts = (timeline.times_s.searchsorted(starts_s, side="right") - 1).clip(min=0)
    for first, end in zip(firsts, timeline.times_s.searchsorted(ends_s), strict=True):
        values[first:end] = np.minimum.accumulate(timeline.values[first:end])
    return attrs.evolve(timeline, values=values)


def is_one_steps(timeline: Timeline, growth: Growth, steps: Timeline | None, end_s: float) -> bool:
    """Whether it is the working memory of one counted step, however slow."""
    if steps is None:
        return False
    counted_s = _counted_s(steps)
    first, after = counted_s.searchsorted([growth.start_s, growth.end_s])
    if after - first > 1:
        return False
    if after < len(counted_s):
        return not is_kept(timeline, growth, min(counted_s[after], end_s), end_s)
    # Steps may have ended for good, as when a validation loop follows them.
    return bool(after > 1 and growth.duration_s < STEPS_OF_A_TREND * np.diff(counted_s)[-1])


def is_the_first_steps(timeline: Timeline, growth: Growth, steps: Timeline | None) -> bool:
    """Whether it is a short job's way from its weights to its optimizer's state, and no further."""
    counted_s = _counted_s(steps)
    if len(counted_s) < 3 or not growth.start_s < counted_s[0] < growth.end_s <= counted_s[-1]:
        return False
    second, last = (min(_lows(timeline, *span)[1]) for span in (counted_s[:2], counted_s[-2:]))
    return last - second < 0.1 * growth.bytes


def values_during(timeline: Timeline, growth: Growth) -> NDArray[np.float64]:
    first, last = timeline.times_s.searchsorted([growth.start_s, growth.end_s])
    return timeline.values[first:last]


def rise_of(timeline: Timeline, start_s: float, end_s: float) -> float:
    """How far a timeline's usual level moved over a span, for a series that may be noisy."""
    quarter_s = (end_s - start_s) / 4

    def level(from_s: float) -> float:
        moments_s = (from_s + quarter_s * index / _WINDOWS for index in range(_WINDOWS))
        return median(timeline.at(time_s) or timeline.values[0] for time_s in moments_s)

    return (level(end_s - quarter_s) - level(start_s)) * 4 / 3


def may_be_a_tooth(timeline: Timeline, growth: Growth) -> bool:
    """Whether a sawtooth could fake it, by troughs that the readings missed or by its last rise."""
    if growth.bytes < LEAST_BYTES + _LEAST_JITTERS * _jitter_of(timeline, growth):
        return True
    return _slow_teeth_before(timeline, growth) > 1


def _slow_teeth_before(timeline: Timeline, growth: Growth) -> int:
    """How often the job had climbed half as far, for a while, and given it back."""
    before = timeline.values[: timeline.times_s.searchsorted(growth.start_s, side="right")]
    shares = (before - growth.start_bytes) / growth.bytes
    troughs = (shares < 0.1).nonzero()[0]
    are_slow = np.diff(timeline.times_s[troughs]) > growth.duration_s / 5
    are_high = np.maximum.reduceat(shares, troughs)[:-1] > 0.5
    return int((are_slow & are_high).sum())


def _jitter_of(timeline: Timeline, growth: Growth) -> float:
    """How far the lows usually jump about while it grows, the growth itself aside."""
    changes = np.diff(_lows(timeline, growth.start_s, growth.end_s)[1])
    return float(np.median(np.abs(changes - growth.bytes / len(changes)))) if len(changes) else 0.0


def is_kept(
    timeline: Timeline, growth: Growth, start_s: float, end_s: float, *, throughout: bool = False
) -> bool:
    """Whether half of it stays for nine tenths of a span. A job may free all on its way out."""
    low = np.quantile(_lows(timeline, start_s, end_s)[1], 0 if throughout else 0.1)
    return bool(low > growth.start_bytes + growth.bytes / 2)


def _lows(timeline: Timeline, start_s: float, end_s: float) -> tuple[list[float], list[float]]:
    count = max(min(int((end_s - start_s) / _SHORTEST_WINDOW_S), _WINDOWS), 1)
    edges_s = [start_s + (end_s - start_s) * index / count for index in range(count + 1)]
    if timeline.series.name == series_names.PRIVATE:
        # It is costly and so read ever more rarely, which would make a slope look like stairs.
        return edges_s[:-1], np.interp(edges_s[:-1], timeline.times_s, timeline.values).tolist()
    # Each window begins with the value that it inherits from the one before.
    inherited = (timeline.times_s.searchsorted(edges_s, side="right") - 1).clip(min=0)
    values = timeline.values[: inherited[-1] + 1]
    lows = np.minimum(np.minimum.reduceat(values, inherited)[:-1], values[inherited[1:]])
    return edges_s[:-1], lows.tolist()


def _fades(timeline: Timeline, growth: Growth, warm_s: float) -> bool:
    """Whether it is only the tail of a curve that flattens, as when a cache's misses get rarer."""
    half_s = growth.duration_s / 2
    first_s = growth.start_s - 2 * half_s
    # Start-up flattens too, so only what came after it counts.
    if first_s < max(warm_s, timeline.times_s[0]):
        return False
    rises = [rise_of(timeline, first_s + n * half_s, first_s + (n + 1) * half_s) for n in range(4)]
    return all(0.25 * earlier < later < 0.85 * earlier for earlier, later in pairwise(rises))


def _is_familiar(timeline: Timeline, growth: Growth) -> bool:
    """Whether a late rise only returns to a level that the job has held before."""
    before = int(timeline.times_s.searchsorted(growth.start_s))
    below = timeline.values[: before + 1] < growth.start_bytes + 0.75 * growth.bytes
    below[0] = True
    # From the first reading above the level to the next below it.
    edges_s = timeline.times_s[1 : before + 1][below[1:] != below[:-1]]
    held_s = (edges_s[1::2] - edges_s[: len(edges_s) // 2 * 2 : 2]).max(initial=0)
    late = growth.duration_s < 0.25 * (growth.end_s - timeline.times_s[0])
    return bool(late and held_s > 0.15 * growth.duration_s)
