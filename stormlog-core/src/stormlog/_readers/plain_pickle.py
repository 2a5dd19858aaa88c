"""Load a pickle of plain data. No class or function is ever looked up, so no code can run."""

import gc
import io
import pickle
import re
from typing import Any, NoReturn

_SHORT_STRING = b"(?:%s)" % b"|".join(b"\\x%02x.{%d}" % (n, n) for n in range(256))
# The opcodes of plain data. The unpickler fills a table as long as the highest index that it is
# told to store, so a damaged one could take gigabytes.
_PLAIN = re.compile(
    rb"(?:j....|h.|[\x94(}\]ueasNtdl)012\x85-\x89\x8f-\x91]+|[Kq\x80].|M..|J....|[G\x95].{8}"
    rb"|[\x8a\x8cCU]%s|[XBT](?:%s)|r...[\x00-\x03]|[IVLFSg][^\n]*\n|p\d{1,8}\n){1,4096}"
    % (_SHORT_STRING, b"|".join(b"\\x%02x\\0\\0\\0.{%d}" % (n, n) for n in range(256))),
    re.DOTALL,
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


def _plain_length(data: bytes) -> int:
    end = 0
    while True:
        if plain := _PLAIN.match(data, end):
            end = plain.end()
            continue
        after = end + 5 + int.from_bytes(data[end + 1 : end + 5], "little")
        if after > len(data) or data[end] not in _LONG_STRINGS:
            return end
        end = after
