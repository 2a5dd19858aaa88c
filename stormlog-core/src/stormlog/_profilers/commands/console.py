"""What the commands say, and how they fail."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from stormlog._base.errors import StormlogError
from stormlog._base.text import printable

ERROR, USAGE, RISK, BAD_INPUT, INTERRUPTED = 1, 2, 3, 5, 130


class CommandError(StormlogError):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def say(*lines: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    text = "".join(f"{printable(line)}\n" for line in lines)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # A closed pipe or terminal is no reason to lose the results, nor to complain at exit.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def check_writable(path: str | Path | None, *, folder: bool = False) -> None:
    """Fail now, and not when the work is done. It makes the folders above `path`."""
    if path is None:
        return
    from tempfile import TemporaryFile

    from stormlog._storage.write.user_files import stream_at

    target = Path(path)
    try:
        if not folder and (target.is_dir() or str(path).endswith(os.sep)):
            raise CommandError(f"Cannot write {path}: it is a folder. Name a file in it.", ERROR)
        if target.exists() and not os.access(target, os.W_OK):
            raise CommandError(f"Cannot write {path}: Permission denied.", ERROR)
        if folder or stream_at(target) is None:
            parent = target if folder else target.resolve().parent
            parent.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=parent).close()
    except FileExistsError as error:
        raise CommandError(f"Cannot write {path}: {error.filename} is a file.", ERROR) from None
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.", ERROR) from None
