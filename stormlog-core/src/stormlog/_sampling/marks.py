"""Keep high-water marks that were set before a recorded block out of its recording."""

from collections.abc import Iterator

from stormlog import _series
from stormlog._events import Unmeasured
from stormlog._interfaces import Readings


class EarlierMarks:
    """A mark says nothing of the block until it has moved."""

    def __init__(self, at_start: Readings) -> None:
        self._marks = {s: value for s, value in at_start.items() if s.kind == "peak" and value}

    def removed_from(self, readings: Readings) -> Readings:
        if not self._marks:
            return readings
        for series, value in readings.items():
            if value is not None and value != self._marks.get(series):
                self._marks.pop(series, None)
        return {series: value for series, value in readings.items() if series not in self._marks}

    def caveats(self) -> Iterator[Unmeasured]:
        for series in list(self._marks):
            if series.name in (_series.RSS_PEAK, _series.ALLOCATED_PEAK):
                yield Unmeasured(
                    what=f"the exact peak on {series.device}",
                    reason="the process was higher before the block, so this is the highest sample",
                )
