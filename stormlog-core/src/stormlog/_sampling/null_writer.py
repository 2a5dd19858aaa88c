"""A sampler's destination that keeps nothing."""

import os
import time
from pathlib import Path

from stormlog._model.events import Event
from stormlog._model.format import Manifest
from stormlog._model.interfaces import Readings
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S


class NullWriter:
    folder = Path(os.devnull)

    def __init__(self, interval_s: float = DEFAULT_INTERVAL_S) -> None:
        self.manifest = Manifest(
            run_id="",
            writer="recorder",
            host="",
            pid=os.getpid(),
            interval_s=interval_s,
            started_unix_s=time.time(),
            started_monotonic_s=time.monotonic(),
        )

    def add_event(self, time_s: float, plugin: str | None, event: Event) -> None:
        pass

    def add_samples(
        self, time_s: float, plugin: str | None, readings: Readings, *, repeat: bool = False
    ) -> None:
        pass

    def flush(self, time_s: float) -> None:
        pass
