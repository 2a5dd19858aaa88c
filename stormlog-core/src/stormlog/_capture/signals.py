"""Pass signals on to the job, so that it gets each exactly once.

The job shares the watcher's process group, which keeps the terminal and job control as they are.
So Ctrl+C and `kill -- -GROUP` reach it directly, while `kill WATCHER` does not, and the two look
alike to the watcher. A listener tells them apart: an idle shell in the same group, which reports
the signals that it gets, and so those that the job got too.
"""

import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from stormlog._process.threads import spawn

if TYPE_CHECKING:
    from resource import struct_rusage

_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_RELAYED = (*_STOPPING, "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
# Slurm and systemd signal a job's processes one by one, so the listener may be earlier or later.
_EARLIER_S = 0.5
_LATER_S = 0.1
_ANSWER_TIMEOUT_S = 2.0
# A job that lives on for longer has survived the signal, and ends for some other reason.
_SHUTDOWN_S = 120.0

# A trapped signal ends `read` as the end of input does. The shell answers each line with a 0.
_TRAP = "trap 'echo {0}; again=1' {0}; "
_LOOP = 'while again=; if read _; then echo 0; else [ "$again" ]; fi; do :; done'


class _GroupListener:
    def __init__(self, numbers: list[int], command: list[str]) -> None:
        self._seen_s: dict[int, deque[float]] = {n: deque(maxlen=64) for n in (0, *numbers)}
        self._heard_s = dict.fromkeys(numbers, -math.inf)
        # It carries the job's words, so that `pkill -f` finds both or neither.
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", "".join(map(_TRAP.format, numbers)) + _LOOP, *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._ended = spawn(self._listen, lambda error: None)
        self._catch_up()

    def _listen(self) -> None:
        for line in self._shell.stdout or ():
            self._seen_s[int(line)].append(time.monotonic())

    def _catch_up(self) -> None:
        """Wait for the shell to have its turn, which takes a while on a busy machine."""
        answers = self._seen_s[0]
        answers.clear()
        with suppress(OSError):
            if self._shell.stdin:
                self._shell.stdin.write(b"\n")
            self._wait(lambda: answers, time.monotonic() + _ANSWER_TIMEOUT_S)

    def _wait(self, condition: Callable[[], object], deadline_s: float) -> None:
        while not (condition() or time.monotonic() > deadline_s or self._ended.wait(0.002)):
            pass

    def also_got(self, number: int, time_s: float) -> bool:
        seen_s = self._seen_s[number]
        while seen_s and seen_s[0] < time_s - _EARLIER_S:
            seen_s.popleft()
        self._wait(lambda: seen_s, time_s + _LATER_S)
        if not seen_s:
            self._catch_up()
        if not seen_s:
            # A shell that waits for a core takes repeats as one, so a report covers all before it.
            return time_s < self._heard_s[number]
        seen_s.popleft()
        self._heard_s[number] = time.monotonic()
        return True

    def stop(self) -> None:
        with self._shell:
            self._shell.kill()
            self._ended.wait(_ANSWER_TIMEOUT_S)


class Relay:
    def __init__(self, command: list[str]) -> None:
        self._job_pid: int | None = None
        self._listener: _GroupListener | None = None
        self._pending: deque[tuple[int, float]] = deque()
        self._busy = True
        self._attached_s = self._asked_to_stop_s = -math.inf
        numbers = [getattr(signal, name).value for name in _RELAYED if hasattr(signal, name)]
        self._ignored = [number for number in numbers if signal.getsignal(number) == signal.SIG_IGN]
        for number in numbers:
            signal.signal(number, self._receive)
        with suppress(OSError, RuntimeError):
            self._listener = _GroupListener(numbers, command)
        # The job has to inherit what was ignored, as under nohup. The listener could not trap it.
        self._ignore_again()

    def _ignore_again(self) -> None:
        for number in self._ignored:
            signal.signal(number, signal.SIG_IGN)

    @property
    def interrupted(self) -> bool:
        return time.monotonic() - self._asked_to_stop_s < _SHUTDOWN_S

    def attach(self, job_pid: int) -> None:
        self._job_pid, self._attached_s = job_pid, time.monotonic()
        # The job may yet choose to handle them.
        for number in self._ignored:
            signal.signal(number, self._receive)
        self._busy = False
        self._relay_pending()

    def detach(self) -> None:
        self._job_pid = None
        # As Python exits it drops its handlers, and a hang-up would then cost the job's exit code.
        self._ignore_again()
        if self._listener:
            self._listener.stop()

    def _receive(self, number: int, frame: object) -> None:
        now_s = time.monotonic()
        if signal.Signals(number).name in _STOPPING and number not in self._ignored:
            self._asked_to_stop_s = now_s
        self._pending.append((number, now_s))
        self._relay_pending()

    def _relay_pending(self) -> None:
        # A handler can interrupt another.
        while self._pending and not self._busy:
            self._busy = True
            with suppress(OSError, IndexError):
                self._relay(*self._pending.popleft())
            self._busy = False

    def _relay(self, number: int, time_s: float) -> None:
        if self._job_pid is None or sys.platform == "win32":
            return
        listener = self._listener if time_s > self._attached_s else None
        to_group = listener and listener.also_got(number, time_s)
        # A job that has left the group still gets its signals, but not those it was to be spared.
        if not to_group or (
            number not in self._ignored and os.getpgid(self._job_pid) != os.getpgid(0)
        ):
            os.kill(self._job_pid, number)


def wait_alert(pid: int) -> tuple[int, int, "struct_rusage"]:
    """Like `wait4`, in which we would sleep through a signal that lands on another thread.

    Libraries such as OpenBLAS start those. Python handles a signal only on the main one.
    """
    try:
        woken, wake = os.pipe()
    except OSError:
        return os.wait4(pid, 0)
    os.set_blocking(wake, False)
    earlier = signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    try:
        while not (ended := os.wait4(pid, os.WNOHANG))[0]:
            os.read(woken, 256)
        return ended
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(woken)
        os.close(wake)
