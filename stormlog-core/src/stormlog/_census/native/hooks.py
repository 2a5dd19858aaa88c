"""Keep memray's replacements of C functions from harming a job.

Its `dlopen` searches the disk for a library that is loaded already, and may load another. Its
`PyGILState_Ensure` puts its profile function on any thread, in place of the job's own. And it takes
every slot for `malloc` to have the process's. A library that has set another there, as Python's
`decimal` does, would get the process's for good, and free its blocks with the wrong function.

It has no option for any of that. It replaces by name, from a table of names and functions.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from stormlog._base.errors import StoppedError
from stormlog._census.native.slots import Slot, loaded_libraries, slots_of
from stormlog._census.safe_read import Rest
from stormlog._frozen import frozen
from stormlog._process.host.heap import unreadable_reason
from stormlog._process.host.mappings import mapped_files
from stormlog._process.interpreter import address_of
from stormlog._process.libc import libc
from stormlog._process.originals import os
from stormlog._process.raw_memory import WORD, read_bytes, read_words

_UNWANTED = ("dlopen", "PyGILState_Ensure")
_OF_MAPPINGS = ("mmap", "mmap64", "munmap")
_REPLACED = (
    *("malloc", "calloc", "realloc", "free", "valloc", "pvalloc"),
    *("aligned_alloc", "memalign", "posix_memalign"),
    *(*_OF_MAPPINGS, "dlclose", "prctl"),
)
_LONGEST_SEARCH_S, _LONGEST_NAME = 60.0, 24
_NO_FUNCTION = b"no function"


class Hooks:
    def __init__(self, extension: str, rest: Rest) -> None:
        self._slots = frozen.in_a_copy(partial(slots_of, _REPLACED), rest, _LONGEST_SEARCH_S)
        self._files, path = mapped_files(), os.fsencode(os.path.realpath(extension))
        parts = [file for file in self._files if file.path == path]
        self._of_memray = range(parts[0].start, parts[-1].end) if parts else range(0)
        variables = [range(part.start, part.end, WORD) for part in parts if part.is_writable]
        self._table = _table_of_names(variables, self._of_memray)

    @contextmanager
    def confined_to(self, start: Callable[[], object]) -> Iterator[None]:
        """Call `start`, which starts memray, with the GIL kept. Stop memray inside the block."""
        if loaded_libraries() != list(self._slots):
            raise StoppedError("the job was loading libraries")
        values = {s: v for slots in self._slots.values() for s in slots if (v := s.value)}
        others = list(_with_other_functions(values))
        # The rest of its calls may be bound alike, and the loader still needs their relocations.
        lazy = {slot.library_base for slot, value in values.items() if slot.is_unbound(value)}
        if bound := next((s for s in others if s.is_for_calls and s.library_base in lazy), None):
            raise StoppedError(f"a library's calls of {bound.function}() lead to another function")
        # Another allocator maps memory with its own lock held, and memray would then allocate.
        unwanted = (*_UNWANTED, *(_OF_MAPPINGS if unreadable_reason() else ()))
        with ExitStack() as stack:
            # A variable that has memray's function by then was set to the process's.
            stack.callback(self._restore, values | {s: address_of(s.function) for s in others})
            stack.enter_context(_misspelt(self._table[name] for name in unwanted))
            with ExitStack() as hiding:
                # The loader is done with their relocations, by which memray would find them.
                for slot in others:
                    hiding.callback(self._swap, slot.named_at, self._swap(slot.named_at, 0))
                start()
                # It would go over all slots again when a library is closed, and as it stops.
                stack.enter_context(_misspelt(self._table.values()))
            yield

    def _restore(self, values: dict[Slot, int]) -> None:
        """What the job has set meanwhile stays."""
        for slot, value in values.items():
            if (slot.value or 0) in self._of_memray:
                ctypes.c_size_t.from_address(slot.address).value = value

    def _swap(self, address: int, number: int) -> int:
        """Write to a library's read-only part, and return what was there."""
        file = next((file for file in self._files if file.start <= address < file.end), None)
        page = ctypes.c_size_t(address - address % mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
        modes = mmap.PROT_READ | mmap.PROT_EXEC * file.is_code if file else 0
        if not file or libc().mprotect(*page, modes | mmap.PROT_WRITE):
            raise StoppedError("this system does not let Stormlog spare a library's own allocator")
        place = ctypes.c_uint32.from_address(address)
        usual, place.value = place.value, number
        libc().mprotect(*page, modes | mmap.PROT_WRITE * file.is_writable)
        return usual


def _with_other_functions(values: dict[Slot, int]) -> Iterator[Slot]:
    """Those that do not lead to the process's own function by that name."""
    usual = {(name, address_of(name)) for name in _REPLACED}
    usual |= {(slot.function, value) for slot, value in values.items() if slot.is_stood_in_for}
    for slot, value in values.items():
        if (slot.function, value) not in usual and not slot.is_unbound(value):
            yield slot


@contextmanager
def _misspelt(names: Iterable[ctypes.c_size_t]) -> Iterator[None]:
    """Afterwards the table is whole again, since the job may come to use memray itself."""
    usual = [(name, name.value) for name in names]
    for name, _ in usual:
        name.value = ctypes.cast(ctypes.c_char_p(_NO_FUNCTION), ctypes.c_void_p).value or 0
    try:
        yield
    finally:
        for name, value in usual:
            name.value = value


def _table_of_names(variables: Sequence[range], within: range) -> dict[str, ctypes.c_size_t]:
    """The pointer to each name, in the extension's own variables."""
    wanted = {name.encode(): name for name in (*_UNWANTED, *_REPLACED)}
    found = [
        (wanted[text], ctypes.c_size_t.from_address(address))
        for addresses in variables
        for address, word in zip(
            addresses, read_words(addresses.start, len(addresses)) or (), strict=False
        )
        if word in within
        if (text := (read_bytes(word, _LONGEST_NAME) or b"").partition(b"\0")[0]) in wanted
    ]
    if sorted(name for name, _ in found) != sorted(wanted.values()):
        raise StoppedError("this release of memray is not as Stormlog expects")
    return dict(found)
