"""Do work in a frozen copy of this process, where it can neither disturb the job nor race with it.

A raw `clone` runs no at-fork handler. Where the watcher is this process's parent, it becomes the
copy's too. Otherwise the copy is a child that sends no SIGCHLD, and that `wait` does not see.
"""

import signal
import sys
from _thread import get_native_id
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from ctypes import c_char
from itertools import chain, compress, starmap
from operator import not_
from typing import TypeVar

from stormlog._base.errors import StoppedError, StormlogError
from stormlog._frozen import copy_process, gil
from stormlog._frozen.copy_channel import BadCopyError, Channel
from stormlog._frozen.copy_process import Supervisor
from stormlog._frozen.copy_safety import NoCopyError, check_the_system, room_check
from stormlog._process.host.holding_gil import read_holding_gil
from stormlog._process.host.process import CENSUS_NAME
from stormlog._process.interpreter import end_profiling
from stormlog._process.libc import libc
from stormlog._process.originals import os, time
from stormlog._process.threads import within

T = TypeVar("T")

_AS_A_SIBLING, _WAIT_FOR_CLONES = 0x8000, 0x40000000
_SET_NAME, _GET_NAME = 15, 16
_Name = c_char * 16
_ATTEMPTS = 6
# To copy a large job's page tables takes seconds.
_LONGEST_CLONE_S, _LONGEST_START_S = 60, 2
_LEAST_POLL_S, _MOST_POLL_S = 0.004, 0.1

# Under `stormlog run`, the process that reaps the copies that it is given.
watcher_pid: int | None = None


def in_a_copy(work: Callable[[], T], rest: Callable[[float], object], longest_s: float) -> T:
    """Return what `work` gives there. `rest(seconds)` waits, and may raise StoppedError."""
    if sys.platform != "linux" or os.uname().machine not in copy_process.CLONE_CALLS:
        raise NoCopyError("Stormlog cannot make a copy of the process on this system")
    end_profiling()
    deadline_s = time.monotonic() + longest_s
    for _ in range(_ATTEMPTS - 1):
        with suppress(BadCopyError):
            return _attempt(work, rest, deadline_s)
    return _attempt(work, rest, deadline_s)


def in_frozen_copy(work: Callable[[], T], longest_s: float) -> T:
    """Return what `work` gives in a copy of the process, or raise a StormlogError that says why."""
    try:
        # The copy must come from a thread of ours. Its supervisor keeps to the time.
        return within(longest_s + _LONGEST_START_S, lambda: in_a_copy(work, time.sleep, longest_s))
    except (StoppedError, RuntimeError, TimeoutError) as error:
        raise StormlogError(str(error)) from None


def _attempt(work: Callable[[], T], rest: Callable[[float], object], deadline_s: float) -> T:
    try:
        check_the_system()
        check_room = room_check()
        with closing(Channel()) as channel, _named_as_a_census():
            supervisor = Supervisor(
                work=work,
                channel=channel,
                check_room=check_room,
                deadline_s=deadline_s,
                asker=get_native_id(),
            )
            pid = _freeze(supervisor)
            try:
                _await(pid, rest)
            except BaseException:
                channel.give_up()
                _await(pid, time.sleep)
                raise
            result: T = channel.result()
            return result
    except OSError as error:
        raise NoCopyError.of(error) from None


@contextmanager
def _named_as_a_census() -> Iterator[None]:
    """The copy has this thread's name from its first moment, and the watcher knows both by it."""
    prctl, usual = libc().prctl, _Name()
    prctl(_GET_NAME, usual)
    prctl(_SET_NAME, CENSUS_NAME)
    try:
        yield
    finally:
        prctl(_SET_NAME, usual)


def _freeze(supervisor: Supervisor) -> int:
    """Make the supervisor, and return its id once it has let go of the job's files."""
    job = os.getpid()
    pids: list[int] = []
    # Lazy and all C, since in the supervisor any bytecode could let the GIL go for good.
    clone = starmap(copy_process.clone(_AS_A_SIBLING if os.getppid() == watcher_pid else 0), [()])
    first = [starmap(call, compress([()], map(not_, pids))) for call in copy_process.first_calls()]
    steps = chain(map(pids.append, clone), *first)
    # The job expects a pipe or a lock to be released as soon as it closes it.
    with gil.held(_LONGEST_CLONE_S):
        try:
            deque(steps, maxlen=0)
            if pids == [0]:
                supervisor.run()
        finally:
            # Whatever went wrong, a copy must not go on as if it were the job.
            if os.getpid() != job:
                os._exit(0)
        pid, until_s = copy_process.checked(pids[0]), time.monotonic() + _LONGEST_START_S
        while not (supervisor.channel.is_released_within(_LEAST_POLL_S) or _has_ended(pid)):
            if time.monotonic() > until_s:
                libc().kill(pid, signal.SIGKILL)
                break
    return pid


def _await(pid: int, rest: Callable[[float], object]) -> None:
    started_s = time.monotonic()
    while not _has_ended(pid):
        # Each look takes the GIL from the job.
        rest(min(max((time.monotonic() - started_s) / 8, _LEAST_POLL_S), _MOST_POLL_S))
    with suppress(ChildProcessError):
        os.waitpid(pid, _WAIT_FOR_CLONES)


def _has_ended(pid: int) -> bool:
    with suppress(OSError):
        # It has no other thread, so the lock that it waits for was copied shut.
        if b"futex" in read_holding_gil(f"/proc/{pid}/wchan") and _is_a_copy(pid):
            libc().kill(pid, signal.SIGKILL)
    try:
        return read_holding_gil(f"/proc/{pid}/stat").rpartition(b") ")[2][:1] in b"ZX"
    except OSError:  # it has been reaped, or the job has no descriptor to spare
        return bool(libc().kill(pid, 0))


def _is_a_copy(pid: int) -> bool:
    """It may have been reaped, and its id given to another."""
    return read_holding_gil(f"/proc/{pid}/comm").strip() == CENSUS_NAME
