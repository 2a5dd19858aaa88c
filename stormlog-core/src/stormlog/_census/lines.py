"""Find the line of the user's code at which a holder grows, by watching it for a few steps."""

import dis
from _thread import get_ident
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import TypeVar

from stormlog._census.probes import Probe
from stormlog._model.origins.calls import Call
from stormlog._model.origins.packages import package_of, standard_module_of
from stormlog._model.records import Location
from stormlog._model.source import is_user_file, locate
from stormlog._process.originals import time
from stormlog._process.signal_handlers import is_from_signal_handler

T = TypeVar("T")

_ENOUGH_VOTES = 3
# What a line that is not looked at costs the job. benchmarks/escalation.py checks it.
_EVENT_S = 0.8e-6
_LEAVING = {dis.opmap[name] for name in ("RETURN_VALUE", "YIELD_VALUE")}

# A library's calls from the one that names a holder out to the one that the user made.
LibraryCalls = tuple[Call, ...]


class LineWatch:
    """`see` runs on the job's threads. Whatever grew since its last call, the last line did."""

    def __init__(
        self,
        probes: Sequence[Probe],
        *,
        allowance_s: float,
        longest_s: float,
        enough: int = _ENOUGH_VOTES,
        names: frozenset[str] = frozenset(),
    ) -> None:
        """It is over once each probe has seen `enough` growth.

        A library's function that uses one of `names` is watched line by line, as the user's are.
        """
        self._probes, self._enough, self._names = probes, enough, names
        # How often each line has been left for another.
        self._runs: Counter[Call | None] = Counter()
        self._votes: list[Counter[Call]] = [Counter() for _ in probes]
        self._library_votes: list[Counter[LibraryCalls]] = [Counter() for _ in probes]
        self._allowance_s, self._deadline_s = allowance_s, time.monotonic() + longest_s
        # Each thread's line of the user's, the calls since, and whether it is now out of sight.
        self._running: dict[int, tuple[Call | None, LibraryCalls, bool]] = {}
        self.spent_s = 0.0
        self.is_over = False

    def is_named_in(self, code: CodeType) -> bool:
        names = self._names
        is_named = not (names.isdisjoint(code.co_names) and names.isdisjoint(code.co_freevars))
        return is_named and bool(
            package_of(code.co_filename) or standard_module_of(code.co_filename)
        )

    def see(self, frame: FrameType, is_leaving: bool | None = None) -> None:
        self.spent_s += _EVENT_S
        # No variable may hold the code, whose references a probe may count.
        is_hidden = not (is_user_file(frame.f_code.co_filename) or self.is_named_in(frame.f_code))
        line, calls, was_hidden = self._running.get(thread := get_ident(), (None, (), False))
        if is_hidden and was_hidden and self.spent_s < self._allowance_s:
            return
        # Not the clock's time, or a busy machine would end the watch after a few turns of a loop.
        started_s = time.thread_time()
        try:
            # A thread that runs none of the user's code must not use up another thread's reading.
            for index, probe in enumerate(self._probes if line or not is_hidden else ()):
                if growth := probe.growth():
                    self._library_votes[index][calls] += growth
                    if line:
                        self._votes[index][line] += growth
            if is_leaving is None:
                is_leaving = frame.f_code.co_code[frame.f_lasti] in _LEAVING
            following, calls = self._place(frame.f_back if is_leaving else frame)
            self._running[thread] = following, calls, is_hidden
            self._runs[line] += following != line
        except Exception as error:
            self.close()
            if is_from_signal_handler(error):
                raise
        self.spent_s += time.thread_time() - started_s
        decided = all(votes.total() >= self._enough for votes in self._library_votes)
        if decided or self.spent_s >= self._allowance_s or time.monotonic() > self._deadline_s:
            self.is_over = True

    def _place(self, frame: FrameType | None) -> tuple[Call | None, LibraryCalls]:
        """It holds no code, since a probe may count the references to that."""
        calls: list[Call] = []
        while frame is not None:
            code = frame.f_code
            if is_user_file(code.co_filename) and frame.f_lineno:
                return (code.co_filename, frame.f_lineno, code.co_name), tuple(calls)
            if calls or self.is_named_in(code):
                calls.append((code.co_filename, frame.f_lineno or 0, code.co_name))
            frame = frame.f_back
        return None, tuple(calls)

    def close(self) -> None:
        self.is_over = True

    def locations(self) -> list[Location | None]:
        return [locate(*line) if (line := _winner(votes)) else None for votes in self._votes]

    def library_calls(self) -> list[LibraryCalls]:
        """For each probe, those in which it grew. They are empty if the user's code did that."""
        return [_winner(votes) or () for votes in self._library_votes]

    def growth_by_line(self, least_runs: int) -> list[dict[Location, int]]:
        """What each probe saw at each line that ran so often."""
        lines = [line for line, runs in dict(self._runs).items() if line and runs >= least_runs]
        return [{locate(*line): votes[line] for line in lines} for votes in self._votes]


def _winner(votes: Counter[T]) -> T | None:
    # Of a copy, since a thread of the job's may still vote.
    return max(dict(votes), key=votes.__getitem__, default=None)
