"""Write to files from inside a job, and replace a file so that nobody sees half of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike

from stormlog._process.descriptors import open_aside
from stormlog._process.originals import os

DRAFT_SUFFIX = ".part"


def write_all(path: str, flags: int, unwritten: bytearray, *, sync: bool = False) -> None:
    """After an error, `unwritten` holds what is left."""
    # No descriptor is kept, as a job may close them all. No buffer either, which a fork would copy.
    descriptor = open_aside(path, os.O_WRONLY | os.O_CREAT | flags)
    try:
        while unwritten:
            del unwritten[: os.write(descriptor, unwritten)]
        if sync:
            with suppress(OSError):  # not every file system can
                os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: str | PathLike[str], draft: str | PathLike[str]) -> Iterator[None]:
    """The block writes `draft`, which takes the place of `path` if the block succeeds."""
    try:
        yield
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def write_atomically(path: str | PathLike[str], content: bytes, *, sync: bool = False) -> None:
    """A reader sees the old file or the new one, whenever the process is killed.

    With `sync`, that also holds if the host goes down. Only one thread may write a path at a time.
    """
    with replacing(path, draft := os.fspath(path) + DRAFT_SUFFIX):
        write_all(draft, os.O_TRUNC, bytearray(content), sync=sync)
