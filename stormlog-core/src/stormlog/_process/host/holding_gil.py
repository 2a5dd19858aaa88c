"""Call the C library, and read a kernel file, without letting any other Python thread run."""

import ctypes
import functools
from typing import Any

from stormlog._process.free_threading import IS_FREE_THREADED
from stormlog._process.originals import os

# ctypes keeps its array types only weakly, and each new one would be garbage.
_array_of = functools.cache(lambda length: ctypes.c_char * length)


@functools.cache
def libc() -> Any:
    # With no GIL to keep, PyDLL would only make the job's garbage collections wait for the call.
    return (ctypes.CDLL if IS_FREE_THREADED else ctypes.PyDLL)(None, use_errno=True)


def read_holding_gil(path: str, most_bytes: int = 16384) -> bytes:
    """An array that is filled under the GIL may be freed as soon as we let go of it again."""
    buffer = _array_of(most_bytes)()
    if (descriptor := libc().open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        raise OSError(f"cannot open {path}")
    try:
        libc().read(descriptor, buffer, most_bytes)
    finally:
        libc().close(descriptor)
    return bytes(buffer.value)
