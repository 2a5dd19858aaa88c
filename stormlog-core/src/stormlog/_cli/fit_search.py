"""Find the largest value whose estimate fits, in few estimates."""

from collections.abc import Callable

import attrs

from stormlog._base.errors import StormlogError
from stormlog._model.estimate import Estimate

# A guess from two small values can be wild, and a job may make a Python object for each unit.
_MOST_GROWTH = 32
# So far above the first value, an unchanged peak means that the job ignores the parameter.
_FLAT_FACTOR = 30_000


@attrs.frozen(kw_only=True)
class Trial:
    value: int
    fits: bool = False
    # One of the two is None.
    estimate: Estimate | None = None
    error: str | None = None


def search(
    estimate: Callable[[int], Estimate],
    limit_bytes: int,
    values: range,
    report: Callable[[Trial], None],
) -> list[Trial]:
    """The trials made, by value. It assumes that a larger value never needs less memory.

    A value at which the job fails does not fit. If it fails at the first two, the error is raised.
    """
    trials: list[Trial] = []
    peaks: list[tuple[int, int]] = []
    # Places in `values`: the last known to fit, and the first known not to.
    low, high = -1, len(values)
    widths: list[int] = []
    while high - low > 1:
        place = _next(peaks, limit_bytes, low, high, widths)
        try:
            found = estimate(values[place])
            trial = Trial(value=values[place], fits=found.peak_bytes <= limit_bytes, estimate=found)
            peaks.append((place, found.peak_bytes))
        except StormlogError as error:
            if not peaks and (trials or len(values) == 1):
                raise StormlogError(trials[0].error if trials else str(error)) from error
            trial = Trial(value=values[place], error=str(error))
        trials.append(trial)
        report(trial)
        # Batch normalisation refuses a batch of one, which says nothing of larger ones.
        low, high = (place, high) if trial.fits or not peaks else (low, place)
        if high < len(values):
            widths.append(high - low)
        elif low >= _FLAT_FACTOR and len({peak for _, peak in peaks}) == 1:
            break
    return sorted(trials, key=lambda trial: trial.value)


def _next(
    peaks: list[tuple[int, int]], limit_bytes: int, low: int, high: int, widths: list[int]
) -> int:
    """Where the line through the two peaks nearest the limit meets it, unless that is too slow."""
    if len(peaks) < 2:
        return low + 1
    nearest = sorted(peaks, key=lambda peak: (abs(peak[1] - limit_bytes), -peak[0]))
    (near, near_bytes), (far, far_bytes) = nearest[:2]
    rising = (far_bytes - near_bytes) * (far - near) > 0
    guess = high
    if rising:
        guess = near + (limit_bytes - near_bytes) * (far - near) // (far_bytes - near_bytes)
    if not widths:
        # Doubling bounds the count of trials where the line keeps falling short.
        least = 2 * low if len(peaks) > 10 else low + 1
        return min(max(guess, least), (low + 1) * _MOST_GROWTH - 1, high - 1)
    is_slow = len(widths) > 3 and widths[-1] > widths[-4] // 2
    if is_slow or not rising or not low <= guess <= high:
        return (low + high) // 2
    return min(max(guess, low + 1), high - 1)
