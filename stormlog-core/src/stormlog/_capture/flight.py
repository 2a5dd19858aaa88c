"""The flight recorder: keep what the job looked like when a request for memory failed.

The samples that lead up to it are in the recording already.
"""

import math
import sys
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import attrs

from stormlog._base.text import MIB
from stormlog._capture.errors import Errors, chain_of
from stormlog._capture.escalation.escalator import Escalator
from stormlog._model.error_text import harmless_message
from stormlog._model.events import Raised
from stormlog._model.observations import OutOfMemory
from stormlog._process import caught_errors
from stormlog._process.host.headroom import Headroom
from stormlog._process.host.machine import address_space_limit
from stormlog._process.host.process import read_memory
from stormlog._process.originals import os
from stormlog._process.threads import spawn
from stormlog._sampling.sampler import Sampler

# A job may catch one at every step for days.
_ALWAYS_STORED, _STORE_EVERY_S, _EXAMINE_EVERY_S = 32, 5.0, 60.0
# How long the job waits for us after an error that it caught, and after one that it did not.
_PAUSE_S, _LAST_PAUSE_S = 0.25, 1.5
# What a new thread may take of the address space, with its arena.
_THREAD_BYTES = 128 * MIB


class FlightRecorder:
    def __init__(
        self, sampler: Sampler, errors: Errors, escalator: Callable[[], Escalator | None]
    ) -> None:
        self._sampler, self._errors, self._escalator = sampler, errors, escalator
        self.reset()

    def reset(self) -> None:
        self._main_thread = get_ident()
        self._in_handlers: set[int] = set()
        self._uncaught_id: int | None = None
        self._stored = 0
        # A 1 for each error since the last that was stored, and the latest of them.
        self._unstored: list[int] = []
        self._latest: OutOfMemory | None = None
        self._stored_s = self._examined_s = -math.inf

    def watch(self, cls: type[BaseException], plugin: str) -> None:
        self._errors.add_class(cls, plugin)
        caught_errors.when_released(cls, self._released)

    def close(self) -> None:
        caught_errors.forget(self._released)

    def observe(self) -> None:
        earlier, self._in_handlers = self._in_handlers, caught_errors.being_handled()
        for error, lines in filter(None, map(caught_errors.replica, self._in_handlers - earlier)):
            if raised := self._errors.if_out_of_memory(error, lines):
                self._store(_event(raised, caught=True))
        self._store(None)

    def uncaught(self, error: BaseException) -> None:
        for link in chain_of(error):
            if raised := self._errors.if_out_of_memory(link):
                self._uncaught_id = id(link)
                event = _event(raised, caught=False)
                self._sampler.emit(self._examined(event, _frames(link), _LAST_PAUSE_S))
                return

    def _released(self, error: BaseException) -> None:
        """Runs on the job's thread. The error's frames must be let go before this returns."""
        # One without a traceback was made, or copied, but never raised.
        if id(error) == self._uncaught_id or not error.__traceback__:
            return
        if (raised := self._errors.if_out_of_memory(error, as_it_is_freed=True)) is None:
            return
        # No code is left to run: the job has called `sys.exit` while it handled the error.
        if sys._getframe(1).f_back is None and get_ident() == self._main_thread:
            self.uncaught(error)
            return
        events, now_s = [_event(raised, caught=True)], self._sampler.now_s()
        limit = Headroom().own()
        if now_s - self._examined_s > _EXAMINE_EVERY_S and (
            limit is None or limit.free_bytes > _THREAD_BYTES
        ):
            self._examined_s, frames = now_s, _frames(error)
            try:
                # Not here, where a compiler may be tracing and a plugin could hang the job.
                spawn(
                    lambda: events.append(self._examined(events[0], frames, _PAUSE_S)),
                    self._sampler.own_fault,
                ).wait(2 * _PAUSE_S)
            except RuntimeError:  # no thread to spare
                pass
            finally:
                frames.clear()
        self._store(events[-1], at_once=len(events) > 1)

    def _store(self, event: OutOfMemory | None, *, at_once: bool = False) -> None:
        """Any thread may call it. With a lock here, a finalizer could hang the job."""
        now_s = self._sampler.now_s()
        is_due = self._stored < _ALWAYS_STORED or now_s - self._stored_s > _STORE_EVERY_S
        if at_once or is_due or self._sampler.stopping.is_set:
            count = 1 if event else 0
            with suppress(IndexError):
                while True:
                    count += self._unstored.pop()
            if count and (latest := event or self._latest):
                self._sampler.emit(attrs.evolve(latest, count=count))
                self._stored, self._stored_s = self._stored + 1, now_s
        elif event:
            self._latest = event
            self._unstored.append(1)

    def _examined(self, event: OutOfMemory, frames: list[FrameType], time_s: float) -> OutOfMemory:
        event = attrs.evolve(event, files=self._sampler.keep_evidence())
        try:
            if escalator := self._escalator():
                return attrs.evolve(event, devices=escalator.at_failure(frames, time_s))
        except Exception as error:  # noqa: BLE001 - the rest is still worth keeping
            return attrs.evolve(event, no_census=harmless_message(error) or type(error).__name__)
        return attrs.evolve(event, no_census="the search for holders is switched off")


def _event(raised: Raised, *, caught: bool) -> OutOfMemory:
    memory = read_memory(os.getpid())
    return OutOfMemory(
        error=raised,
        caught=caught,
        rss_bytes=memory.rss_bytes if memory else None,
        virtual_bytes=memory.virtual_bytes if memory else None,
        address_space_limit_bytes=address_space_limit(),
    )


def _frames(error: BaseException) -> list[FrameType]:
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append(entry.tb_frame)
        entry = entry.tb_next
    return frames
