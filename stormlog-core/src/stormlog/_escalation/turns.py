"""Work in short turns, during which the job's Python threads wait."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stormlog._originals import os, time

# Most censuses fit into one turn, and so see one moment of the job.
_TURN_S = 0.08
# A waiting thread asks for the interpreter only after this long, which no turn should reach.
_UNDISTURBED_S = 0.2
# Handing the interpreter to another thread and back takes longer than this.
_SHORTEST_SWITCH_S = 40e-6
_REST_S = 0.02
_POLL_S, _LONGEST_POLL_S = 0.002, 0.05
_LONGEST_WAIT_S = 30.0

_usual_interval_s: list[float] = []


class StoppedError(Exception):
    """The work must end now. The message says why."""


class Turns:
    def __init__(self, is_busy: Callable[[], bool], rest: Callable[[float], object]) -> None:
        """`rest(seconds)` waits between turns, and may raise StoppedError."""
        self._is_busy, self._rest = is_busy, rest
        self._ends_s = self._secured_s = 0.0

    @contextmanager
    def taken(self) -> Iterator[None]:
        try:
            self._begin()
            yield
        finally:
            _restore_interval()

    def is_over(self) -> bool:
        return time.monotonic() > self._ends_s

    def secure(self) -> None:
        """Call before reading native state. If the job got in after all, wait until it is safe."""
        if time.monotonic() - self._secured_s > _SHORTEST_SWITCH_S and self._is_busy():
            self.next()
        self._secured_s = time.monotonic()

    def next(self) -> None:
        _restore_interval()
        self._rest(_REST_S)
        self._begin()

    def _begin(self) -> None:
        started_s = time.monotonic()
        while (waited_s := time.monotonic() - started_s) < _LONGEST_WAIT_S:
            if not self._is_busy():
                _hold_interpreter()
                if not self._is_busy():
                    self._ends_s = time.monotonic() + _TURN_S
                    return
                _restore_interval()
            # A long backward pass is followed by a long forward pass, so there is no hurry.
            self._rest(max(_POLL_S, min(waited_s / 8, _LONGEST_POLL_S)))
        raise StoppedError("a backward pass was always running")


def _hold_interpreter() -> None:
    if not _usual_interval_s:
        _usual_interval_s.append(sys.getswitchinterval())
        sys.setswitchinterval(_UNDISTURBED_S)
    # A thread that already waits does so by the old interval, until it has had its go.
    time.sleep(0)


def _restore_interval() -> None:
    if _usual_interval_s:
        usual_s = _usual_interval_s.pop()
        # If the job has set an interval of its own meanwhile, that one stands.
        if abs(sys.getswitchinterval() - _UNDISTURBED_S) < 1e-5:
            # Python truncates to microseconds, so the figure that it gave could come back short.
            sys.setswitchinterval(usual_s + 5e-7)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_interval)
