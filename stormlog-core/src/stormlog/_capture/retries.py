"""Warn once, while the job runs, that its allocator meets requests only on a second try."""

from pathlib import Path

import attrs

from stormlog._model import series_names
from stormlog._model.format import RETRIES_FILE
from stormlog._model.growth import ALARMING_RETRIES, WARM_UP_STEPS
from stormlog._model.interfaces import Readings
from stormlog._process.notices import notice_once


class RetryWarning:
    def __init__(self, folder: Path) -> None:
        self._marker = folder / RETRIES_FILE
        self._at_warm_up: dict[str, float] = {}
        self._is_done = False

    def observe(self, readings: Readings, steps: int) -> None:
        if self._is_done or steps < WARM_UP_STEPS:
            return
        for series, retries in readings.items():
            if series.name == series_names.ALLOC_RETRIES and retries is not None:
                # Each failure was retried first.
                met = retries - (readings.get(attrs.evolve(series, name=series_names.OOMS)) or 0)
                count = int(met - self._at_warm_up.setdefault(series.device, met))
                if count >= ALARMING_RETRIES:
                    self._warn(series.device, count)

    def _warn(self, device: str, count: int) -> None:
        self._is_done = True
        notice_once(
            self._marker,
            f"{device} is nearly out of memory: {count} requests succeeded only on a second try.",
        )
