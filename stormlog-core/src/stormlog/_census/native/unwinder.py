"""memray's unwinder keeps a pipe for good, and writes to it to test an address.

If the job closes its descriptors, as a daemon does, those writes would go to the job's next files.
"""

import stat
from collections.abc import Iterable
from itertools import count, islice

from stormlog._process.libc import libc
from stormlog._process.originals import os

_F_GETFL = 3
# The pipe is opened as memray starts, and so gets two of the lowest numbers.
_CANDIDATES = 16

# The inode behind each of its descriptors.
_ends: dict[int, int] = {}


def free_descriptors() -> list[int]:
    return list(islice((n for n in count() if libc().fcntl(n, _F_GETFL) < 0), _CANDIDATES))


def note_its_pipe(free_before: Iterable[int]) -> None:
    if not _ends:
        _ends.update({number: inode for number in free_before if (inode := _pipe_at(number))})


def has_lost_its_pipe() -> bool:
    return any(_pipe_at(number) != inode for number, inode in _ends.items())


def _pipe_at(descriptor: int) -> int | None:
    """Only one that does not block, which tells it from nearly all of the job's."""
    try:
        status = os.fstat(descriptor)
        is_alike = stat.S_ISFIFO(status.st_mode) and not os.get_blocking(descriptor)
    except OSError:
        return None
    return status.st_ino if is_alike else None
