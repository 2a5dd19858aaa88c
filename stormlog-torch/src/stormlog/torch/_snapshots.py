"""Take snapshots of the CUDA allocator, without stalling the job or touching its history."""

import os
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, TypeVar

from stormlog.plugin import StormlogError, patched_for_thread
from stormlog.torch import _locks, _watched_calls
from stormlog.torch._devices import open_devices
from stormlog.torch._history_switch import switch_of

T = TypeVar("T")
Stack = tuple[tuple[str, int, str], ...]

# A snapshot holds the GIL for about 1 µs a block.
_MOST_BLOCKS_IN_THE_JOB = 20_000
_ENTRIES_OF_AN_ALLOCATION = 3
# A smaller block is not worth its stack.
_LEAST_BYTES = 2**16
_call = itemgetter("filename", "line", "name")


def is_possible(torch: Any) -> bool:
    is_native = torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native"
    return is_native and not _watched_calls.own_allocator.were_made


def statistics(torch: Any, patience_s: float) -> dict[int, Any]:
    """None for a device whose allocator stays locked."""
    return {i: _locks.statistics(torch, kind, i, patience_s) for kind, i in open_devices(torch)}


def with_snapshot(
    torch: Any,
    use: Callable[[dict[str, Any]], T],
    *,
    longest_s: float,
    most_entries: float,
    is_slow: bool = False,
) -> T:
    """`use` may run in a copy of the process. A StormlogError says why there is no snapshot.

    A history of the job's own is left out if it may have more than `most_entries`. With `is_slow`,
    `use` is kept out of the job if it can be.
    """
    from stormlog.plugin import in_frozen_copy  # not at the top: few jobs need it

    stats, switch = statistics(torch, longest_s).values(), switch_of(torch)
    if None in stats:
        raise _refusal(torch)
    # A snapshot adds an entry to the job's history, and takes seconds to name frames of C++.
    blocks = sum(each["active"]["all"]["current"] for each in stats)
    must_copy = switch.was_the_jobs or blocks > _MOST_BLOCKS_IN_THE_JOB
    past = _ENTRIES_OF_AN_ALLOCATION * sum(each["allocation"]["all"]["allocated"] for each in stats)
    keeps_history = min(past, switch.jobs_entries) <= most_entries
    try:
        if must_copy or is_slow:
            return in_frozen_copy(lambda: use(_in_a_copy(torch, keeps_history)), longest_s)
    except StormlogError:
        if must_copy:
            raise
    if not all(_locks.is_free(torch, *device, longest_s) for device in open_devices(torch)):
        raise _refusal(torch)
    with patched_for_thread(torch, "__getattr__", _no_lazy_module):
        snapshot = torch.cuda.memory._snapshot()
    return use(snapshot)


def _refusal(torch: Any) -> StormlogError:
    is_busy = is_possible(torch)
    return StormlogError("the allocator was busy" if is_busy else _watched_calls.OWN_ALLOCATOR)


def _no_lazy_module(name: str) -> None:
    """A snapshot would import the compiler, to ask it about each frame."""
    raise AttributeError(name)


def _in_a_copy(torch: Any, keeps_history: bool) -> dict[str, Any]:
    # Otherwise it would start addr2line, and wait for that.
    os.putenv("TORCH_SYMBOLIZE_MODE", "dladdr")
    torch.__getattr__ = _no_lazy_module
    if not keeps_history:
        switch_of(torch).discard()
    return dict(torch.cuda.memory._snapshot())


def stacks_of_blocks(torch: Any) -> dict[tuple[str, Hashable], Stack]:
    """By device and address. Only for a copy of the process, where a lock that is held stays so."""
    if not is_possible(torch) or switch_of(torch).was_the_jobs or not switch_of(torch).was_ours:
        return {}
    if not all(_locks.is_free(torch, *device, 0) for device in open_devices(torch)):
        return {}
    return {
        (f"cuda:{segment['device']}", block["address"]): tuple(map(_call, block["frames"]))
        for segment in _in_a_copy(torch, keeps_history=False)["segments"]
        for block in segment["blocks"]
        if block["size"] >= _LEAST_BYTES and block.get("frames")
    }
