"""Tell which of the job's Python threads has been touching new memory."""

import sys
from _thread import get_ident
from contextlib import suppress
from functools import partial
from itertools import chain
from mmap import PAGESIZE
from typing import NamedTuple

from stormlog._process.host.holding_gil import read_holding_gil
from stormlog._process.originals import time
from stormlog._process.stacks import calling, uninterrupted
from stormlog._process.threads import is_own_starting, last_own_to_end, own_system_ids

if sys.platform == "linux":
    from resource import RUSAGE_SELF, RUSAGE_THREAD, getrusage

# Of the job's page faults. A thread that shares its work with native ones has only a part.
_LEAST_SHARE = 0.02
_HUGE_BYTES, _OF_A_RUNNING_THREAD = 2**21, 4
_STATE, _MINOR_FAULTS = 0, 7


class _Use(NamedTuple):
    cpu_ns: int = 0
    faults: int = 0
    is_running: bool = False

    @property
    def weight(self) -> int:
        """A thread that now waits may have done all of its work before memory rose."""
        return self.cpu_ns * (_OF_A_RUNNING_THREAD if self.is_running else 1) * bool(self.faults)


class ThreadActivity:
    def __init__(self, first: int) -> None:
        # By each thread's clock, when it was last seen.
        self._seen: dict[int, _Use] = {}
        self._faults, self._last_to_end = 0, last_own_to_end()
        self._busiest: int | None = first

    def busiest(self, rise_bytes: int) -> int | None:
        """Since the last call, or before that if nothing tells. It is None for native threads."""
        if sys.platform != "linux" or not (clocks := _clocks()):
            return self._busiest
        before, self._last_to_end = self._last_to_end, last_own_to_end()
        # The faults of a thread with no Python frame, yet or any more, would pass for native ones.
        has_ended = before != self._last_to_end or not self._seen.keys() <= {*clocks.values()}
        is_in_doubt = has_ended or is_own_starting()
        # Up to the threads' readings and from the end of the last, so that those cover them all.
        faults = getrusage(RUSAGE_SELF).ru_minflt - self._faults
        gains = self._gains(clocks)
        self._faults = getrusage(RUSAGE_SELF).ru_minflt
        # After each census, ours have hundreds.
        own = own_system_ids()
        ours = sum(gains.pop(t).faults for t in list(gains) if _system_id(clocks[t]) in own)
        faults = max(faults - ours, 0)
        if max((use.faults for use in gains.values()), default=0) > _LEAST_SHARE * faults:
            self._busiest = _touched_most(gains, max(rise_bytes - faults * PAGESIZE, 0))
        elif faults and not is_in_doubt:
            self._busiest = None
        return self._busiest

    def _gains(self, clocks: dict[int, int]) -> dict[int, _Use]:
        before, self._seen, gains = self._seen, {}, {}
        for thread, clock in clocks.items():
            with suppress(OSError, IndexError, ValueError):  # it has just ended
                use = last = before.get(clock, _Use())
                if (cpu_ns := time.clock_gettime_ns(clock)) != last.cpu_ns:
                    faults, is_running = _state_of(thread, clock)
                    use = _Use(cpu_ns, faults)
                    gains[thread] = _Use(cpu_ns - last.cpu_ns, faults - last.faults, is_running)
                self._seen[clock] = use
        return gains


def _touched_most(gains: dict[int, _Use], huge_bytes: int) -> int:
    """A huge page is one fault like any other, and shows in the time that it takes to clear."""
    total = sum(use.weight for use in gains.values())

    def touched(thread: int) -> float:
        use = gains[thread]
        return use.faults * PAGESIZE + min(
            use.faults * _HUGE_BYTES, huge_bytes * use.weight / total
        )

    return max(gains, key=touched)


def _clocks() -> dict[int, int]:
    """Asking for the clock of a thread that has ended can crash, so none may end meanwhile."""
    threads: list[int] = []
    clocks: list[int] = []
    listed = chain.from_iterable(calling([sys._current_frames]))
    uninterrupted(
        [
            partial(threads.extend, listed),
            partial(clocks.extend, map(time.pthread_getcpuclockid, threads)),
        ]
    )
    return dict(zip(threads, clocks, strict=True))


def _system_id(clock: int) -> int:
    """A thread's clock is made from its id."""
    return ~clock >> 3


def _state_of(thread: int, clock: int) -> tuple[int, bool]:
    """Its page faults so far, and whether it is running."""
    if thread == get_ident():
        return getrusage(RUSAGE_THREAD).ru_minflt, True
    text = read_holding_gil(f"/proc/self/task/{_system_id(clock)}/stat", 512)
    stat = text.rpartition(b")")[2].split()
    return int(stat[_MINOR_FAULTS]), stat[_STATE] == b"R"
