"""Read this process's memory by address. What is no longer there gives None, and no crash."""

import ctypes
import functools
import sys
from collections.abc import Callable

from stormlog._process.libc import libc
from stormlog._process.originals import os

WORD = ctypes.sizeof(ctypes.c_size_t)
# Where every object keeps its class, and where its own fields begin, in words.
CLASS, BODY = 1, 2

_Word = ctypes.c_size_t


def read_words(address: int, count: int) -> list[int] | None:
    words = (_Word * count)()
    return words[:] if _copier()(ctypes.addressof(words), address, count * WORD) else None


def read_bytes(address: int, length: int) -> bytes | None:
    buffer = ctypes.create_string_buffer(length)
    return buffer.raw if _copier()(ctypes.addressof(buffer), address, length) else None


def word_at(address: int, index: int) -> int:
    """With no check, so only for memory that is sure to be there."""
    return _Word.from_address(address + index * WORD).value


@functools.cache
def _copier() -> Callable[[int, int, int], bool]:
    """None of these calls lets go of the GIL."""
    if sys.platform == "win32":
        move = ctypes.PYFUNCTYPE(_Word, _Word, _Word, _Word)(ctypes._memmove_addr)

        def copy(target: int, source: int, size: int) -> bool:
            try:
                return bool(move(target, source, size))
            except OSError:  # ctypes catches an access violation there
                return False

        return copy
    library, pair = libc(), _Word * 2
    if hasattr(library, "mach_vm_read_overwrite"):
        task = ctypes.c_uint.in_dll(library, "mach_task_self_")
        return lambda target, source, size: (
            library.mach_vm_read_overwrite(task, _Word(source), _Word(size), _Word(target), pair())
            == 0
        )
    read = getattr(library, "process_vm_readv", lambda *arguments: -1)
    one, no_flags = _Word(1), _Word(0)
    return lambda target, source, size: (
        read(os.getpid(), pair(target, size), one, pair(source, size), one, no_flags) == size
    )
