"""Warn once, while the job runs, of when its memory will run out."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from stormlog import _series
from stormlog._escalation.headroom import Headroom
from stormlog._escalation.history import History
from stormlog._events import Event
from stormlog._growth import Growth
from stormlog._interfaces import Readings
from stormlog._observations import Forecast
from stormlog._records import HOST
from stormlog._sampling.notice import notice_once
from stormlog._storage.format import FORECAST_FILE
from stormlog._text import duration

_LEAST_S = 5.0
# A buffer that fills for a minute says little about the next day.
_LONGEST_REACH = 200
_LONGEST_S = 3 * 86400
_EVERY_S = 0.5


class Forecaster:
    def __init__(
        self,
        emit: Callable[[Event], None],
        capacities: Mapping[str, int],
        headroom: Headroom,
        folder: Path,
    ) -> None:
        self._emit, self._capacities, self._headroom = emit, capacities, headroom
        self._marker = folder / FORECAST_FILE
        self._steps = History(finds_growth=False)
        # The shared limit's use, which is read only while this process grows.
        self._shared = History()
        self._due_s = 0.0
        self._is_done = False

    def observe(
        self,
        now_s: float,
        readings: Readings,
        growing: Mapping[str, Growth],
        most_bytes: Callable[[str, Growth], float | None],
        steps: int,
    ) -> None:
        """`most_bytes` says how much more a growth can take, if it has a bound."""
        if self._is_done:
            return
        self._steps.add(now_s, steps)
        if not growing or now_s < self._due_s:
            return
        self._due_s = now_s + _EVERY_S
        found = []
        for device, growth in growing.items():
            most = most_bytes(device, growth)
            reach_s = min(_LONGEST_REACH * growth.duration_s, _LONGEST_S)
            for limit, free, rate in self._limits(now_s, device, growth, readings):
                levels_off = most is not None and most < free
                if growth.duration_s >= _LEAST_S and free / rate <= reach_s and not levels_off:
                    steps_per_s = self._steps.rate(growth.start_s)
                    forecast = Forecast(
                        device=device,
                        limit=limit,
                        free_bytes=int(free),
                        bytes_per_s=round(rate, 1),
                        full_in_s=round(free / rate, 1),
                        step=int(steps + steps_per_s * free / rate) if steps_per_s else None,
                    )
                    found.append(forecast)
        if found:
            self._warn(min(found, key=lambda forecast: forecast.full_in_s))

    def _limits(
        self, now_s: float, device: str, growth: Growth, readings: Readings
    ) -> Iterator[tuple[str, float, float]]:
        """Each limit's name, what is left of it, and how fast that shrinks."""
        rate = growth.bytes_per_s
        if device != HOST:
            if capacity := self._capacities.get(device):
                # The device is full when a step's peak no longer fits, not when its floor does not.
                marks = (_series.ALLOCATED, _series.ALLOCATED_PEAK)
                used = [v for s, v in readings.items() if s.device == device and s.name in marks]
                yield device, max(capacity - max(filter(None, used), default=0), 0), rate
            return
        if own := self._headroom.own():
            yield own.name, own.free_bytes, rate
        if shared := self._headroom.shared():
            # Eight workers that leak alike fill the host eight times as fast as one.
            self._shared.add(now_s, -shared.free_bytes)
            together = self._shared.growth(now_s)
            yield shared.name, shared.free_bytes, max(rate, together.bytes_per_s if together else 0)

    def _warn(self, forecast: Forecast) -> None:
        self._is_done = True
        self._emit(forecast)
        step = f", near step {_roughly(forecast.step):,}" if forecast.step else ""
        notice_once(
            self._marker,
            f"at this rate {forecast.limit} is full in about {duration(forecast.full_in_s)}{step}.",
        )


def _roughly(count: int) -> int:
    return round(count, min(2 - len(str(count)), 0))
