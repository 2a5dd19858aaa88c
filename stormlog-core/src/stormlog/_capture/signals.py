"""Pass signals on to the job, so that it gets each exactly once.

The job shares the watcher's process group, which keeps the terminal and job control as they are.
So Ctrl+C and `kill -- -GROUP` reach it directly, while `kill WATCHER` does not, and the two look
alike to the watcher. A witness tells them apart: an idle shell in the same group, which dies only
of a signal that was sent to everybody.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_RELAYED = (*STOPPING, "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
# Slurm and systemd signal a job's processes one by one.
_WITNESS_TIMEOUT_S = 0.1


class Relay:
    def __init__(self) -> None:
        self.interrupted = False
        self._job_pid: int | None = None
        self._witness: subprocess.Popen[bytes] | None = None
        self._pending: list[int] = []
        self._busy = True
        numbers = [getattr(signal, name) for name in _RELAYED if hasattr(signal, name)]
        # An ignored signal, as under nohup, has to stay ignored for the job to inherit that.
        self._numbers = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]
        for number in self._numbers:
            signal.signal(number, self._receive)

    def attach(self, job_pid: int) -> None:
        self._job_pid = job_pid
        self._new_witness()
        self._relay_pending()

    def detach(self) -> None:
        self._job_pid = None
        if self._witness:
            self._witness.kill()
            self._witness.communicate()

    def _new_witness(self) -> None:
        self._witness = None
        with suppress(OSError):
            # It carries our arguments so that `pkill -f train.py` finds all three processes.
            self._witness = subprocess.Popen(
                ["/bin/sh", "-c", "trap exit QUIT; ulimit -c 0; read _", *sys.argv],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def _receive(self, number: int, frame: object) -> None:
        self.interrupted |= signal.Signals(number).name in STOPPING
        self._pending.append(number)
        if not self._busy:
            self._relay_pending()

    def _relay_pending(self) -> None:
        self._busy = True
        while self._pending and self._job_pid is not None and sys.platform != "win32":
            number = self._pending.pop(0)
            with suppress(OSError):
                if not (self._sent_to_everybody() and os.getpgid(self._job_pid) == os.getpgid(0)):
                    os.kill(self._job_pid, number)
        self._busy = False

    def _sent_to_everybody(self) -> bool:
        if self._witness is None:
            return False
        try:
            self._witness.wait(_WITNESS_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return False
        self._witness.communicate()
        self._new_witness()
        return True
