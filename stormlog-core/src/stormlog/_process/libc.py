"""The C library, whose calls keep the GIL."""

import ctypes
import functools
from typing import Any

from stormlog._process.free_threading import IS_FREE_THREADED

_CLOSE_ON_EXEC = 1


@functools.cache
def libc() -> Any:
    # With no GIL to keep, PyDLL would only make the job's garbage collections wait for the call.
    return (ctypes.CDLL if IS_FREE_THREADED else ctypes.PyDLL)(None, use_errno=True)


def memory_file() -> int:
    """The descriptor of a new file in RAM. Some builds of Python lack `os.memfd_create`."""
    make = getattr(libc(), "memfd_create", None)
    if (descriptor := make(b"stormlog", _CLOSE_ON_EXEC) if make else -1) < 0:
        raise OSError("no file could be made in memory")
    return int(descriptor)
