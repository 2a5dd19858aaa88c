"""Have Linux refuse all writes outside a few folders, by native code and child processes too."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from stormlog._process.libc import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# To write a file, and to remove and make each kind of entry.
_WRITING = 1 << 1 | sum(1 << bit for bit in range(4, 13))
_MOVING, _TRUNCATING = 1 << 13, 1 << 14


def write_only_in(folders: Iterable[str]) -> bool:
    """Holds for this thread and all that it starts. False if the kernel has no Landlock."""
    # Without version 2, no file could move from one folder to another.
    if sys.platform != "linux" or (version := _call(_CREATE_RULESET, 0, 0, _GET_VERSION)) < 2:
        return False
    rights = _WRITING | _MOVING | (_TRUNCATING if version > 2 else 0)
    if (rules := _call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)) < 0:
        return False
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_PATH)
            _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    libc().prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_restricted = _call(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return is_restricted


def _call(*args: int | bytes) -> int:
    return int(libc().syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args)))
