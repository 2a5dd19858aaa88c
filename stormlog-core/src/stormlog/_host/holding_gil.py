"""Read a kernel file without letting any other Python thread run."""

import ctypes
import functools
import os

_BUFFER_BYTES = ctypes.c_size_t(16384)
_Buffer = ctypes.c_char * _BUFFER_BYTES.value


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None, use_errno=True)


def read_holding_gil(path: str) -> bytes:
    """An array that is filled under the GIL may be freed as soon as we let go of it again."""
    libc, buffer = _libc(), _Buffer()
    if (descriptor := libc.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        libc.read(descriptor, buffer, _BUFFER_BYTES)
    finally:
        libc.close(descriptor)
    return buffer.value
