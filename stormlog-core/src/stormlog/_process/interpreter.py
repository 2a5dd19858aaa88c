"""Reach the parts of CPython's C API that Python code has no other way to."""

import ctypes
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, starmap
from typing import Any

# Where Python 3.10 counts the trace functions that a thread is in. It has no call for that.
_TRACING_OFFSET = 4 * ctypes.sizeof(ctypes.c_void_p) + 3 * ctypes.sizeof(ctypes.c_int)

# What ends a profiler of ours, while one runs.
own_profilers: list[Callable[[], object]] = []


@functools.cache
def c_api(name: str, *arguments: type, returns: type = ctypes.c_size_t) -> Callable[..., Any]:
    """A function of the interpreter's or the C library's, which is called with the GIL held."""
    return ctypes.PYFUNCTYPE(returns, *arguments)((name, ctypes.pythonapi))


@functools.cache
def address_of(function: str) -> int:
    """Of a function of the interpreter's or the C library's, or 0 if there is none by that name."""
    return ctypes.cast(getattr(ctypes.pythonapi, function, 0), ctypes.c_void_p).value or 0


def thread_states() -> Iterator[int]:
    """The address of each thread's state. Keep the GIL meanwhile, or a thread may end."""
    word = ctypes.c_size_t
    state = c_api("PyInterpreterState_ThreadHead", word)(c_api("PyInterpreterState_Get")())
    while state:
        yield state
        state = c_api("PyThreadState_Next", word)(state)


def end_profiling() -> None:
    """Ours cannot go on in a fork or a copy, nor follow a thread that hides its calls."""
    for end in list(own_profilers):
        end()


@contextmanager
def untraced() -> Iterator[None]:
    """A profiler, debugger or coverage tool may reach every thread. It is the job's code."""
    end_profiling()
    _count_as_tracing(1)
    try:
        yield
    finally:
        _count_as_tracing(-1)


def untraced_from_the_start(run: Callable[[], object]) -> Callable[[], object]:
    """For a thread. From 3.12 cProfile has one stack for all, which even its first frame upsets."""
    if sys.version_info >= (3, 12):
        with suppress(AttributeError):
            state = starmap(c_api("PyThreadState_Get"), [()])
            enter = map(c_api("PyThreadState_EnterTracing", ctypes.c_size_t), state)
            return functools.partial(deque, chain(enter, starmap(run, [()])), 0)
    return run


def _count_as_tracing(change: int) -> None:
    # An embedded interpreter may not export its functions.
    with suppress(AttributeError):
        state = c_api("PyThreadState_Get")()
        if sys.version_info >= (3, 11):
            name = "PyThreadState_EnterTracing" if change > 0 else "PyThreadState_LeaveTracing"
            c_api(name, ctypes.c_size_t)(state)
        else:
            ctypes.c_int.from_address(state + _TRACING_OFFSET).value += change
