"""Give memray a C++ runtime of its own, in a job that has loaded none.

The loader keeps one library under each name, for good. With the system's in that place, a library
that the job loads later could not have the newer one that it brings.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import partial

from stormlog._base.errors import StoppedError
from stormlog._census.native.listing import check_that_no_thread_lists
from stormlog._census.safe_read import Rest
from stormlog._frozen import frozen, gil
from stormlog._process.libc import memory_file
from stormlog._process.originals import open, os
from stormlog._process.raw_memory import word_at

_NAME = "libstdc++.so.6"
_LONGEST_SEARCH_S, _HOLD_S = 60.0, 1.0
# In words into glibc's record of a library, which is its handle: its path, the record itself, and
# the list of the names that it has been asked for by.
_PATH, _ITSELF, _NAMES = 1, 5, 7
# Of ELF: where the sections are listed and how many, and each one's type, flags and extent.
_HEADER, _SECTION = struct.Struct("40xQ12xH"), struct.Struct("4xIQ8xQQ24x")
_IS_LOADED = 2
_SYMBOL_TABLE, _SYMBOL_BYTES, _BINDING_AT = 11, 24, 4
_UNIQUE, _GLOBAL = 10, 1
_NONE_UNIQUE = bytes(_GLOBAL << 4 | n & 15 if n >> 4 == _UNIQUE else n for n in range(256))


def load_apart(find_extension: Callable[[], str], rest: Rest) -> None:
    """Load the extension whose path that gives. It is called in a frozen copy, and may import."""
    if _runtime():
        return
    extension, image = frozen.in_a_copy(partial(_files, find_extension), rest, _LONGEST_SEARCH_S)
    with open(descriptor := memory_file(), "wb") as file:
        file.write(image)
        file.flush()
        # No import of the job's may find ours by its name meanwhile.
        with gil.held(_HOLD_S):
            check_that_no_thread_lists()
            own = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
            try:
                ctypes.CDLL(extension)
            finally:
                _take_names_from(own._handle)


def _runtime() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_NAME, os.RTLD_NOLOAD)
    except OSError:
        return None


def _files(find_extension: Callable[[], str]) -> tuple[str, bytes]:
    """The extension's path, and the runtime that it would get, made to share nothing."""
    extension, runtime = find_extension(), _runtime()
    if not runtime or word_at(runtime._handle, _ITSELF) != runtime._handle:
        raise StoppedError("this system loads libraries in a way that Stormlog does not know")
    with open(ctypes.string_at(word_at(runtime._handle, _PATH)), "rb") as file:
        image = bytearray(file.read())
    start, count = _HEADER.unpack_from(image)
    sections = list(_SECTION.iter_unpack(image[start : start + count * _SECTION.size]))
    for kind, _, offset, length in sections:
        if kind == _SYMBOL_TABLE:
            # A process has one of each unique symbol, so a later runtime would use some of ours.
            bindings = slice(offset + _BINDING_AT, offset + length, _SYMBOL_BYTES)
            image[bindings] = image[bindings].translate(_NONE_UNIQUE)
    # conda's has seven times as much again, for debuggers.
    end = max(offset + length for _, flags, offset, length in sections if flags & _IS_LOADED)
    return extension, bytes(image[:end])


def _take_names_from(handle: int) -> None:
    names, entry = [word_at(handle, _PATH)], word_at(handle, _NAMES)
    while entry:
        names.append(word_at(entry, 0))
        entry = word_at(entry, 1)
    for name in names:
        ctypes.memset(name, ord("?"), 1)
