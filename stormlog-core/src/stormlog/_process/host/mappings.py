"""The files that a process has mapped. Only Linux tells."""

import ctypes
import mmap
import re
from typing import NamedTuple

from stormlog._process.host.process import read_whole
from stormlog._process.libc import libc
from stormlog._process.originals import os

# The last of a mapping's modes is "s" if it is shared, and "p" if it is private.
_OF_A_FILE = rb"(?m)^(\w+)-(\w+) (...[%s]) \w+ (\w+):(\w+) ([1-9]\d*) +(/.*)$"
_ANY, _SHARED = re.compile(_OF_A_FILE % b"sp"), re.compile(_OF_A_FILE % b"s")
# Anonymous memory under a file's name, and what the C library reads at any time.
_NEEDED = re.compile(rb"/dev/zero|/anon_hugepage|.*/(locale|gconv)/")
_MAP_FIXED = 0x10


class MappedFile(NamedTuple):
    start: int
    end: int
    path: bytes
    # The device and the inode.
    identity: tuple[int, int]
    is_code: bool
    is_writable: bool


_let_go: list[MappedFile] = []


def mapped_by(pid: int, *, only_shared: bool = False) -> list[MappedFile]:
    rows = (_SHARED if only_shared else _ANY).findall(read_whole(pid, "maps"))
    return [
        MappedFile(
            int(start, 16),
            int(end, 16),
            path,
            identity=(os.makedev(int(major, 16), int(minor, 16)), int(inode)),
            is_code=b"x" in modes,
            is_writable=b"w" in modes,
        )
        for start, end, modes, major, minor, inode, path in rows
    ]


def mapped_files() -> list[MappedFile]:
    """This process's, by address. A frozen copy is also told of those that it has let go."""
    return sorted([*mapped_by(os.getpid()), *_let_go])


def let_go_of_data_files() -> None:
    """For a frozen copy, which then reads zeros there. A mapping keeps a file open and locked."""
    files = mapped_files()
    libraries = {file.path for file in files if file.is_code}
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for file in files:
        if file.path not in libraries and not _NEEDED.match(file.path):
            numbers = file.start, file.end - file.start, mmap.PROT_READ, flags, -1, 0
            libc().mmap(*map(ctypes.c_long, numbers))
            _let_go.append(file)
