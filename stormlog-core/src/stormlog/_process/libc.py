"""The C library, whose calls keep the GIL."""

import ctypes
import functools
from typing import Any

from stormlog._process.free_threading import IS_FREE_THREADED


@functools.cache
def libc() -> Any:
    # With no GIL to keep, PyDLL would only make the job's garbage collections wait for the call.
    return (ctypes.CDLL if IS_FREE_THREADED else ctypes.PyDLL)(None, use_errno=True)
