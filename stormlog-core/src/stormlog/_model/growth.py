"""Tell steady growth from warm-up, steps, sawteeth and noise.

The recorder and the analyzers share this, so it is plain Python over at most a few hundred points.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, takewhile
from statistics import fmean, median

import attrs

from stormlog._base.text import MIB

LEAST_BYTES, LEAST_SHARE = 24 * MIB, 0.01
# For a brief look at a job that has run for days, and may go on for days. It needs a holder too.
LEAST_FAINT_BYTES, LEAST_FAINT_S = 1 * MIB, 5.0

# A job's first steps bring its gradients, its optimizer's state and its workspaces.
WARM_UP_STEPS = 2
# Growth that has lasted no longer than this many steps may be one step's, which that gives back.
STEPS_OF_A_TREND = 3
# Steps this slow are too few for a trend in time, and are judged one by one.
SLOW_STEP_S, MOST_SLOW_STEPS = 0.5, 32

# About the most that Python and its imports have resident, beside arrays and the C heap.
_INTERPRETER_BYTES = 256 * MIB
_PARTS = 4
_LEAST_TOOTH_BYTES = 4 * MIB
# A dip is narrow if it lasts less than twice this fraction of the view.
_NARROW = 24
# Warm-up is a few jumps: imports, the model, the optimizer's state, a first evaluation.
_WARM_UP_JUMPS = 3
# A job often stops growing a little before it ends, to save or to tear down.
_LONGEST_TAIL = 0.25


@attrs.frozen(kw_only=True)
class Growth:
    start_s: float
    end_s: float
    start_bytes: float
    bytes: float

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def bytes_per_s(self) -> float:
        return self.bytes / self.duration_s


def find_growth(
    times_s: Sequence[float],
    lows: Sequence[float],
    *,
    excused: Sequence[bool] = (),
    least_s: float,
    least_bytes: float = LEAST_BYTES,
    least_share: float = LEAST_SHARE,
) -> Growth | None:
    """The longest steady rise that lasts until about the end, if there is one.

    `lows` are the lowest readings of evenly spaced windows. A rise into an `excused` window is
    known to be warm-up, such as an import, and is not counted. `least_share` is of the level at
    which it began.
    """
    if len(lows) <= 2 * _PARTS or max(lows) - min(lows) < least_bytes:
        return None
    # A step that takes many windows is a tooth, and the last would pass for a steep rise.
    base = _without_teeth(lows)
    teeth = [low - level for low, level in zip(lows, base, strict=True)]
    has_teeth = median(teeth[len(teeth) // 2 :]) > _LEAST_TOOTH_BYTES
    # Many jobs need less while they evaluate, and such dips would hide how the rest moves.
    for levels in [base] * has_teeth + [_without_dips(lows), lows]:
        found = [
            growth
            for end in {_top(levels), len(lows) - 1}
            if (
                growth := _rise_until(
                    end, times_s, levels, excused, least_s, least_bytes, least_share
                )
            )
            and not _comes_and_goes(growth, lows[end:])
            and _is_borne_out(growth, times_s, lows)
        ]
        if found:
            return max(found, key=lambda growth: growth.bytes)
    return None


def growth_by_step(
    ends_s: Sequence[float], floors: Sequence[float], least_bytes: float
) -> Growth | None:
    """The last few steps, if each kept about as much. `floors` are the lows between their ends."""
    rises = [after - before for before, after in pairwise(floors)]
    usual = median(rises[-STEPS_OF_A_TREND:]) if rises else 0
    alike = list(takewhile(lambda rise: 0 < usual / 2 <= rise <= 2 * usual, reversed(rises)))
    if sum(alike) < least_bytes:
        return None
    start_s, start_bytes = ends_s[-1 - len(alike)], floors[-1 - len(alike)]
    return Growth(start_s=start_s, end_s=ends_s[-1], start_bytes=start_bytes, bytes=sum(alike))


def _comes_and_goes(growth: Growth, later: Sequence[float]) -> bool:
    """A leak may be released as the job ends, but it does not keep coming back."""
    shares = [(low - growth.start_bytes) / growth.bytes for low in later]
    released = next((index for index, share in enumerate(shares) if share < 0.4), len(shares))
    rebounds = sum(after - before > 0.2 for before, after in pairwise(shares[released:]))
    return rebounds > 1 and max(shares[released:]) > 0.5


def _without_teeth(lows: Sequence[float]) -> list[float]:
    """Cut off the narrow peaks, and leave slopes and steps as they are."""
    width = max(len(lows) // 8, 3)
    floors = _sliding(min, lows, width)
    return _sliding(max, [*[floors[0]] * (width - 1), *floors, *[floors[-1]] * (width - 1)], width)


def _without_dips(lows: Sequence[float]) -> list[float]:
    """Fill in the narrow valleys, and leave slopes and steps as they are."""
    width = len(lows) // _NARROW * 2 + 1
    edged = [*[lows[0]] * (width - 1), *lows, *[lows[-1]] * (width - 1)]
    return _sliding(min, _sliding(max, edged, width), width)


def _sliding(
    pick: Callable[[Sequence[float]], float], values: Sequence[float], width: int
) -> list[float]:
    return [pick(values[index : index + width]) for index in range(len(values) - width + 1)]


def _is_borne_out(growth: Growth, times_s: Sequence[float], lows: Sequence[float]) -> bool:
    """Whether the lows themselves rise too, their dips included, and not only their outline."""
    span = slice(bisect_left(times_s, growth.start_s), bisect_right(times_s, growth.end_s))
    inside = lows[span]
    earlier, later = sorted(inside[: len(inside) // 2]), inside[len(inside) // 2 :]
    # How often a later reading is above an earlier one. In noise alone, that is half of the time.
    above = fmean(bisect_left(earlier, low) for low in later) / len(earlier)
    if above < 0.72 or _usual_slope(times_s[span], inside) < 0.4 * growth.bytes_per_s:
        return False
    # The first quarter may hold the end of start-up, which is lower than any later dip.
    inside = inside[len(inside) // 4 :]
    half = len(inside) // 2
    return min(inside[half:]) - min(inside[:half]) >= 0.12 * growth.bytes


def allocates_nothing(resident: float, writable: float | None, heap: float | None) -> bool:
    """Whether, by these rises, pages become resident in address space that the process had."""
    return writable is not None and max(writable, heap or 0) < 0.2 * resident


def left_to_fill(growth: Growth, allocated_bytes: float) -> float | None:
    """At most how much of what the program has allocated is yet to be written, as of np.zeros.

    None if that cannot hold the growth. Then an allocator has reserved the address space ahead, as
    mimalloc, jemalloc and Arrow do, and will reserve more.
    """
    written = max(growth.start_bytes - _INTERPRETER_BYTES, 0)
    left = allocated_bytes - written - growth.bytes
    return left if left >= 0 else None


def _top(lows: Sequence[float]) -> int:
    """Where memory stood highest for two windows running, before any final release."""
    tail = range(int(len(lows) * (1 - _LONGEST_TAIL)), len(lows))
    return max(tail, key=lambda index: min(lows[index - 1], lows[index]))


def _rise_until(
    end: int,
    times_s: Sequence[float],
    lows: Sequence[float],
    excused: Sequence[bool],
    least_s: float,
    least_bytes: float,
    least_share: float,
) -> Growth | None:
    # The floor is the memory that is never given back. Spikes and sawteeth do not lift it.
    floor = list(accumulate(reversed(lows[: end + 1]), min))[::-1]
    rises = [after - before for before, after in pairwise(floor)]
    skipped = {index for index, is_excused in enumerate(excused[1 : end + 1]) if is_excused}
    for index in skipped:
        rises[index] = 0.0
    if sum(rises) < least_bytes:
        return None
    for start in range(end - 2 * _PARTS + 1):
        if not rises[start]:
            continue
        stop = _last_rise(rises, start)
        span_s, total = times_s[stop] - times_s[start], sum(rises[start:stop])
        if span_s < least_s or total < max(least_bytes, least_share * floor[start]):
            continue
        # A tail that is long for this rise is a plateau: whatever grew is bounded.
        if times_s[-1] - times_s[stop] > _LONGEST_TAIL * (times_s[-1] - times_s[start]):
            continue
        # While imports and compilations are this dense, the job is still starting.
        head = range(start, start + (stop - start) // 4)
        if len(skipped.intersection(head)) > 0.25 * len(head):
            continue
        # An import in the midst of it is neither a rise nor a pause.
        counted = [rises[index] for index in range(start, stop) if index not in skipped]
        if _is_steady(counted) and not _has_happened_before(lows, floor, start, stop):
            # What is left of warm-up, and noise at the end, lift the floor but not the usual slope.
            usual = _usual_slope(times_s[start : stop + 1], lows[start : stop + 1]) * span_s
            return Growth(
                start_s=times_s[start],
                end_s=times_s[stop],
                start_bytes=floor[start],
                bytes=usual if 0.4 * total < usual < total else total,
            )
    return None


def _usual_slope(times_s: Sequence[float], lows: Sequence[float]) -> float:
    half = len(lows) // 2
    rise = median(lows[half:]) - median(lows[:half])
    return rise / (median(times_s[half:]) - median(times_s[:half]))


def _last_rise(rises: Sequence[float], start: int) -> int:
    """The point at which all but the last hundredth of the growth has happened."""
    remaining = 0.01 * sum(rises[start:])
    stop = len(rises)
    while stop > start + 1 and rises[stop - 1] <= remaining:
        stop -= 1
        remaining -= rises[stop]
    return stop


def _is_steady(rises: Sequence[float]) -> bool:
    count = len(rises)
    if count < 2 * _PARTS:
        return False
    ordinary = sorted(rises)[:-_WARM_UP_JUMPS]
    # Noise lifts the floor a little, which must not pass for the first half of a late rise.
    if sum(ordinary) < 0.3 * sum(rises) or sum(rises[: count // 2]) < 0.15 * sum(ordinary):
        return False
    parts = [rises[count * n // _PARTS : count * (n + 1) // _PARTS] for n in range(_PARTS)]
    rates = [sum(part) / len(part) for part in parts]
    usual = median(rates)
    if min(rates) < 0.25 * usual or not usual:
        return False
    # A first part well above the rest still holds warm-up, and a fading end is a cache filling.
    head = rises[: max(count // 16, 1)]
    warming = rates[0] > 2.2 * usual or sum(head) > max(0.25 * sum(rises), 1.5 * sorted(rises)[-2])
    return not warming and sum(rates[2:]) >= 0.5 * sum(rates[:2])


def _has_happened_before(
    lows: Sequence[float], floor: Sequence[float], start: int, stop: int
) -> bool:
    """Whether memory climbed about as far just before, and was released, as in a sawtooth."""
    base, height = floor[start], floor[stop] - floor[start]
    before = [(low - base) / height for low in lows[max(start - 4 * (stop - start), 0) : start]]
    climbing = sum(0.25 < level < 0.75 for level in before)
    return max(before, default=0) >= 0.75 and climbing >= 0.25 * (stop - start)
