"""Output that outlives its reader, as in `stormlog analyze --fail-on high | head`.

An error at the first unread line would cut the command short of its files and its exit code.
"""

import io
import sys
from typing import Any, TextIO


class _Pipe(io.FileIO):
    is_unread = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            self.is_unread = True
            return len(data)


def outlive_readers() -> None:
    sys.stdout, sys.stderr = _lasting(sys.stdout), _lasting(sys.stderr)


def reader_has_left() -> bool:
    """For a command that would otherwise print for ever."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, _Pipe) and raw.is_unread


def _lasting(stream: TextIO) -> TextIO:
    is_original = stream is sys.__stdout__ or stream is sys.__stderr__
    if not is_original or not isinstance(stream, io.TextIOWrapper) or stream.isatty():
        return stream
    return io.TextIOWrapper(
        io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False)),
        encoding=stream.encoding,
        errors="backslashreplace",
        line_buffering=stream.line_buffering or stream.write_through,
    )
