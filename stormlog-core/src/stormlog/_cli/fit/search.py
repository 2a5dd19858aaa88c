"""Choose the values to try, so that few trials find the largest that fits.

It assumes that a larger value never needs less memory.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import attrs

from stormlog._base.text import MIB

# A guess from small values can be wild. A real run can afford less of that than an estimate.
_MOST_GROWTH, _MOST_RUN_GROWTH, _FIRST_RUN_GROWTH = 32, 16, 8
# Batch normalisation refuses a batch of one, and some jobs take only multiples of 3, 5, 8 or 64.
_FIRST_ESTIMATES, _FIRST_RUNS = (1, 2), (2, 24, 320)
# A peak that is unchanged over so wide a range of values has stopped depending on the value.
_FLAT_ESTIMATES, _FLAT_RUNS = 30_000, 1000
# Two runs of one command differ by about this much of their peak.
NOISE = 0.02
# Runs aim this far below where the curve meets the limit, and end when so much more is too large.
_MARGIN, _TOLERANCE = 1.06, 1.09
# Among fewer candidates, one less is too much to give up for a margin.
_FEW = 20


@attrs.frozen(kw_only=True)
class Trial:
    value: int
    fits: bool = False
    peak_bytes: int | None = None
    # It was cut off at that peak, and needs more.
    is_lower_bound: bool = False
    # The job failed, and not for lack of memory.
    error: str | None = None


@attrs.frozen(kw_only=True)
class Goal:
    limit_bytes: int
    step: int = 1
    most: int = 2**31
    # Estimates repeat exactly and cost little. Runs do neither, and so get a margin.
    is_exact: bool = True


def next_value(trials: Sequence[Trial], goal: Goal) -> int | None:
    """None when the search is over, which is also when the job has failed at every first value."""
    if all(trial.error for trial in trials):
        firsts = _FIRST_ESTIMATES if goal.is_exact else _FIRST_RUNS
        values = (min(first, goal.most // goal.step) * goal.step for first in firsts)
        return next((value for value in values if all(value != t.value for t in trials)), None)

    step = _step(trials, goal)
    low, high = _bracket(trials, step)
    first, last = low // step + 1, (high - 1 if high else goal.most) // step
    is_near = high and not goal.is_exact and high <= low * _TOLERANCE
    if first > last or is_near or (not high and _has_levelled_off(trials, goal)):
        return None
    guess = _within(trials, goal, low, high, step) if high else _beyond(trials, goal, low)
    least, most = _acceptable(guess / step, low / step, goal)
    return step * _roundest(min(max(least, first), last), min(max(most, first), last))


def best_of(trials: Sequence[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.fits), key=lambda t: t.value, default=None)


def leaves_margin(value: int, peak_bytes: int, trials: Sequence[Trial], goal: Goal) -> bool:
    """Whether a run with this peak would fit again, or is too small a value to go below."""
    base_bytes = min([peak_bytes, *(peak for _, peak in _points(trials))])
    is_small = value < _FEW * goal.step
    return is_small or peak_bytes + 2 * NOISE * (peak_bytes - base_bytes) <= goal.limit_bytes


def is_flat(trials: Sequence[Trial], goal: Goal) -> bool:
    """Whether these peaks are the same, as far as can be told."""
    peaks = [peak for _, peak in _points(trials)]
    noise_bytes = 0 if goal.is_exact else max(2 * NOISE * min(peaks, default=0), MIB)
    return len(peaks) > 1 and max(peaks) - min(peaks) <= noise_bytes


def _points(trials: Sequence[Trial]) -> list[tuple[int, int]]:
    whole = (trial for trial in trials if not (trial.error or trial.is_lower_bound))
    return sorted(
        (trial.value, trial.peak_bytes) for trial in whole if trial.peak_bytes is not None
    )


def _step(trials: Sequence[Trial], goal: Goal) -> int:
    """A job that fails between values at which it runs may take only multiples of something."""
    ran = [trial.value for trial in trials if not trial.error]
    # One that was cut off may not have come to the point at which others fail.
    common = math.gcd(*([value for value, _ in _points(trials)] or ran))
    _, high = _bracket(trials, common)
    failed = [t.value for t in trials if t.error and min(ran) < t.value < (high or math.inf)]
    # Powers of two are the likeliest.
    steps = (goal.step * times for times in (1, 2, 4, 8, 16, 32, 64, 3, 5, 6, 10, 12))
    return next((s for s in steps if not common % s and all(v % s for v in failed)), common)


def _bracket(trials: Sequence[Trial], step: int) -> tuple[int, int | None]:
    """The answer is not between 0 and the first, and is below the second."""
    fitting = [trial.value for trial in trials if trial.fits]
    too_large = [trial.value for trial in trials if not (trial.fits or trial.error)]
    failed = [trial.value for trial in trials if trial.error and not trial.value % step]
    # A failure below all that ran says nothing of larger values.
    low = max(fitting or (v for v in failed if v < min(too_large, default=0)), default=0)
    return low, min((value for value in too_large + failed if value > low), default=None)


def _has_levelled_off(trials: Sequence[Trial], goal: Goal) -> bool:
    values = [value for value, _ in _points(trials)]
    if goal.is_exact:
        return values[-1] > _FLAT_ESTIMATES * goal.step and is_flat(trials, goal)
    # A run's imports can hide millions of small units, so only a peak that rose can level off.
    since = max((value for value in values if value * _FLAT_RUNS <= values[-1]), default=0)
    return is_flat([t for t in trials if t.value >= since], goal) and not is_flat(trials, goal)


def _beyond(trials: Sequence[Trial], goal: Goal, low: int) -> float:
    """The next value while all have fitted."""
    points = _points(trials)
    if len(points) == 1:
        return low + 1 if goal.is_exact else low * _FIRST_RUN_GROWTH
    if is_flat([t for t in trials if t.value >= points[-2][0]], goal):
        return low * _MOST_GROWTH
    # Doubling bounds the count of trials where the curve keeps falling short.
    least = 2 * low if len(points) > (10 if goal.is_exact else 7) else low
    most = low * (_MOST_GROWTH if goal.is_exact else _MOST_RUN_GROWTH)
    aim = _aim(points, goal) or math.inf
    # To stop just short of the aim would only cost a trial.
    return max(aim, least) if aim < 2 * most else most


def _within(trials: Sequence[Trial], goal: Goal, low: int, high: int, step: int) -> float:
    aim, (old_low, old_high) = _aim(_points(trials), goal), _bracket(trials[:-3], step)
    is_slow = old_high and high - low > (old_high - old_low) / 2
    middle = math.sqrt(max(low, step) * high)
    if is_slow or aim is None or not low / _TOLERANCE <= aim <= high * _TOLERANCE:
        return middle
    # A curve that says that `high` fits is wrong, but perhaps not by much.
    return aim if goal.is_exact or aim < high / (1 + NOISE) else math.sqrt(middle * high)


def _aim(points: Sequence[tuple[int, int]], goal: Goal) -> float | None:
    crossing = _crossing(points, goal.limit_bytes)
    if crossing is None or goal.is_exact or crossing < _FEW * goal.step:
        return crossing
    return crossing / _MARGIN


def _crossing(points: Sequence[tuple[int, int]], limit_bytes: int) -> float | None:
    """Where the curve through the peaks nearest the limit meets it: a parabola, or else a line."""
    nearest = sorted(points, key=lambda point: (abs(point[1] - limit_bytes), -point[0]))[:3]
    if len(nearest) < 2:
        return None
    (x, y), (x1, y1) = nearest[:2]
    slope, bend = Fraction(y1 - y, x1 - x), Fraction(0)
    if slope <= 0:
        return None
    for x2, y2 in nearest[2:]:
        bend = max((Fraction(y2 - y1, x2 - x1) - slope) / (x2 - x), bend)
    tangent, gap = slope + bend * (x - x1), limit_bytes - y
    if not bend or tangent <= 0 or tangent**2 + 4 * bend * gap < 0:
        return float(x + gap / slope)
    return x + 2 * gap / (tangent + math.sqrt(tangent**2 + 4 * bend * gap))


def _acceptable(guess: float, low: float, goal: Goal) -> tuple[int, int]:
    """The values, in steps, that do as well as the guess."""
    if goal.is_exact:
        return int(guess), int(guess)
    if guess < low * (1 + 2 * NOISE):
        # What fits is near enough. It remains to see that a little more does not.
        return int(low * (_TOLERANCE - NOISE)), int(low * _TOLERANCE)
    return min(math.ceil(guess * (1 - NOISE)), int(guess)), int(guess * (1 + NOISE / 2))


def _roundest(least: int, most: int) -> int:
    """The multiple of the highest power of two, which jobs are the least likely to refuse."""
    return next(v for bits in range(63, -1, -1) if (v := most >> bits << bits) >= least)
