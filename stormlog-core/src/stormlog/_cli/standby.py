"""A fork that gets slow imports done while a job starts, in case the job is a short one.

The watcher of a long job does without it, and is that much smaller for as long as it runs.
"""

import os
import select
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress

from stormlog._process.threads import spawn

_PATIENCE_S = 5.0


class Standby:
    """Raises OSError or RuntimeError if there is no room for it."""

    def __init__(self, prepare: Callable[[], Callable[[], str]]) -> None:
        # Other systems' libraries do not survive a fork.
        if sys.platform != "linux":
            raise RuntimeError("it needs Linux")
        (asked, self._ask), (self._answer, answers) = os.pipe(), os.pipe()
        self._text: str | None = None
        # A thread that has just ended may still be counted, and Python would warn of it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if not pid:
            _serve(prepare, asked, answers, unwanted=(self._ask, self._answer))
        os.close(asked)
        os.close(answers)
        self._pid = pid
        self._ended = spawn(self._listen, lambda error: None)

    def _listen(self) -> None:
        with open(self._answer, "rb") as answer:
            text, whole, _ = answer.read().rpartition(b"\0")
        self._text = text.decode("utf-8", "surrogatepass") if whole else None
        spawn(lambda: os.waitpid(self._pid, 0), lambda error: None)

    def result(self, timeout_s: float) -> str | None:
        """None if it has given up waiting, or has failed."""
        with suppress(OSError):
            os.write(self._ask, b"?")
        if not self._ended.wait(timeout_s):
            os.kill(self._pid, signal.SIGKILL)
            raise TimeoutError(f"no answer within {timeout_s:g} s")
        return self._text


def _serve(
    prepare: Callable[[], Callable[[], str]], asked: int, answers: int, unwanted: tuple[int, ...]
) -> None:
    try:
        # Out of reach of the terminal's signals, and of whoever waits for the job's output to end.
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        errors = os.dup(2)
        for descriptor in {0, 1, 2, *unwanted} - {asked, answers}:
            os.dup2(null, descriptor)
        work = prepare()
        if select.select([asked], [], [], _PATIENCE_S)[0] and os.read(asked, 1):
            # The text is fitted to that terminal, and the job is no longer writing to it.
            os.dup2(errors, 2)
            with open(answers, "wb") as answer:
                answer.write(work().encode("utf-8", "surrogatepass") + b"\0")
    finally:
        os._exit(0)
