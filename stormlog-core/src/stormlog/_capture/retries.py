"""Warn once, while the job runs, that its allocator meets requests only on a second try."""

from pathlib import Path

import attrs

from stormlog import _series
from stormlog._growth import ALARMING_RETRIES, WARM_UP_STEPS
from stormlog._interfaces import Readings
from stormlog._sampling.notice import notice_once
from stormlog._storage.format import RETRIES_FILE


class RetryWarning:
    def __init__(self, folder: Path) -> None:
        self._marker = folder / RETRIES_FILE
        self._at_warm_up: dict[str, float] = {}
        self._is_done = False

    def observe(self, readings: Readings, steps: int) -> None:
        if self._is_done or steps < WARM_UP_STEPS:
            return
        for series, retries in readings.items():
            if series.name == _series.ALLOC_RETRIES and retries is not None:
                # Each failure was retried first.
                met = retries - (readings.get(attrs.evolve(series, name=_series.OOMS)) or 0)
                count = int(met - self._at_warm_up.setdefault(series.device, met))
                if count >= ALARMING_RETRIES:
                    self._warn(series.device, count)

    def _warn(self, device: str, count: int) -> None:
        self._is_done = True
        notice_once(
            self._marker,
            f"{device} is nearly out of memory: {count} requests succeeded only on a second try.",
        )
