"""C code makes a list or a tuple at its full length, and fills it later. A gap would crash us."""

import ctypes
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any

from stormlog._process.raw_memory import BODY, WORD, word_at

_STRETCH = 4096


def is_whole(container: Any) -> bool:
    if type(container) is not list:
        return True
    return all(_is_filled(container, places) for places in _from_the_end(container))


def last_first(sequence: Any, base: Any) -> Iterator[object]:
    """The items as far as the last gap. It costs only as much as is read."""
    if base is list:
        items = list.__reversed__(sequence)
    else:
        items = reversed(tuple.__getitem__(sequence, slice(None)))
    if type(sequence) is not base:
        return items
    filled = takewhile(partial(_is_filled, sequence), _from_the_end(sequence))
    return chain.from_iterable(islice(items, len(places)) for places in filled)


def _from_the_end(sequence: Any) -> Iterator[range]:
    return (range(max(stop - _STRETCH, 0), stop) for stop in range(len(sequence), 0, -_STRETCH))


def _is_filled(sequence: Any, places: range) -> bool:
    address = id(sequence)
    first = word_at(address, BODY + 1) if type(sequence) is list else address + tuple.__basicsize__
    # No two pointers have as many zeros in a row.
    return bytes(WORD) not in ctypes.string_at(first + places.start * WORD, len(places) * WORD)
