"""The threads' profile functions, and the moment at which each thread is handed over to memray's.

At a thread's first event memray copies its stack, and from then on it counts calls and returns. If
the copy has a frame whose call is yet to be reported, or never is, the count stays too high. memray
then reads frames that have gone, which crashes the job.
"""

import ctypes
import sys
from _thread import get_ident
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from opcode import opname
from typing import Any, NamedTuple

from stormlog._base.errors import StoppedError
from stormlog._census.tracing import WATCHING_FUNCTION, Shield
from stormlog._plugins.kit.patching import patched
from stormlog._process.interpreter import (
    address_of,
    c_api,
    end_profiling,
    own_profilers,
    thread_states,
)
from stormlog._process.raw_memory import read_words, word_at
from stormlog._process.threads import own_threads

# How far into a thread's state its profile function lies, at most, in words.
_FARTHEST = 24
# Where such a frame stands. A garbage collection or a signal's handler can run just before a call
# is reported, and `throw()` puts generators on the stack that it does not run.
_UNREPORTED = {"RESUME", "RETURN_GENERATOR", "YIELD_VALUE"}
# If its trace function raises as a call returns, the profile function is not told of that return.
MINDS_A_DEBUGGER = sys.version_info < (3, 12)


class Profile(NamedTuple):
    """The addresses of a thread's state, its C function and that one's argument."""

    state: int
    function: int
    argument: int

    def install(self) -> None:
        c_api("_PyEval_SetProfile", *[ctypes.c_size_t] * 3)(*self)


class Handover:
    """A profile function that gives way to memray's, at the first event where that is safe."""

    def __init__(self, hand_over: Callable[..., object], shield: Shield) -> None:
        self._hand_over = hand_over
        shield(vars(Handover)["__call__"].fget.__code__)

    def install_everywhere(self) -> None:
        """Keep the GIL meanwhile."""
        sys.setprofile(self)
        own = own_profile()
        for state in thread_states():
            own._replace(state=state).install()

    # A property, so that its own frame has gone when memray copies the stack.
    @property
    def __call__(self) -> Callable[..., Any]:
        frame = sys._getframe(1).f_back
        while frame and opname[frame.f_code.co_code[frame.f_lasti]] not in _UNREPORTED:
            frame = frame.f_back
        # Our threads hide their calls and returns.
        if frame or get_ident() in own_threads:
            return slice  # It takes the event, and runs no Python code.
        if own_profilers:
            return self._hand_over
        sys.setprofile(None)
        return slice


def profiles() -> list[Profile]:
    """Of each thread that has a profile function."""
    return [profile for profile in map(_profile_of, thread_states()) if profile.function]


def has_a_debugger() -> bool:
    """Whether a thread has a trace function other than that of our own watch of lines."""
    ours = address_of(WATCHING_FUNCTION)
    return any(word_at(state, _place() + 1) not in (0, ours) for state in thread_states())


def ending_before(owner: object, name: str) -> AbstractContextManager[None]:
    """For the length of a block, a call of that function first ends the window."""
    usual = getattr(owner, name)

    @wraps(usual)
    def end_and_call(*arguments: Any) -> Any:
        end_profiling()
        return usual(*arguments)

    return patched(owner, name, end_and_call)


def own_profile() -> Profile:
    return _profile_of(c_api("PyThreadState_Get")())


def _profile_of(state: int) -> Profile:
    return Profile(state, word_at(state, _place()), word_at(state, _place() + 2))


@cache
def _place() -> int:
    """Of the profile function in a thread's state, found by trial. Its argument is two words on."""
    own, marker = c_api("PyThreadState_Get")(), slice
    sys.setprofile(marker)
    words = read_words(own, _FARTHEST) or []
    sys.setprofile(None)
    if id(marker) not in words or not hasattr(ctypes.pythonapi, "_PyEval_SetProfile"):
        raise StoppedError("this build of Python is not as Stormlog expects")
    return words.index(id(marker)) - 2
