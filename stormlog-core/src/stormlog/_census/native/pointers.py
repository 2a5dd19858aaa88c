"""Tell the blocks that something still points to from those that are lost. For a frozen copy.

Any word that looks like a pointer counts as one, so a lost block may be missed, but none invented.
"""

import re
from bisect import bisect
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, repeat
from operator import and_
from typing import NamedTuple

from stormlog._process.host.pages import resident_bytes
from stormlog._process.host.process import read_whole, status_number
from stormlog._process.libc import libc
from stormlog._process.originals import os, time
from stormlog._process.raw_memory import WORD, read_bytes, read_words

_WRITABLE = re.compile(rb"(?m)^(\w+)-(\w+) rw.p \w+ \S+ \d+ +(?!/dev/| )")
_CHUNK_BYTES = 64 * 1024
# A pointer to a header, such as the collector's link, may have flags in its low bits.
_HEADER_BYTES, _FLAGS = 64, 3


class Block(NamedTuple):
    address: int
    length: int
    is_object: bool

    @property
    def end(self) -> int:
        return self.address + self.length


def lost_among(blocks: Sequence[Block], longest_s: float) -> set[Block] | None:
    """Those to which no pointer leads from outside of them. They must be in order of address.

    None if that takes more than `longest_s` of CPU time, which does not depend on the load.
    """
    # Free pages are full of old pointers.
    libc().malloc_trim(0)
    search, deadline_s = _Search(blocks), time.thread_time() + longest_s
    for start, end in search.places() if blocks else ():
        if time.thread_time() > deadline_s:
            return None
        search.read(start, end)
    return set(compress(blocks, search.are_lost))


class _Search:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks, self._starts = blocks, [block.address for block in blocks]
        self._edges = [edge for block in blocks for edge in (block.address, block.end)]
        # For each byte of an address that tells them apart, a table of the values that it has.
        stretches = {n for b in blocks for n in range(b.address >> 16, (b.end >> 16) + 1)}
        self._tables = {
            place: bytes(
                map({n >> 8 * (place - 2) & 255 for n in stretches}.__contains__, range(256))
            )
            for place in range(2, WORD)
        }
        self._has_swapped = bool(status_number(b"VmSwap"))
        self._reached: list[Block] = []
        self.are_lost = [True] * len(blocks)

    def places(self) -> Iterator[tuple[int, int]]:
        """All that is outside of the blocks, and then each block that has been reached."""
        for first, last in _WRITABLE.findall(read_whole(os.getpid(), "maps")):
            start, end = int(first, 16), int(last, 16)
            inside = slice(max(bisect(self._starts, start) - 1, 0), bisect(self._starts, end - 1))
            for block in self._blocks[inside]:
                yield from _chunks(start, block.address)
                start = max(start, block.end)
            yield from _chunks(start, end)
        for block in self._reached:
            yield from _chunks(block.address, block.end)

    def read(self, start: int, end: int) -> None:
        is_large = end - start == _CHUNK_BYTES
        if is_large and not (self._has_swapped or resident_bytes(start, end - start)):
            return
        data = read_bytes(start, end - start) or b""
        words = self._candidates(data)
        edges = list(map(bisect, repeat(self._edges), words))
        # Beyond an odd number of edges is inside a block.
        for word, edge in compress(zip(words, edges, strict=True), map(and_, edges, repeat(1))):
            block = self._blocks[index := edge // 2]
            if self.are_lost[index] and _is_a_pointer(word, block):
                self.are_lost[index] = False
                self._reached.append(block)

    def _candidates(self, data: bytes) -> Collection[int]:
        """Most words are ruled out by one of their bytes, which needs no loop in Python."""
        fitting = -1
        for place, table in self._tables.items():
            if not (
                fitting := fitting & int.from_bytes(data[place::WORD].translate(table), "little")
            ):
                return ()
        are_fitting = fitting.to_bytes(len(data) // WORD, "little")
        return set(compress(memoryview(data).cast("Q"), are_fitting))


def _chunks(start: int, end: int) -> Iterator[tuple[int, int]]:
    start, end = start + -start % WORD, end - end % WORD
    return ((at, min(at + _CHUNK_BYTES, end)) for at in range(start, end, _CHUNK_BYTES))


def _is_a_pointer(word: int, block: Block) -> bool:
    if word > block.address + _HEADER_BYTES:
        # A text's end over an old pointer's low bytes leads into some large block by chance.
        return not word % WORD
    if not block.is_object:
        return True
    # The collector keeps every container in a ring, also those that nothing else leads to.
    (following,) = read_words(word & ~_FLAGS, 1) or [0]
    (back,) = read_words((following & ~_FLAGS) + WORD, 1) or [0]
    return back & ~_FLAGS != word & ~_FLAGS
