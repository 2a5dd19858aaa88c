"""glibc's account of the C heap, where NumPy's and the frameworks' CPU arrays live."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

from stormlog._base.lazy import loaded

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


class Heap(NamedTuple):
    used_bytes: int
    # Freed by the program, but not returned to the system.
    free_bytes: int


@functools.cache
def _mallinfo2() -> Callable[[], _Mallinfo2] | str:
    try:
        glibc = ctypes.CDLL("libc.so.6")
        function = glibc.mallinfo2
    except (OSError, AttributeError):
        return "it needs glibc 2.33 or later"
    # Not `malloc`, for which Debian's Python has a stub at an address of its own.
    in_use = (library.posix_memalign for library in (glibc, ctypes.CDLL(None)))
    if len({ctypes.cast(each, ctypes.c_void_p).value for each in in_use}) > 1:
        return "another allocator, such as jemalloc or tcmalloc, replaces glibc's"
    function.restype = _Mallinfo2
    return function


def unreadable_reason() -> str | None:
    found = _mallinfo2()
    return found if isinstance(found, str) else None


def read_heap() -> Heap | None:
    """Takes longer the more free chunks there are, and blocks malloc meanwhile."""
    function = _mallinfo2()
    if isinstance(function, str):
        return None
    info = function()
    return Heap(info.uordblks + info.hblkhd, info.fordblks)


def release_free_heap() -> None:
    """Allocators keep freed pages resident, and whoever reuses them would seem to take nothing."""
    if arrow_pool := loaded("pyarrow", "default_memory_pool"):
        arrow_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
