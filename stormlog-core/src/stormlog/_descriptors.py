"""Open files in a process whose job may close any descriptor, and get its number for its own."""

import errno
import sys

from stormlog._originals import os

try:
    import ctypes
except ImportError:  # a Python that was built without libffi
    ctypes = None  # type: ignore[assignment]

if sys.platform == "linux" and ctypes is not None:
    import fcntl

    # Its calls keep the GIL, so the job comes between them only after a whole switch interval.
    _libc = ctypes.PyDLL(None)
    # They change nothing for us, and tell our descriptor from one of the job's.
    _MARK = os.O_NOFOLLOW | os.O_NONBLOCK
    _ASIDE = 200

    def open_aside(path: str, flags: int) -> int:
        """A descriptor far above those that a job gets after it has closed them all."""
        low = os.open(path, flags | _MARK, 0o666)
        status = _libc.fcntl(low, fcntl.F_GETFL)
        if status < 0 or status & _MARK != _MARK:
            raise OSError(errno.EBADF, "the job closed it")
        high: int = _libc.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _ASIDE)
        if high < 0:
            return low
        # The last descriptor of a file is the only one that a local disk makes us wait for.
        _libc.close(low)
        return high

else:

    def open_aside(path: str, flags: int) -> int:
        return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o666)
