"""Follow each device's memory while the job runs, and say which of them keep growing."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import attrs

from stormlog._capture.escalation.forecast import Forecaster, Trend
from stormlog._capture.escalation.history import History, StepHistory
from stormlog._census.rises import Rise
from stormlog._census.search import Searcher
from stormlog._model import series_names
from stormlog._model.events import Event
from stormlog._model.growth import (
    SLOW_STEP_S,
    STEPS_OF_A_TREND,
    WARM_UP_STEPS,
    Growth,
    allocates_nothing,
    left_to_fill,
)
from stormlog._model.interfaces import Readings
from stormlog._model.observations import Census, Gain, Search, key_value_caches
from stormlog._model.records import HOST

_TRENDS = (series_names.HEAP_FREE, series_names.HEAP_USED, series_names.WRITABLE)
# A share of the growth.
_EXPLAINED = 0.3
# What has been loaded is then often joined or converted.
_AFTER_LOADING_S = 5.0
# Two rises, with room for steps that differ.
_SURE_STEPS = 1.5


class GrowthFollower:
    def __init__(self, forecaster: Forecaster, *, is_attached: bool = False) -> None:
        self._forecaster = forecaster
        self._histories: dict[str, History] = defaultdict(partial(History, is_keen=is_attached))
        self._by_step: dict[str, StepHistory] = defaultdict(StepHistory)
        # The devices whose growth only their slow steps show.
        self._tentative: set[str] = set()
        self._trends = {name: History(finds_growth=False) for name in _TRENDS}
        self._latest: dict[str, float] = {}
        self._levels: dict[str, float] = {}
        self._searches: dict[str, Search] = {}
        self._loading_s: dict[str, float] = {}
        self._array_bytes = 0
        self._steps = 0
        self._stepped_s = 0.0
        # How long the last step took.
        self.step_s = 0.0
        # The one before it took about as long, so it was no evaluation or other break.
        self.is_regular = False
        self.is_warm = False

    def observe(
        self,
        now_s: float,
        readings: Readings,
        levels: Mapping[str, float],
        *,
        steps: int,
        importing: bool,
    ) -> dict[str, Growth]:
        """Returns the growth of each device that has any."""
        if steps != self._steps:
            self._end_step(now_s, steps)
        if steps >= WARM_UP_STEPS and not self.is_warm:
            # Gradients and the optimizer's state have just appeared.
            self.is_warm = True
            self._histories.clear()
        growing: dict[str, Growth] = {}
        if any(value for series, value in readings.items() if series.name == series_names.PASS_AGE):
            levels = {d: min(level, self._levels.get(d, level)) for d, level in levels.items()}
        self._levels = dict(levels)
        for device, level in levels.items():
            self._histories[device].add(now_s, level, excused=importing and device == HOST)
            if growth := self._growth(now_s, device, level):
                growing[device] = growth
            else:
                self._searches.pop(device, None)
        for series, value in readings.items():
            if series.name in self._trends and series.pid is None and value is not None:
                self._trends[series.name].add(now_s, value)
                self._latest[series.name] = value
        return growing

    def _end_step(self, now_s: float, steps: int) -> None:
        if self._steps:
            before_s, self.step_s = (
                self.step_s,
                (now_s - self._stepped_s) / abs(steps - self._steps),
            )
            self.is_regular = self.step_s < 2 * before_s
        self._steps, self._stepped_s = steps, now_s
        if self.step_s < SLOW_STEP_S:
            self._by_step.clear()
        for history in self._by_step.values():
            history.end_step(now_s)

    def _growth(self, now_s: float, device: str, level: float) -> Growth | None:
        growth, by_step = self._histories[device].growth(now_s), None
        if self._steps:
            history = self._by_step[device]
            history.add(level)
            by_step = history.growth if now_s < self._stepped_s + 2 * self.step_s else None
        self._tentative.discard(device)
        # A shorter rise is one step's own.
        if by_step and not (growth and growth.duration_s > STEPS_OF_A_TREND * self.step_s):
            self._tentative.add(device)
            return by_step
        return growth

    def forecast(
        self,
        now_s: float,
        readings: Readings,
        growing: Mapping[str, Growth],
        searcher: Searcher | None,
        *,
        is_stopped: bool,
    ) -> None:
        """`is_stopped` says that the last search could not be made."""
        trends = {}
        for device, growth in growing.items():
            is_unproven = device in self._tentative and not self._gains(device, growth)
            if is_unproven or growth.duration_s <= STEPS_OF_A_TREND * self.step_s:
                continue
            if is_stopped or searcher is None:
                is_early = not is_stopped
            else:
                rate = growth.bytes_per_s
                is_early = searcher.may_be_start_up(device, rate, has_stepped=self.is_warm)
            is_freed = device == HOST and self._retained(growth) > _EXPLAINED * growth.bytes_per_s
            trends[device] = Trend(growth, self._most_bytes(device, growth), is_early, is_freed)
        self._forecaster.observe(now_s, readings, trends, self._steps)

    def note(self, event: Event) -> None:
        """Take in what a census or a search has found."""
        if isinstance(event, Search) and not event.stopped:
            self._searches[event.device] = event
        elif isinstance(event, Census):
            self._array_bytes = event.host_array_bytes

    def _gains(self, device: str, growth: Growth) -> tuple[Gain, ...]:
        """Those of the last search, if they account for a good part of the growth."""
        search = self._searches.get(device)
        if search is None:
            return ()
        least = _EXPLAINED * growth.bytes_per_s * search.span_s
        return search.gains if sum(gain.bytes for gain in search.gains) > least else ()

    def _most_bytes(self, device: str, growth: Growth) -> float | None:
        first = next(iter(gains := self._gains(device, growth)), None)
        is_unnamed = first and first.holder.name is None and not first.holder.garbage
        is_read = first and first.gathering and first.gathering.read_by
        if first and (is_unnamed or is_read) and first.items > 0 and not self.is_warm:
            self._loading_s[device] = growth.end_s
        # A sequence ends, as does a comprehension that loads the data. Nobody can say when, so
        # they are taken to be half done.
        is_loading = growth.end_s < self._loading_s.get(device, -math.inf) + _AFTER_LOADING_S
        if is_loading or first in key_value_caches(gains):
            return growth.bytes
        if first:
            return first.most_bytes
        return self._left_to_fill(growth) if device == HOST else None

    def rate_since(self, device: str, start_s: float) -> float:
        history = self._histories.get(device)
        return history.rate(start_s) if history else 0.0

    def rise(self, device: str, growth: Growth, last_census_s: float) -> Rise:
        rise = Rise(
            bytes_per_s=growth.bytes_per_s,
            recent_per_s=self.rate_since(device, last_census_s),
            step_s=self.step_s if self.is_regular else 0.0,
            is_tentative=device in self._tentative
            and growth.duration_s < _SURE_STEPS * self.step_s,
        )
        if device != HOST:
            return rise
        fills = self._left_to_fill(growth) is not None and not self._gains(device, growth)
        ownerless = rise.bytes_per_s if fills else self._retained(growth)
        return attrs.evolve(rise, ownerless_per_s=ownerless, only_fills=fills)

    def _retained(self, growth: Growth) -> float:
        """How much of it in a second is memory that the job has freed."""
        return max(self._trends[series_names.HEAP_FREE].rate(growth.start_s), 0)

    def _left_to_fill(self, growth: Growth) -> float | None:
        writable, heap = (
            self._trends[name].rate(growth.start_s + growth.duration_s / 4)
            if name in self._latest
            else None
            for name in (series_names.WRITABLE, series_names.HEAP_USED)
        )
        if not allocates_nothing(growth.bytes_per_s, writable, heap):
            return None
        return left_to_fill(
            growth, max(self._latest.get(series_names.HEAP_USED, 0), self._array_bytes)
        )
