"""With STORMLOG_RECORD set, stormlog.pth calls `restart` while Python starts.

The process turns into a watcher with the same command as its job. Only from outside can the exit
code and a kill be seen, and the recording is then the same as any other.
"""

import os
import site
import sys
from contextlib import suppress

VARIABLE = "STORMLOG_RECORD"
_OFF = ("", "0", "false", "no", "off")
_NO_JOBS = {"stormlog", "gpumemprof", "jaxmemprof", "tfmemprof", "pip", "pip3"}
# The working directory is the job's, and may hold a `stormlog` of its own.
_WATCHER = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import stormlog.__main__ as stormlog; stormlog.autorun()"
)


def restart() -> None:
    value = os.environ.get(VARIABLE, "")
    # A program that embeds Python has no command line of Python's to run again.
    can_restart = os.name == "posix" and sys.executable and getattr(sys, "orig_argv", None)
    # A program may read the .pth files later, with `site.addsitedir`. It must not begin again.
    is_starting = getattr(site.__spec__, "_initializing", False)
    if value.lower() in _OFF or sys.flags.ignore_environment or not (can_restart and is_starting):
        return
    del os.environ[VARIABLE]
    if _program().partition(".")[0] not in _NO_JOBS:
        with suppress(OSError):
            os.execv(sys.executable, [sys.executable, "-c", _WATCHER, value, *sys.orig_argv[1:]])


def _program() -> str:
    """The name of the script or module."""
    if sys.argv[0] == "-m":
        word = sys.orig_argv[-len(sys.argv)]
        return word.partition("m")[2] if word.startswith("-") else word
    name = os.path.basename(sys.argv[0])
    return "" if name.endswith(".py") else name
