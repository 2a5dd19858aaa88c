"""memray's unwinder keeps a pipe for good, and writes to it to test an address.

If the job closes its descriptors, as a daemon does, those writes would go to the job's next files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice

from stormlog._process.descriptors import F_GETFL
from stormlog._process.libc import libc
from stormlog._process.originals import os

# It gets two of the lowest numbers that are free.
_CANDIDATES = 8

# The file behind each of its descriptors.
_ends: dict[int, tuple[int, int] | None] = {}


@contextmanager
def noting_its_pipe() -> Iterator[None]:
    """Start memray in the block, and keep the GIL, so that the job opens nothing meanwhile."""
    free = list(islice((number for number in count() if _flags_of(number) < 0), _CANDIDATES))
    try:
        yield
    finally:
        # memray's own file is the other thing that it opens, and that one blocks.
        opened = [n for n in free if (flags := _flags_of(n)) >= 0 and flags & os.O_NONBLOCK]
        _ends.update({number: _file_at(number) for number in opened})


def has_lost_its_pipe() -> bool:
    return any(not file or _file_at(number) != file for number, file in _ends.items())


def _flags_of(descriptor: int) -> int:
    return int(libc().fcntl(descriptor, F_GETFL))


def _file_at(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino
