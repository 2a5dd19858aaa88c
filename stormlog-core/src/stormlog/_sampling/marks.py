"""Give a recording the high-water marks that were set during it, and no others."""

from collections.abc import Iterator

from stormlog._model import series_names
from stormlog._model.events import Unmeasured
from stormlog._model.interfaces import Readings
from stormlog._model.records import Series


class Marks:
    """A mark says nothing of a block until it has moved, and a reset must not lose it."""

    def __init__(self, at_start: Readings) -> None:
        self._marks = {s: value for s, value in at_start.items() if s.kind == "peak" and value}
        self._erased: dict[Series, float] = {}

    def keep(self, readings: Readings) -> None:
        """Hold these marks for the next sample. Any thread may call this."""
        for series, value in readings.items():
            if series.kind == "peak" and value and value != self._marks.get(series):
                self._erased[series] = max(value, self._erased.get(series, 0))

    def own(self, readings: Readings) -> Readings:
        own = self._moved(readings)
        for series in self._erased.keys() & readings.keys() if self._erased else ():
            own = {**own, series: max(self._erased.pop(series), own.get(series) or 0)}
        return own

    def _moved(self, readings: Readings) -> Readings:
        if not self._marks:
            return readings
        for series, value in readings.items():
            if value is not None and value != self._marks.get(series):
                self._marks.pop(series, None)
        return {series: value for series, value in readings.items() if series not in self._marks}

    def caveats(self) -> Iterator[Unmeasured]:
        for series in list(self._marks):
            if series.name in (series_names.RSS_PEAK, series_names.ALLOCATED_PEAK):
                yield Unmeasured(
                    what=f"the exact peak on {series.device}",
                    reason="an earlier peak was higher, so this is the highest sample",
                )
