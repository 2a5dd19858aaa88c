"""Write the files that users ask for, and lose none that they already have."""

import itertools
import os
import re
import shutil
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stormlog._storage.write.atomic import replacing

_STANDARD = {"/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(\d+)(?:/task/\d+)?)/fd/(\d{1,9})")
_MOST_LINKS = 40
_SECOND_NS = 10**9


@contextmanager
def drafted(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which goes to `path` if the block succeeds.

    It replaces a file, and is added to a stream: `/dev/stdout` may stand for a log.
    """
    if (stream := stream_at(path)) is not None:
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, Path(path).name))
            _send(draft, stream)
        return
    target = Path(os.path.realpath(path))
    # A writer may choose its format by the ending.
    draft = target.with_name(f".{os.getpid()}-{threading.get_ident()}.{target.name[-40:]}")
    with replacing(target, draft):
        yield draft
        with suppress(OSError):
            shutil.copymode(target, draft)


def stream_at(path: str | os.PathLike[str]) -> int | Path | None:
    """This process's descriptor that `path` names, or else `path` if it can only be added to."""
    link = Path(path)
    for _ in range(_MOST_LINKS):
        if link.as_posix() in _STANDARD:
            return _STANDARD[link.as_posix()]
        if named := _DESCRIPTOR.fullmatch(f"{os.path.realpath(link.parent)}/{link.name}"):
            return int(named[2]) if named[1] in (None, str(os.getpid())) else Path(path)
        if not os.path.islink(link):
            break
        link = link.parent / os.readlink(link)
    return Path(path) if os.path.exists(path) and not os.path.isfile(path) else None


def _send(draft: Path, stream: int | Path) -> None:
    # What was printed comes first.
    for printed in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            printed.flush()
    # Opened again by its name, a descriptor would be emptied, or written at another position.
    is_open = isinstance(stream, int)
    with (
        open(draft, "rb") as source,
        open(stream, "wb" if is_open else "ab", closefd=not is_open) as target,
    ):
        shutil.copyfileobj(source, target)


def unused(name: str | os.PathLike[str]) -> Path:
    """`name`, with a number in it if it is taken."""
    return next(path for path in _numbered(Path(name)) if not os.path.lexists(path))


@contextmanager
def default_name(name: str | os.PathLike[str]) -> Iterator[Path]:
    """Where to write a file whose name we chose: over our own last one, but over no other."""
    path = next(p for p in _numbered(Path(name)) if not os.path.lexists(p) or _is_marked(p))
    yield path
    # Unmarked, it is only never replaced.
    with suppress(OSError):
        status = path.lstat()
        age_ns = (status.st_mtime_ns - _mark_ns(path, status)) % _SECOND_NS
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - age_ns))


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def _is_marked(path: Path) -> bool:
    status = path.lstat()
    return status.st_mtime_ns % _SECOND_NS == _mark_ns(path, status)


def _mark_ns(path: Path, status: os.stat_result) -> int:
    """The fraction of a second in the modification time of a file that is as we left it.

    Unlike a signature in the content, it suits a plugin's formats and is gone after any edit.
    Unlike an extended attribute, it is kept by NFS and can be set on macOS and Windows.
    """
    checksum = zlib.crc32(os.fsencode(f"{path.name}/{status.st_size}"))
    return (checksum % 999_999 + 1) * 1000
