"""Find out whether an allocator is locked, since PyTorch waits for that with the GIL held.

The lock is held while the driver frees memory, which waits for the device. A reading begun then
would stop all of the job's Python threads. No API tells, so the lock's own state is found in
memory. It is only ever read, and the figures always come from PyTorch.
"""

import functools
import os
import struct
from collections.abc import Callable
from io import FileIO
from time import monotonic, sleep
from typing import Any

from stormlog.torch import _watched_calls

# Longer than the lock is held for anything but a call of the driver.
BRIEF_S = 0.005
# No wait is endless, since a signal handler inside a watched call may be waiting for us.
LONG_S = 10.0
_POLL_S = 0.0002
# The pointer to the allocator in use, for CUDA and for older builds for ROCm.
_POINTERS = (
    "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
    "_ZN3c103hip19HIPCachingAllocator9allocatorE",
)
_WORD = struct.calcsize("P")
# How far into the native allocator its list of each device's allocator lies, at most.
_FARTHEST = 65536
# A device's allocator begins with glibc's mutex: its state, three counts, and its kind.
_MUTEX, _RECURSIVE = struct.Struct("i12xi"), 1


def statistics(torch: Any, kind: str, index: int, patience_s: float | None) -> Any:
    """None if the allocator is not free within that long. With no limit, a lock is waited for."""
    # With no Python between the look and the reading, during which the job could take the lock.
    read = getattr(torch._C, f"_{kind}_memoryStats")
    if patience_s is None:
        is_readable = is_free(torch, kind, index, LONG_S) or not may_deadlock(torch, kind)
    else:
        is_readable = is_free(torch, kind, index, patience_s)
    return read(index) if is_readable else None


def is_free(torch: Any, kind: str, index: int, patience_s: float) -> bool:
    """Wait up to that long, without the GIL. Read the allocator straight after a True."""
    states = _lock_states(torch) if kind == "cuda" else ()
    deadline_s, calls_back = monotonic() + patience_s, _can_call_back(torch, kind)
    # Where the lock is not found, the job's own calls to empty a cache are all that is known.
    while states[index].value if states else _watched_calls.emptying.is_on_another_thread():
        if monotonic() > deadline_s:
            return False
        sleep(_POLL_S)
    # The job may have made its allocator by now. A call here would let it take the lock.
    return not (calls_back and _watched_calls.own_allocator.were_made)


def may_deadlock(torch: Any, kind: str) -> bool:
    return _watched_calls.own_allocator.were_made and _can_call_back(torch, kind)


def _can_call_back(torch: Any, kind: str) -> bool:
    """Whether PyTorch's allocator would call one of the job's own with its lock held."""
    return kind == "cuda" and bool(torch.cuda.get_allocator_backend() != "pluggable")


@functools.cache
def _lock_states(torch: Any) -> list[Any]:
    """An integer for each CUDA device that is 0 while its lock is free, if they can be found."""
    import ctypes

    if torch.cuda.get_allocator_backend() != "native":
        return []
    try:
        # The lookup goes on into the libraries that PyTorch is linked to.
        library = ctypes.CDLL(torch._C.__file__)
        (name, *_) = (name for name in _POINTERS if hasattr(library, name))
        # Here a wrong address is an error, and no crash.
        with FileIO("/proc/self/mem") as memory:
            read = functools.partial(os.pread, memory.fileno())
            allocator = ctypes.c_size_t.in_dll(library, name).value
            addresses = _per_device(read, allocator, torch._C._cuda_getDeviceCount())
    except (OSError, ValueError):
        return []
    return [ctypes.c_int.from_address(address) for address in addresses]


def _per_device(read: Callable[[int, int], bytes], allocator: int, count: int) -> tuple[int, ...]:
    """The first vector in the allocator with `count` pointers, each to a recursive mutex."""
    words = memoryview(read(_FARTHEST, allocator)).cast("P")
    for first, end, room in zip(words, words[1:], words[2:], strict=False):
        if end - first != count * _WORD or room < end:
            continue
        try:
            addresses = struct.unpack(f"{count}P", read(count * _WORD, first))
            if all(_MUTEX.unpack(read(_MUTEX.size, at))[1] == _RECURSIVE for at in addresses):
                return addresses
        except (OSError, OverflowError, struct.error):
            continue
    return ()
