"""Take snapshots of the CUDA allocator, without stalling the job or touching its history."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from stormlog.plugin import StormlogError
from stormlog.torch import _locks, _watched_calls
from stormlog.torch._devices import open_devices

T = TypeVar("T")

# A snapshot holds the GIL for about 1 µs a block.
_MOST_BLOCKS_IN_THE_JOB = 20_000


def is_possible(torch: Any) -> bool:
    is_native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
    return is_native and not _watched_calls.own_allocator.were_made


def with_snapshot(
    torch: Any, use: Callable[[dict[str, Any]], T], *, longest_s: float, longest_history: float
) -> T:
    """`use` may run in a copy of the process. A StormlogError says why there is no snapshot.

    The history is left out if the job has made more than `longest_history` allocations.
    """
    stats = [_locks.statistics(torch, *device, longest_s) for device in open_devices(torch)]
    if None in stats:
        raise StormlogError("the allocator was busy")
    # A snapshot adds an entry to the history, and takes seconds to name the frames of C++ stacks.
    has_history = _watched_calls.history.were_made or torch._C._cuda_isHistoryEnabled()
    blocks = sum(each["active"]["all"]["current"] for each in stats)
    if not has_history and blocks <= _MOST_BLOCKS_IN_THE_JOB:
        if not all(_locks.is_free(torch, *device, longest_s) for device in open_devices(torch)):
            raise StormlogError("the allocator was busy")
        return use(torch.cuda.memory._snapshot())
    from stormlog.plugin import in_frozen_copy  # not at the top: few jobs need it

    past = sum(each["allocation"]["all"]["allocated"] for each in stats)

    def in_the_copy() -> T:
        # Otherwise it would start addr2line, and wait for that.
        os.putenv("TORCH_SYMBOLIZE_MODE", "dladdr")
        # Or it would import the compiler, to ask it about each frame.
        vars(torch).setdefault("_inductor", None)
        if has_history and past > longest_history:
            torch.cuda.memory._record_memory_history(None)
        return use(torch.cuda.memory._snapshot())

    return in_frozen_copy(in_the_copy, longest_s)
