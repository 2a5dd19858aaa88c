"""The engine's sampler with nothing on disk behind it."""

import logging
import os
import time
from pathlib import Path

from stormlog._capture.sampler import DEFAULT_INTERVAL_S, Sampler
from stormlog._events import Event
from stormlog._interfaces import Collector, Readings
from stormlog._storage.format import Manifest

log = logging.getLogger("stormlog")


class Listener:
    """A sampler of one collector, and its destination. Subclasses hear the events."""

    folder = Path(os.devnull)

    def __init__(self, collector: Collector, interval_s: float = DEFAULT_INTERVAL_S) -> None:
        self.manifest = Manifest(
            run_id="",
            writer="recorder",
            host="",
            pid=os.getpid(),
            interval_s=interval_s,
            started_unix_s=time.time(),
            started_monotonic_s=time.monotonic(),
        )
        self._sampler = Sampler(self)
        self._sampler.add(type(collector).__name__, collector)

    def add_event(self, time_s: float, plugin: str | None, event: Event) -> None:
        raise NotImplementedError

    def add_samples(
        self, time_s: float, plugin: str | None, readings: Readings, *, repeat: bool = False
    ) -> None:
        pass

    def flush(self, time_s: float) -> None:
        pass
