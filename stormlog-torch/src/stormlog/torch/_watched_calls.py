"""Notice the job's calls into PyTorch's allocators that decide whether we can safely read them."""

import functools
import gc
import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

import attrs

from stormlog.torch._dynamo import keep_from_compiling


@attrs.define
class _Calls:
    """Of any of these functions, which are named by their path from `torch`."""

    paths: tuple[str, ...]
    were_made: bool = False
    # The thread of each call that is under way.
    threads: list[int] = attrs.Factory(list)

    def is_on_another_thread(self) -> bool:
        return len(self.threads) > self.threads.count(get_ident())


# The process has one of each, since their effects outlast the recording in which they were made.
# PyTorch calls an allocator of the job's own with its lock held, and that may wait for the
# interpreter, as vLLM's does. A reading holds the interpreter and waits for that lock.
own_allocator = _Calls(("_C._cuda_customAllocator",))
OWN_ALLOCATOR = (
    "the job made an allocator of its own, and from then on a reading could have deadlocked it"
)
private_pool = _Calls(
    (
        "cuda.CUDAGraph.capture_begin",
        "cuda.MemPool.__init__",
        "_C._cuda_beginAllocateToPool",
        "_C._cuda_beginAllocateCurrentStreamToPool",
        "_C._cuda_beginAllocateCurrentThreadToPool",
    )
)
# These wait for the device with an allocator's lock held.
emptying = _Calls(
    (
        *("_C._cuda_emptyCache", "_C._xpu_emptyCache", "_C._accelerator_emptyCache"),
        *("_C._host_emptyCache", "_C._accelerator_emptyHostCache"),
    )
)


@functools.cache
def watch(torch: Any) -> None:
    """The wrappers stay for good. Each build and version has only some of the functions."""
    for calls in (own_allocator, private_pool, emptying):
        for path in calls.paths:
            *parents, name = path.split(".")
            owner = functools.reduce(lambda found, part: getattr(found, part, None), parents, torch)
            if owner and (function := getattr(owner, name, None)):
                setattr(owner, name, wrapper := _noting(calls, function))
                keep_from_compiling(torch, wrapper.__code__)
    # The recording may have begun late.
    if torch.version.cuda or torch.version.hip:
        own_allocator.were_made |= _may_have_an_allocator(torch.cuda.memory)
        stream = getattr(torch.cuda.graph, "default_capture_stream", None)
        private_pool.were_made |= stream is not None


def _noting(calls: _Calls, function: Callable[..., object]) -> Any:
    @functools.wraps(function)
    def note_and_call(*args: Any, **kwargs: Any) -> object:
        calls.were_made = True
        calls.threads.append(thread := get_ident())
        try:
            return function(*args, **kwargs)
        finally:
            calls.threads.remove(thread)

    return note_and_call


class _Unused:
    __slots__ = ()


def _may_have_an_allocator(memory: Any) -> bool:
    """Each instance refers to its class, so the heap is searched only if something does."""
    # PyTorch has it under one more name than we have ours.
    if sys.getrefcount(memory.CUDAPluggableAllocator) <= sys.getrefcount(_Unused) + 1:
        return False
    cls = memory.CUDAPluggableAllocator
    referrers = gc.get_referrers(cls)
    # After `gc.freeze()`, as in vLLM, the search finds not even what must be there.
    is_frozen = not any(each is cls.__mro__ for each in referrers)
    return is_frozen or bool(cls.__subclasses__()) or any(type(each) is cls for each in referrers)
