"""Let a recorder sample less often while it would only repeat what the watcher reads.

Each of its samples takes the GIL from the job, and the watcher's take nothing.
"""

import math

from stormlog._base.text import MIB
from stormlog._model import series_names
from stormlog._model.events import Event, Joined, PhaseRuns
from stormlog._model.interfaces import Readings
from stormlog._model.records import HOST, Series
from stormlog._sampling.highs import lifted

_EAGER_S = 10.0
_LEAST_RISE_BYTES = 16 * MIB
_LEVELS = (
    Series(series_names.ANONYMOUS),
    Series(series_names.RSS),
    Series(series_names.RSS_PEAK, kind="peak"),
)
# The watcher reads these too, or they need be read no more often than a calm recorder does.
_UNHURRIED = {
    series_names.RSS,
    series_names.RSS_PEAK,
    series_names.ANONYMOUS,
    series_names.WRITABLE,
    series_names.HEAP_USED,
    series_names.HEAP_FREE,
    series_names.POOLED,
    series_names.POOLED_PEAK,
    series_names.FRAMEWORK_CALLS,
}


class Pace:
    def __init__(self, *, may_rest: bool) -> None:
        self._eager_until_s = _EAGER_S if may_rest else math.inf
        self._highs = dict.fromkeys(_LEVELS, 0.0)
        self._seen_s = 0.0
        # How fast the host's memory rises by a leak whose line is known.
        self.explained_per_s = 0.0

    def is_calm(self, now_s: float) -> bool:
        return now_s > self._eager_until_s

    def hurry(self, now_s: float) -> None:
        self._eager_until_s = max(self._eager_until_s, now_s + _EAGER_S)

    def see_event(self, now_s: float, event: Event) -> None:
        if isinstance(event, Joined):
            # Ranks are compared by when things happened in each.
            self._eager_until_s = math.inf
        # A known leak makes new highs, and so events, for as long as it lasts.
        elif not (self.explained_per_s or isinstance(event, PhaseRuns)):
            self.hurry(now_s)

    def see_readings(self, now_s: float, readings: Readings) -> None:
        explained_bytes, self._seen_s = self.explained_per_s * (now_s - self._seen_s), now_s
        for series, high in self._highs.items():
            level = readings.get(series) or 0
            self._highs[series] = lifted(high, level, explained_bytes)
            if level > self._highs[series] + _LEAST_RISE_BYTES:
                self._highs[series] = level
                self.hurry(now_s)
        if any(s.name not in _UNHURRIED or s.device != HOST for s in readings):
            self.hurry(now_s)
