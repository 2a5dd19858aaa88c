"""What runs in a frozen copy: a supervisor, and a worker that it ends if that takes too much.

No code of the job's may run in either, since a finalizer could delete the job's files. So they
come from one of our threads, which has no signal handler or tracer, and they never collect.
"""

import ctypes
import gc
import mmap
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import attrs

from stormlog._base.errors import StoppedError
from stormlog._frozen import gil
from stormlog._frozen.copy_channel import BadCopyError, Channel
from stormlog._process.host.mappings import let_go_of_data_files
from stormlog._process.host.process import stat_fields, status_number
from stormlog._process.libc import libc
from stormlog._process.originals import open, os, time

CLONE_CALLS = {"x86_64": 56, "aarch64": 220, "ppc64le": 120, "riscv64": 220}
_SET_DEATH_SIGNAL, _SET_DUMPABLE = 1, 4

_POLL_S, _STUCK_S, _MALLOC_STUCK_US = 0.004, 5, 10_000
# With no other thread to wake it, a worker that sleeps waits for a lock that was copied shut.
_ASLEEP_POLLS = 25


def clone(flags: int) -> Callable[[], int]:
    numbers = CLONE_CALLS[os.uname().machine], flags, 0, 0, 0, 0
    return partial(libc().syscall, *map(ctypes.c_long, numbers))


def checked(pid: int) -> int:
    if pid < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def first_calls() -> list[Callable[[], object]]:
    """The C calls that a supervisor must make before it runs any bytecode."""
    return [
        *gil.renewal(),
        gc.disable,
        *_to_die_quietly(),
        # The lock of `malloc` may have been copied shut.
        partial(libc().ualarm, _MALLOC_STUCK_US, 0),
        partial(bytes, mmap.PAGESIZE),
        partial(libc().alarm, _STUCK_S),
    ]


def _to_die_quietly() -> list[Callable[[], object]]:
    """A copy dies with its parent. A crash leaves no core file, traceback or line in any log."""
    names = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGALRM", "SIGTERM")
    fatal = [int(getattr(signal, name)) for name in names]
    return [
        partial(libc().prctl, _SET_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL)),
        *(partial(libc().signal, number, libc()._exit) for number in fatal),
        *(partial(libc().sigrelse, number) for number in fatal),
    ]


@attrs.frozen(kw_only=True)
class Supervisor:
    work: Callable[[], object]
    channel: Channel
    check_room: Callable[[], None]
    deadline_s: float
    # The system's id of the thread that waits for the answer. It ends as the job ends or execs.
    asker: int

    def run(self) -> None:
        with self.channel.answering_faults():
            os.closerange(0, status_number(b"FDSize") or os.sysconf("SC_OPEN_MAX"))
            let_go_of_data_files()
            self.channel.release_the_job()
            with open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
                file.write(b"1000")
            # So the worker's exit is discarded, and its memory is in nobody's totals.
            libc().signal(signal.SIGCHLD, ctypes.c_void_p(signal.SIG_IGN))
            supervisor = os.getpid()
            if worker := checked(clone(signal.SIGCHLD)()):
                self._watch(worker)
            else:
                self._work(supervisor)

    def _work(self, supervisor: int) -> None:
        for call in _to_die_quietly():
            call()
        libc().prctl(_SET_DUMPABLE, ctypes.c_ulong(0))
        # What the job has frozen is in no list of the collector's.
        gc.unfreeze()
        if os.getppid() == supervisor:
            self.channel.answer(self.work())

    def _watch(self, worker: int) -> None:
        asleep = 0
        try:
            while not _has_ended(worker, os.WNOHANG):
                libc().alarm(_STUCK_S)
                self.check_room()
                if time.monotonic() > self.deadline_s:
                    raise StoppedError("it took too long")
                if not self.channel.is_wanted or libc().kill(self.asker, 0):
                    raise StoppedError("its result was no longer needed")
                with suppress(OSError, IndexError):
                    asleep = asleep + 1 if stat_fields(worker)[0] == b"S" else 0
                if asleep > _ASLEEP_POLLS:
                    raise BadCopyError("the copy of the process got stuck")
                time.sleep(_POLL_S)
        except StoppedError:
            # An orphan would be handed to another process, which may be the job's.
            libc().kill(worker, signal.SIGKILL)
            _has_ended(worker, 0)
            raise


def _has_ended(worker: int, options: int) -> bool:
    try:
        return os.waitpid(worker, options)[0] != 0
    except ChildProcessError:
        return True
