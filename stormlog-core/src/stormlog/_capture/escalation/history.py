"""Notice that a reading grows, from its recent past at several scales, in constant memory."""

import math
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from stormlog._base.text import MIB
from stormlog._model.growth import (
    LEAST_FAINT_BYTES,
    LEAST_FAINT_S,
    LEAST_SHARE,
    MOST_SLOW_STEPS,
    Growth,
    find_growth,
    growth_by_step,
)

_FINEST_S = 0.1
_SCALES = 8
_ZOOM = 4
_WINDOWS = 64


class _Least(NamedTuple):
    seconds: float
    bytes: float
    share: float


# Keener than the analyzer: to look costs little, and there may be no later chance.
_USUAL = _Least(0.9, 12 * MIB, LEAST_SHARE)
_FAINT = _Least(LEAST_FAINT_S / 2, LEAST_FAINT_BYTES / 2, 0)


class _Scale:
    def __init__(self, width_s: float) -> None:
        self.width_s = width_s
        self.times_s: deque[float] = deque(maxlen=_WINDOWS)
        self.lows: deque[float] = deque(maxlen=_WINDOWS)
        self.excused: deque[bool] = deque(maxlen=_WINDOWS)
        self.growth: Growth | None = None
        self._open: tuple[float, float, bool] | None = None
        # By their starts. They are asked for at each sample, and change only as a window closes.
        self._rates: dict[float, float] = {}

    def add(self, time_s: float, value: float, excused: bool) -> tuple[float, bool] | None:
        """Returns the low of the window that this reading has closed, if it has."""
        started_s, low, was_excused = self._open or (time_s, value, False)
        # A little early, so that the sampler's jitter does not make every other window double.
        if time_s - started_s < 0.8 * self.width_s:
            self._open = started_s, min(low, value), was_excused or excused
            return None
        self._open = time_s, value, excused
        self.times_s.append(started_s)
        self.lows.append(low)
        self.excused.append(was_excused)
        self._rates.clear()
        return low, was_excused

    def look(self, least: _Least) -> None:
        if self.lows[-1] - min(self.lows) >= least.bytes:
            # A rise shows in the lows one window after it happened.
            marks = pairwise([False, *self.excused])
            self.growth = find_growth(
                list(self.times_s),
                list(self.lows),
                excused=list(map(any, marks)),
                least_s=least.seconds,
                least_bytes=least.bytes,
                least_share=least.share,
            )

    def current_growth(self, now_s: float) -> Growth | None:
        growth = self.growth
        is_over = growth and now_s - growth.end_s > max(0.3 * growth.duration_s, 3 * self.width_s)
        return None if is_over else growth

    def rate(self, start_s: float) -> float:
        if start_s not in self._rates:
            since = [p for p in zip(self.lows, self.times_s, strict=True) if p[1] >= start_s]
            if len(since) < 2:
                return 0.0
            edge = max(len(since) // 4, 1)
            (first, first_s), (last, last_s) = min(since[:edge]), min(since[-edge:])
            self._rates[start_s] = (last - first) / (last_s - first_s)
        return self._rates[start_s]


class StepHistory:
    """The lowest reading of each of the last few steps."""

    def __init__(self) -> None:
        self._ends_s: deque[float] = deque(maxlen=MOST_SLOW_STEPS)
        self._floors: deque[float] = deque(maxlen=MOST_SLOW_STEPS)
        self._low = math.inf
        self.growth: Growth | None = None

    def add(self, value: float) -> None:
        self._low = min(self._low, value)

    def end_step(self, time_s: float) -> None:
        self._ends_s.append(time_s)
        self._floors.append(self._low)
        self._low = math.inf
        self.growth = growth_by_step(list(self._ends_s), list(self._floors), _USUAL.bytes / 2)


class History:
    def __init__(self, *, finds_growth: bool = True, is_keen: bool = False) -> None:
        self._least = _FAINT if is_keen else _USUAL
        # Each is made when it is first reached, which in a brief recording most never are.
        self._scales: list[_Scale] = []
        self._finds_growth, self._has_growth = finds_growth, False

    def add(self, time_s: float, value: float, *, excused: bool = False) -> None:
        """`excused` says that memory rose for a known, passing reason since the last reading."""
        for index in range(_SCALES):
            if index == len(self._scales):
                self._scales.append(_Scale(_FINEST_S * _ZOOM**index))
            scale = self._scales[index]
            if (closed := scale.add(time_s, value, excused)) is None:
                break
            value, excused = closed
            if self._finds_growth:
                scale.growth = None
                # A look takes half a millisecond, and the longer view would win.
                if not any(each.current_growth(time_s) for each in self._scales[index + 1 :]):
                    scale.look(self._least)
                self._has_growth = scale.growth is not None or (
                    self._has_growth and any(other.growth for other in self._scales)
                )

    def growth(self, now_s: float) -> Growth | None:
        """The longest steady rise that is still going on."""
        if not self._has_growth:
            return None
        found = filter(None, (scale.current_growth(now_s) for scale in self._scales))
        return max(found, key=lambda growth: growth.duration_s, default=None)

    def rate(self, start_s: float) -> float:
        """How far the lows have moved in a second, since then."""
        for scale in self._scales:
            if scale.lows and (len(scale.lows) < _WINDOWS or scale.times_s[0] <= start_s):
                return scale.rate(start_s)
        return 0.0
