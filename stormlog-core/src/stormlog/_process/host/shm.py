"""Find the shared memory that is the job's although none of its processes has it resident.

A batch that a DataLoader's worker has queued is a file in /dev/shm that nobody maps.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from stormlog._process.host.mappings import mapped_by
from stormlog._process.originals import os

_FOLDER = "/dev/shm"
_NAMELESS = re.compile(rf"({_FOLDER}/|/memfd:).* \(deleted\)")
# With its `file_system` strategy, PyTorch closes the file, and names it for the process.
_NAMED_FOR_PID = re.compile(r"torch_(\d+)_\d+_\d+")
_BLOCK_BYTES = 512

# By device and inode, the memory that each file takes.
Files = Mapping[tuple[int, int], int]


def named() -> list[str]:
    return _listed(_FOLDER)


def used_and_free(folder: str = _FOLDER) -> tuple[int, int] | None:
    """In bytes, and by anyone. It is quick to read, unlike the rest."""
    with suppress(OSError, AttributeError):
        shm = os.statvfs(folder)
        return (shm.f_blocks - shm.f_bfree) * shm.f_frsize, shm.f_bavail * shm.f_frsize
    return None


def files_of(pids: Collection[int], ignored: Collection[str]) -> Files:
    """Those that end with these processes. Any other file may be someone else's, open or not."""
    files = {}
    for path in set(_paths(pids)).difference(ignored):
        with suppress(OSError):
            status = os.stat(path)
            files[status.st_dev, status.st_ino] = status.st_blocks * _BLOCK_BYTES
    return files


def _paths(pids: Collection[int]) -> Iterator[str]:
    for pid in pids:
        for path in _listed(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if _NAMELESS.fullmatch(os.readlink(path)):
                    yield path
    for path in named():
        if (name := _NAMED_FOR_PID.fullmatch(os.path.basename(path))) and int(name[1]) in pids:
            yield path


def _listed(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []


def mapped_bytes(pid: int, files: Files) -> int:
    """How much of `files` the process could have resident."""
    shared = mapped_by(pid, only_shared=True) if files else ()
    return sum(min(file.end - file.start, files.get(file.identity, 0)) for file in shared)
