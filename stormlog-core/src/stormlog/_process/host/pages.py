"""Which stretches of this process's own memory are in RAM. Only Linux tells."""

import ctypes
import re
import sys
from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from mmap import PAGESIZE
from typing import NamedTuple

from stormlog._process.host.holding_gil import opened_holding_gil, read_all_holding_gil
from stormlog._process.libc import libc
from stormlog._process.raw_memory import read_words

# One page stands for each stretch of this length.
STRETCH_BYTES = 256 * 1024
_STRETCHES_IN_A_WINDOW = 4096
_WINDOW_BYTES = STRETCH_BYTES * _STRETCHES_IN_A_WINDOW

_ANONYMOUS = re.compile(rb"\S+ rw.p \w+ 00:00 0 ")
# Data sets, checkpoints and shared memory, and not code or a device.
_DATA = re.compile(rb"\S+ r.-. \w+ \S+ [1-9]\d* +(?! |.*\.so\b|/dev/(?!shm|zero)|/usr/lib/locale)")
_LEAST_DATA_BYTES, _MOST_PROBES = 2**20, 200
LARGE_BYTES, _UNTOUCHED_BYTES, _ARENA_BYTES = 2**24, 2**21, 2**20
_IS_MAPPED, _MOST_MISSES = 2, 16
_PRESENT, _OF_A_FILE = 1 << 63, 1 << 61
_AS_DIGITS = bytes(b"01"[byte & 1] for byte in range(256))

# A set of stretches: for each window of the address space, a bit for each of its stretches.
Pages = dict[int, int]
# Where a mapping begins and ends.
Span = tuple[int, int]


class Layout(NamedTuple):
    # Outside of the blocks.
    resident: Pages
    # How much is in RAM of each large block of malloc's that has been touched.
    blocks: dict[Span, int]
    # For each mapping of data, how much of it the process has written to, and so has copied.
    data: dict[Span, int]


class Layouts:
    def __init__(self) -> None:
        self._answer = (ctypes.c_char * (_WINDOW_BYTES // PAGESIZE))()
        # Most lines of the map stay the same, and need to be understood only once.
        self._known: dict[bytes, tuple[str, Span] | None] = {}
        # Where a block may begin.
        self._edges: list[int] = []

    def read(self) -> Layout | None:
        """It takes a few milliseconds, and one more for each GiB."""
        if sys.platform != "linux":
            return None
        try:
            lines = read_all_holding_gil("/proc/self/maps").splitlines()
        except OSError:
            return None
        known = self._known
        self._known = {line: known[line] if line in known else _parsed(line) for line in lines}
        spans: dict[str, list[Span]] = defaultdict(list)
        for kind, span in filter(None, self._known.values()):
            spans[kind].append(span)
        # NumPy asks for huge pages for all of a block but its first page, which splits the mapping.
        starts = (start - back for start, _ in spans["anonymous"] for back in (0, PAGESIZE))
        self._edges = sorted({*self._edges, *starts})
        layout = Layout({}, {}, dict.fromkeys(spans["data"], 0) | _copied(spans["private data"]))
        for start, end in _joined(spans["anonymous"]):
            self._add_anonymous(start, end, layout)
        self._edges = [edge for span in layout.blocks for edge in span]
        return layout

    def _add_anonymous(self, start: int, end: int, layout: Layout) -> None:
        for first, last in self._blocks(start, end):
            pages: Pages = {}
            self._add_resident(start, first, layout.resident)
            self._add_resident(first, last, pages)
            # Its header has touched the first page, which may be a huge one.
            if (size := min(count(pages) * STRETCH_BYTES, last - first)) > _UNTOUCHED_BYTES:
                layout.blocks[first, last] = size
            start = last
        self._add_resident(start, end, layout.resident)

    def _blocks(self, start: int, end: int) -> Iterator[Span]:
        """The kernel lists neighbours as one mapping, but glibc begins each with its length."""
        misses = 0
        while end - start >= LARGE_BYTES:
            before, header = read_words(start, 2) or (1, 0)
            length = header - _IS_MAPPED
            if not (before or length % PAGESIZE) and 0 < length <= end - start:
                yield from [(start, start + length)] if length >= LARGE_BYTES else ()
                start += length
                continue
            # Most of what lies between blocks is Python's own arenas.
            misses += 1
            nearby = [start + _ARENA_BYTES] if misses <= _MOST_MISSES else [end]
            start = min(nearby + self._edges[(index := bisect(self._edges, start)) : index + 1])

    def _add_resident(self, start: int, end: int, resident: Pages) -> None:
        start += -start % STRETCH_BYTES
        while start < end:
            window, offset = divmod(start, _WINDOW_BYTES)
            length = min(end - start, _WINDOW_BYTES - offset)
            # It fails if the job has just unmapped some of it, and then the rest is going too.
            if not libc().mincore(ctypes.c_size_t(start), ctypes.c_size_t(length), self._answer):
                pages = self._answer[: length // PAGESIZE : STRETCH_BYTES // PAGESIZE]
                bits = int(pages.translate(_AS_DIGITS)[::-1], 2)  # type: ignore[attr-defined]
                resident[window] = resident.get(window, 0) | bits << offset // STRETCH_BYTES
            start += length


def _parsed(line: bytes) -> tuple[str, Span] | None:
    start, end = (int(each, 16) for each in line[: line.find(b" ")].split(b"-"))
    if _ANONYMOUS.match(line):
        return "anonymous", (start, end)
    if end - start >= _LEAST_DATA_BYTES and _DATA.match(line):
        return "private data" if b" rw-p " in line else "data", (start, end)
    return None


def _joined(spans: list[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in spans:
        is_next = joined and joined[-1][1] == start
        joined.append((joined.pop()[0] if is_next else start, end))
    return joined


def _copied(spans: Collection[Span]) -> dict[Span, int]:
    """Going by pages spread evenly over them. Weights that were mapped and then trained are so."""
    if not (total := sum(end - start for start, end in spans)):
        return {}
    stride = max(total // _MOST_PROBES // PAGESIZE * PAGESIZE, STRETCH_BYTES)
    found, entry = dict.fromkeys(spans, 0), ctypes.c_uint64()
    with suppress(OSError), opened_holding_gil("/proc/self/pagemap") as descriptor:
        for start, end in spans:
            for address in range(start, end, stride):
                offset = ctypes.c_int64(address // PAGESIZE * 8)
                is_read = libc().pread(descriptor, ctypes.byref(entry), 8, offset) == 8
                if is_read and entry.value & (_PRESENT | _OF_A_FILE) == _PRESENT:
                    found[start, end] += min(stride, end - address)
    return found


def resident_bytes(address: int, length: int) -> int:
    """How much of a block lies in pages that are in RAM."""
    before = address % PAGESIZE
    answer = ctypes.create_string_buffer(-(-(before + length) // PAGESIZE))
    if libc().mincore(ctypes.c_size_t(address - before), ctypes.c_size_t(before + length), answer):
        return 0
    return min(answer.raw.translate(_AS_DIGITS).count(b"1") * PAGESIZE, length)


def without(pages: Pages, others: Pages) -> Pages:
    return {w: left for w, bits in pages.items() if (left := bits & ~others.get(w, 0))}


def count(pages: Pages) -> int:
    return sum(map(int.bit_count, pages.values()))


def stretches_in(pages: Pages) -> Iterator[int]:
    """Each as its address, divided by the length of a stretch."""
    for window, bits in pages.items():
        for found in re.finditer("1", f"{bits:b}"[::-1]):
            yield window * _STRETCHES_IN_A_WINDOW + found.start()
