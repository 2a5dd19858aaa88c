"""Load a pickle of plain data. No class or function is ever looked up, so no code can run."""

import io
import pickle
import re
from functools import partial
from typing import Any, NoReturn

from stormlog._storage.foreign.parsing import uncollected

_SHORT_STRING = b"(?:%s)" % b"|".join(b"\\x%02x.{%d}" % (n, n) for n in range(256))
_LONGER_STRING = b"|".join(b"\\x%02x\\0\\0\\0.{%d}" % (n, n) for n in range(256))
_NUMBER, _FRAME = rb"(?:K.|M..|J....)", rb"(?:\x95.{8})?"
# The opcodes of plain data, but for those that store an object under a large index. The only
# tuples are pairs of numbers, such as a pool's id.
_PLAIN = (
    rb"(?:j....|h.|[\x94(}\]ueasNdl)012\x88\x89\x8f\x90]+|%s(?:%s%s%s\x86)?|[q\x80].|[G\x95].{8}"
    rb"|[\x8a\x8cCU]%s|[XBT](?:%s)|[IVLFSg][^\n]*\n"
    % (_NUMBER, _FRAME, _NUMBER, _FRAME, _SHORT_STRING, _LONGER_STRING)
)
# Other tuples and frozen sets, and how many items each takes from the stack. None is all to a mark.
_HASHABLE = {ord("t"): None, 0x91: None, 0x85: 1, 0x86: 2, 0x87: 3}
_LONG_STRINGS = b"XBT"
_NAMES_CODE = b"ci\x93\x82\x83\x84"
# More than a frame, so that the unpickler starts on the last one although it is not all there.
_PADDING = bytes(2**17)


class NotPlainError(Exception):
    """The pickle refers to a class or a function."""


class _Codeless:
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotPlainError(f"{module}.{name}")


class _Unpickler(_Codeless, pickle.Unpickler):
    pass


def _load_as_list(unpickler: Any, count: int | None) -> None:
    items = [unpickler.stack.pop() for _ in range(count)][::-1] if count else unpickler.pop_mark()
    unpickler.append(items)


class _ListUnpickler(_Codeless, pickle._Unpickler):
    """Slower, and makes lists of tuples. To hash a nested tuple can crash Python or never end."""

    dispatch = pickle._Unpickler.dispatch | {
        opcode: partial(_load_as_list, count=count) for opcode, count in _HASHABLE.items()
    }


def load_plain(data: bytes) -> tuple[Any, str | None]:
    """The pickled object and None, or else what was built before the damage and what that is."""
    end, has_tuples = _plain_length(data)
    is_whole = data[end : end + 1] == pickle.STOP
    # The unpickler learns the name, and refuses it.
    tail = data[end : end + 500] if data[end : end + 1] in _NAMES_CODE else b""
    file = io.BytesIO(data if is_whole else data[:end] + tail + _PADDING)
    unpickler: Any = _ListUnpickler(file) if has_tuples else _Unpickler(file)
    try:
        with uncollected():
            return unpickler.load(), None
    except (NotPlainError, MemoryError):
        raise
    except Exception:  # noqa: BLE001 - damaged data raises nearly anything
        is_cut = not data.endswith(pickle.STOP)
        damage = "cut short" if is_cut else "damaged"
        place = "" if is_whole else f" at byte {end:,}"
        return list(unpickler.memo.copy().values()), f"the pickle is {damage}{place}"


def _opcodes(length: int) -> re.Pattern[bytes]:
    """The unpickler fills a table up to the highest index, so a damaged one could take gigabytes.

    A pickle cannot store more objects than it has bytes.
    """
    highest = (2 ** min(max(length.bit_length(), 16), 32) - 1).to_bytes(4, "little")
    binary, digits = rb"[\0-\x%02x][\0-\x%02x]" % tuple(highest[2:]), len(str(max(length, 2**16)))
    return re.compile(rb"%s|r..%s|p\d{1,%d}\n){1,4096}" % (_PLAIN, binary, digits), re.DOTALL)


def _plain_length(data: bytes) -> tuple[int, bool]:
    """How much of it is plain data, and whether that has tuples which may be nested."""
    end, has_tuples, opcodes = 0, False, _opcodes(len(data))
    while end < len(data):
        after = end + 5 + int.from_bytes(data[end + 1 : end + 5], "little")
        if plain := opcodes.match(data, end):
            end = plain.end()
        elif data[end] in _HASHABLE:
            end, has_tuples = end + 1, True
        elif data[end] in _LONG_STRINGS and after <= len(data):
            end = after
        else:
            break
    return end, has_tuples
