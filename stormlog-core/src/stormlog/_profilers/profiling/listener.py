"""The engine's sampler with nothing on disk behind it."""

import logging
from collections.abc import Callable, Iterable

from stormlog._base.errors import describe
from stormlog._model.interfaces import Collector
from stormlog._sampling.null_writer import NullWriter
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S, Sampler

log = logging.getLogger("stormlog")


def call_each(callbacks: Iterable[Callable[..., object]], *arguments: object) -> None:
    for callback in list(callbacks):
        try:
            callback(*arguments)
        except Exception as error:  # noqa: BLE001 - the user's code, and sampling must go on
            log.warning("A callback failed. %s", describe(error))


class Listener(NullWriter):
    """A sampler of one collector, and its destination. Subclasses hear the events."""

    def __init__(self, collector: Collector, interval_s: float = DEFAULT_INTERVAL_S) -> None:
        super().__init__(interval_s)
        self._sampler = Sampler(self)
        self._sampler.add(type(collector).__name__, collector)
