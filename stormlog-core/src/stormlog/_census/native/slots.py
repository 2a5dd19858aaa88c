"""Find the words in which the loader gave each library the address of a function, such as malloc.

Most are the library's way to call it. Some are variables, which it may have set to another since.
"""

import ctypes
import struct
from collections.abc import Collection, Iterator
from itertools import count, takewhile
from typing import NamedTuple

from stormlog._process.libc import libc
from stormlog._process.raw_memory import read_words, word_at

# Tags of ELF's dynamic section. A table of relocations has one for its place and one for its size.
_NAMES, _SYMBOLS, _OF_DATA, _OF_CALLS = 5, 6, (7, 8), (23, 2)
# So many at the start of the data's table refer to no symbol.
_NAMELESS = 0x6FFFFFF9
# A relocation's address and symbol, and a symbol's name, section and value.
_RELOCATION, _SYMBOL = struct.Struct("Q4xI8x"), struct.Struct("I2xHQ8x")
_SYMBOL_AT = 12


class Loaded(NamedTuple):
    """The start of the loader's record of a library. These are addresses."""

    base: int
    path: int
    dynamic_section: int


class Slot(NamedTuple):
    library_base: int
    address: int
    function: str
    # Where its relocation has the number of that function's symbol.
    named_at: int
    is_for_calls: bool
    # The library's own function by that name, or 0.
    definition: int
    # An executable at a fixed address stands in for a function whose address it takes.
    is_stood_in_for: bool

    @property
    def value(self) -> int | None:
        """None if the library has been unloaded."""
        return words[0] if (words := read_words(self.address, 1)) else None

    def is_unbound(self, value: int) -> bool:
        """Until its first call it leads to a stub, among the library's code."""
        is_inside = self.library_base <= value < self.address
        return self.is_for_calls and is_inside and value != self.definition


def loaded_libraries() -> list[Loaded]:
    found, record = [], libc()._handle
    while words := record and read_words(record, 4):
        found.append(Loaded(*words[:3]))
        record = words[3]
    return found


def slots_of(functions: Collection[str]) -> dict[Loaded, list[Slot]]:
    """For a frozen copy, in which no library can be unloaded meanwhile."""
    return {library: list(_slots_in(library, functions)) for library in loaded_libraries()}


def _slots_in(library: Loaded, functions: Collection[str]) -> Iterator[Slot]:
    base, _, section = library
    entries = ((word_at(section, index), word_at(section, index + 1)) for index in count(0, 2))
    tags = dict(takewhile(lambda entry: entry[0], entries)) if section else {}

    def address_of(tag: int) -> int:
        # glibc has added the base already, where it could write.
        return tags[tag] if tags[tag] > base else tags[tag] + base

    for table in (_OF_DATA, _OF_CALLS):
        if not tags.get(table[1]):
            continue
        skipped = tags.get(_NAMELESS, 0) * _RELOCATION.size if table is _OF_DATA else 0
        start, symbols, names = address_of(table[0]) + skipped, *map(address_of, (_SYMBOLS, _NAMES))
        rows = list(_RELOCATION.iter_unpack(ctypes.string_at(start, tags[table[1]] - skipped)))
        wanted = dict(_symbols({index for _, index in rows}, symbols, names, functions))
        for row, (offset, index) in enumerate(rows):
            if index in wanted:
                function, is_defined, value = wanted[index]
                yield Slot(
                    base,
                    base + offset,
                    function,
                    named_at=start + row * _RELOCATION.size + _SYMBOL_AT,
                    is_for_calls=table is _OF_CALLS,
                    definition=base + value if is_defined else 0,
                    is_stood_in_for=bool(value and not is_defined),
                )


def _symbols(
    indices: set[int], symbols: int, names: int, functions: Collection[str]
) -> Iterator[tuple[int, tuple[str, bool, int]]]:
    """Each of those that is one of the functions: its name, whether it is defined, its value."""
    table = ctypes.string_at(symbols, (max(indices, default=0) + 1) * _SYMBOL.size)
    text = ctypes.cast(names, ctypes.POINTER(ctypes.c_char))
    for index in indices:
        name, section, value = _SYMBOL.unpack_from(table, index * _SYMBOL.size)
        # Nearly all are C++'s, of which a framework has hundreds of thousands.
        if text[name] == b"_":
            continue
        if (function := ctypes.string_at(names + name).decode("latin-1")) in functions:
            yield index, (function, bool(section), value)
