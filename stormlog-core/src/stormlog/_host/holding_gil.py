"""Read a kernel file without letting any other Python thread run."""

import ctypes
import sys

from stormlog._originals import os

if sys.platform != "win32":
    _libc = ctypes.PyDLL(None)
    _open, _read, _close = _libc.open, _libc.read, _libc.close
    _FLAGS = os.O_RDONLY | os.O_CLOEXEC


def read_holding_gil(path: str, most_bytes: int = 16384) -> bytes:
    """An array that is filled under the GIL may be freed as soon as we let go of it again."""
    buffer = (ctypes.c_char * most_bytes)()
    if (descriptor := _open(path.encode(), _FLAGS)) < 0:
        raise OSError(f"cannot open {path}")
    try:
        _read(descriptor, buffer, most_bytes)
    finally:
        _close(descriptor)
    return buffer.value
