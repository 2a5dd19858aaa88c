"""Sample this process's size from outside: no thread of ours runs while a test has the GIL."""

import sys
from contextlib import suppress
from pathlib import Path

from stormlog._process.originals import os

_SCRIPT = str(Path(__file__).with_name("outside_sampler_main.py"))


class OutsideSampler:
    """Its process starts with the first watch, idles between watches, and ends with this one."""

    def __init__(self) -> None:
        self._owner: int | None = None
        self._is_watching = False

    def begin(self) -> None:
        if self._owner != os.getpid():
            with suppress(OSError):
                self._start()
        self._is_watching = self._ask() is not None

    def end(self) -> int | None:
        """The highest resident size since `begin`, or None if it could not be watched."""
        was_watching, self._is_watching = self._is_watching, False
        return self._ask() if was_watching else None

    def _start(self) -> None:
        if sys.platform != "linux" or not sys.executable:
            return
        (its_input, self._questions), (self._answers, its_output) = os.pipe(), os.pipe()
        self._owner = os.getpid()
        streams = [
            (os.POSIX_SPAWN_DUP2, its_input, 0),
            (os.POSIX_SPAWN_DUP2, its_output, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        command = [sys.executable, "-I", "-S", _SCRIPT, str(self._owner)]
        try:
            # In a group of its own, it outlives a Ctrl-C that the debugger takes.
            pid = os.posix_spawn(command[0], command, os.environ, file_actions=streams, setpgroup=0)
            os.waitpid(pid, 0)
        finally:
            os.close(its_input)
            os.close(its_output)

    def _ask(self) -> int | None:
        # A fork must not speak on its parent's pipes.
        if self._owner != os.getpid():
            return None
        answer = None
        try:
            with suppress(OSError, ValueError):
                os.write(self._questions, b"?")
                answer = int(os.read(self._answers, 32))
        finally:
            # It has died, or an interrupt has left it out of step. The next watch gets another.
            if answer is None:
                self._owner = None
                for descriptor in (self._questions, self._answers):
                    with suppress(OSError):
                        os.close(descriptor)
        return answer
