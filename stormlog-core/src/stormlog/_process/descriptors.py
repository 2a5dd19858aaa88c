"""Open files in a process whose job may close any descriptor, and get its number for its own."""

import errno
import sys
from contextlib import suppress
from typing import Any

from stormlog._process.originals import os

_ASIDE = 200
# The same on every Linux.
F_GETFL, _F_DUPFD_CLOEXEC = 3, 1030
# It changes nothing for a file, and tells our descriptor from one of the job's.
_MARK = getattr(os, "O_ASYNC", 0)


def _is_ours(libc: Any, descriptor: int) -> bool:
    status: int = libc.fcntl(descriptor, F_GETFL)
    return status >= 0 and bool(status & _MARK)


def _find_libc() -> Any:
    """Its calls keep the GIL, so the job comes between them only after a whole switch interval."""
    # A Python may be built without ctypes, and a sandbox may not keep the mark.
    with suppress(ImportError, OSError):
        from stormlog._process.libc import libc

        probe = os.open(os.devnull, os.O_RDONLY | _MARK)
        keeps_the_mark = _is_ours(libc(), probe)
        os.close(probe)
        return libc() if keeps_the_mark else None
    return None


_libc = _find_libc() if sys.platform == "linux" else None


def open_aside(path: str, flags: int) -> int:
    """A descriptor far above those that a job gets after it has closed them all."""
    if _libc is None:
        return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o666)
    low = os.open(path, flags | _MARK, 0o666)
    high: int = _libc.fcntl(low, _F_DUPFD_CLOEXEC, _ASIDE) if _is_ours(_libc, low) else -1
    # Again, since with no GIL the job can come between any two calls.
    if not _is_ours(_libc, low):
        if high >= 0:
            _libc.close(high)
        raise OSError(errno.EBADF, "the job closed it")
    if high < 0:
        return low
    _libc.close(low)
    return high
