"""Run the engine's sampler for one reading, and hand what it reads to a caller, not to disk."""

import atexit
import math
import os
from collections.abc import Callable
from typing import Generic, TypeVar

from stormlog._base.errors import message_of
from stormlog._model.error_text import harmless_message
from stormlog._model.events import Event, PluginFault
from stormlog._model.interfaces import Collector, Readings
from stormlog._profilers.profiling.listener import Listener, log

T = TypeVar("T")

_SHORTEST_INTERVAL_S = 0.001


def check_positive(name: str, value: float) -> None:
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"{name} must be > 0, not {value}")


def _warn(reason: str, whole: str = "") -> None:
    log.warning("Cannot sample memory: %s", reason)


class Ticker(Listener, Collector, Generic[T]):
    """Calls `deliver(read())` at once, at each interval and when it is stopped.

    If `read` raises or hangs, it is retried with back-off. `failed` is told why, first in words
    that may be stored and then in full.
    """

    runs_in = "watcher"

    def __init__(
        self,
        interval_s: float,
        read: Callable[[], T],
        deliver: Callable[[T], object],
        failed: Callable[[str, str], object] = _warn,
    ) -> None:
        check_positive("interval", interval_s)
        self._read, self._deliver, self._failed = read, deliver, failed
        self._waiting: list[T] = []
        self._reading = self._halted = False
        super().__init__(self, max(interval_s, _SHORTEST_INTERVAL_S))
        # An observer, so that a slow callback of the user's is not taken for a hung collector.
        self._sampler.observers.append(self._observe)

    def begin(self) -> None:
        self._sampler.start()
        # A thread that is inside a framework when Python exits can abort the process.
        atexit.register(self.halt)

    def halt(self) -> None:
        atexit.unregister(self.halt)
        if self.manifest.pid == os.getpid():
            self._sampler.stop()
        self._halted = True

    def sample(self) -> Readings:
        self._reading = True
        try:
            self._waiting = [self._read()]
        except Exception as error:
            if not self._halted:
                name = type(error).__name__
                self._failed(harmless_message(error) or name, message_of(error) or name)
            raise
        finally:
            self._reading = False
        return {}

    def _observe(self, time_s: float, readings: Readings) -> None:
        if self._waiting and not self._halted:
            self._deliver(self._waiting.pop())

    def add_event(self, time_s: float, plugin: str | None, event: Event) -> None:
        if isinstance(event, PluginFault) and event.reason:
            if plugin is None:
                _warn(event.reason)
            elif self._reading:
                self._failed(event.reason, event.reason)
