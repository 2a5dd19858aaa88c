"""A file, folder or pipe as a reader sees it: unpacked, decoded, and read once."""

import codecs
import importlib
import io
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from stormlog._base.errors import StormlogError
from stormlog._base.text import MIB, size

HEAD_BYTES = 2**16
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY": "bz2", rb"\xfd7zXZ\0": "lzma"}
_MOST_LAYERS = 2
# Past this size, data may be only so many times as large as the file that it was packed in.
_FREELY_UNPACKED_BYTES, _MOST_EXPANSION = 32 * MIB, 500


class Input:
    """What `stormlog analyze` was given. Only the reader that recognises it may open it, once."""

    def __init__(self, path: Path, stack: ExitStack, columns: str | None = None) -> None:
        self.path = path
        is_piped = str(path) == "-"
        self.name = "standard input" if is_piped else str(path)
        # The user's names for the columns of a table that has no header.
        self.columns = columns.split(",") if columns else None
        # The first 64 KiB, decompressed. A folder has none.
        self.head = b""
        self._damage: list[str] = []
        if not is_piped and path.is_dir():
            return
        file = stack.enter_context(os.fdopen(os.dup(0), "rb") if is_piped else path.open("rb"))
        self._file_bytes = os.fstat(file.fileno()).st_size
        self._bytes = self._file = _Peeked(file, "file", self)
        for _ in range(_MOST_LAYERS):
            for magic, module in _COMPRESSIONS.items():
                if re.match(magic, self._bytes.head):
                    packed = importlib.import_module(module).open(io.BufferedReader(self._bytes))
                    self._bytes = _Peeked(packed, f"{module} data", self)
        self.head = self._bytes.head

    @property
    def text_head(self) -> str:
        """`head`, decoded as `open_text` would."""
        return self.head.decode(_encoding(self.head), "replace")

    def open(self) -> BinaryIO:
        """The whole content, decompressed. Damage ends it early, and makes the result partial."""
        return cast(BinaryIO, io.BufferedReader(self._bytes, HEAD_BYTES))

    def open_text(self) -> TextIO:
        """The same as text, from UTF-8 or UTF-16, with every line ending as a newline."""
        return io.TextIOWrapper(self.open(), _encoding(self.head), "replace")

    def _whole(self, most_bytes: int, kind: str) -> bytes:
        """The content, for a reader that has to hold all of it."""
        content = io.BytesIO()
        while max(self._file_bytes, content.tell()) <= most_bytes:
            if not content.write(self._bytes.read(MIB) or b""):
                return content.getvalue()
        raise too_large(self.name, most_bytes, kind)

    def _check_expansion(self, unpacked_bytes: int) -> None:
        if unpacked_bytes > max(_FREELY_UNPACKED_BYTES, _MOST_EXPANSION * self._file.count):
            raise StormlogError(
                f"Cannot read {self.name}: it unpacks to more than the limit of"
                f" {_MOST_EXPANSION} times its size. If you trust it, unpack it first."
            )


def too_large(name: object, most_bytes: int, kind: str) -> StormlogError:
    return StormlogError(
        f"Cannot read {name}: it is larger than the limit of {size(most_bytes)} for {kind}."
    )


def decoded(content: bytes) -> str:
    """As `Input.open_text` reads it."""
    return io.TextIOWrapper(io.BytesIO(content), _encoding(content[:HEAD_BYTES]), "replace").read()


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # The tail of a UTF-16 file has no mark, but every other byte of it is zero.
    even, odd = (half.count(0) / (len(half) or 1) for half in (head[::2], head[1::2]))
    if abs(even - odd) > 0.7:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


class _Peeked(io.RawIOBase):
    """A stream whose start has been looked at, which a pipe would not allow twice."""

    def __init__(self, stream: Any, what: str, source: Input) -> None:
        self._stream, self._what, self._source = stream, what, source
        self._ended = False
        self.count = 0
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := self._more(HEAD_BYTES - len(self.head))):
            self.head += more
        self._unread = self.head

    def _more(self, count: int) -> bytes:
        data = b""
        try:
            data = b"" if self._ended else self._stream.read1(count)
        except StormlogError:  # from the layer below
            raise
        except EOFError:
            self._source._damage.append(f"the {self._what} is cut short")
        except Exception as error:  # noqa: BLE001 - each decompressor has a class of its own
            self._source._damage.append(f"the {self._what} is damaged ({error})")
        self._ended = not data
        self.count += len(data)
        if self.count > HEAD_BYTES:
            self._source._check_expansion(self.count)
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._more(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        return len(data)
