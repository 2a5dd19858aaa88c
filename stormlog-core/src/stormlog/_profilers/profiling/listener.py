"""The engine's sampler with nothing on disk behind it."""

import logging

from stormlog._model.interfaces import Collector
from stormlog._sampling.null_writer import NullWriter
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S, Sampler

log = logging.getLogger("stormlog")


class Listener(NullWriter):
    """A sampler of one collector, and its destination. Subclasses hear the events."""

    def __init__(self, collector: Collector, interval_s: float = DEFAULT_INTERVAL_S) -> None:
        super().__init__(interval_s)
        self._sampler = Sampler(self)
        self._sampler.add(type(collector).__name__, collector)
