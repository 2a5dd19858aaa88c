"""Warn once, while the job runs, that its allocator keeps running out of room."""

from pathlib import Path

import attrs

from stormlog._model import series_names
from stormlog._model.format import RETRIES_FILE
from stormlog._model.growth import WARM_UP_STEPS
from stormlog._model.interfaces import Readings
from stormlog._model.retries import ALARMING_RETRIES, retried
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
                # A job that tries sizes on purpose has one for each error.
                retries -= readings.get(attrs.evolve(series, name=series_names.OOMS)) or 0
                count = int(retries - self._at_warm_up.setdefault(series.device, retries))
                if count >= ALARMING_RETRIES:
                    self._warn(series.device, count)

    def _warn(self, device: str, count: int) -> None:
        self._is_done = True
        notice_once(self._marker, f"{device} is nearly out of memory: {retried(count)}.")
