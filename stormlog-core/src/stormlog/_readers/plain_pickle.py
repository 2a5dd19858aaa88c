"""Load a pickle of plain data. No class or function is ever looked up, so no code can run."""

import gc
import io
import pickle
import re
from typing import Any, NoReturn

_SHORT_STRING = b"(?:%s)" % b"|".join(b"\\x%02x.{%d}" % (n, n) for n in range(256))
_LONGER_STRING = b"|".join(b"\\x%02x\\0\\0\\0.{%d}" % (n, n) for n in range(256))
# The opcodes of plain data, but for those that store an object under a large index.
_PLAIN = (
    rb"(?:j....|h.|[\x94(}\]ueasNtdl)012\x85-\x89\x8f-\x91]+|[Kq\x80].|M..|J....|[G\x95].{8}"
    rb"|[\x8a\x8cCU]%s|[XBT](?:%s)|[IVLFSg][^\n]*\n" % (_SHORT_STRING, _LONGER_STRING)
)
_LONG_STRINGS = b"XBT"
_NAMES_CODE = b"ci\x93\x82\x83\x84"
# More than a frame, so that the unpickler starts on the last one although it is not all there.
_PADDING = bytes(2**17)


class NotPlainError(Exception):
    """The pickle refers to a class or a function."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotPlainError(f"{module}.{name}")


def load_plain(data: bytes) -> tuple[Any, str | None]:
    """The pickled object and None, or else what was built before the damage and what that is."""
    end = _plain_length(data)
    is_whole = data[end : end + 1] == pickle.STOP
    # The unpickler learns the name, and refuses it.
    tail = data[end : end + 500] if data[end : end + 1] in _NAMES_CODE else b""
    unpickler = _Unpickler(io.BytesIO(data if is_whole else data[:end] + tail + _PADDING))
    # The collector would scan millions of new objects again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return unpickler.load(), None
    except NotPlainError:
        raise
    except Exception:  # noqa: BLE001 - damaged data raises nearly anything
        is_cut = not data.endswith(pickle.STOP)
        damage = "cut short" if is_cut else "damaged"
        place = "" if is_whole else f" at byte {end:,}"
        return list(unpickler.memo.copy().values()), f"the pickle is {damage}{place}"
    finally:
        if was_collecting:
            gc.enable()


def _opcodes(length: int) -> re.Pattern[bytes]:
    """The unpickler fills a table up to the highest index, so a damaged one could take gigabytes.

    A pickle cannot store more objects than it has bytes.
    """
    highest = (2 ** min(max(length.bit_length(), 16), 32) - 1).to_bytes(4, "little")
    binary, digits = rb"[\0-\x%02x][\0-\x%02x]" % tuple(highest[2:]), len(str(max(length, 2**16)))
    return re.compile(rb"%s|r..%s|p\d{1,%d}\n){1,4096}" % (_PLAIN, binary, digits), re.DOTALL)


def _plain_length(data: bytes) -> int:
    end, opcodes = 0, _opcodes(len(data))
    while True:
        if plain := opcodes.match(data, end):
            end = plain.end()
            continue
        after = end + 5 + int.from_bytes(data[end + 1 : end + 5], "little")
        if after > len(data) or data[end] not in _LONG_STRINGS:
            return end
        end = after
