"""Have memray record every allocation for a short window, where that cannot disturb the job."""

import ctypes
import sys
from contextlib import ExitStack, closing, suppress
from functools import cache
from io import FileIO
from typing import Any

from stormlog._base.errors import StoppedError
from stormlog._base.text import MIB
from stormlog._census.native.cpp_runtime import load_apart
from stormlog._census.native.hooks import Hooks
from stormlog._census.native.listing import ending_before_a_listing
from stormlog._census.native.objections import lasting_objections, objections_just_now
from stormlog._census.native.profiling import (
    MINDS_A_DEBUGGER,
    Handover,
    ending_before,
    own_profile,
    profiles,
)
from stormlog._census.native.unwinder import noting_its_pipe
from stormlog._census.safe_read import Rest
from stormlog._census.tracing import Shield
from stormlog._frozen import gil
from stormlog._isolation import own_imports
from stormlog._process.interpreter import end_profiling, own_profilers
from stormlog._process.libc import memory_file
from stormlog._process.originals import open, os, time
from stormlog._process.threads import fork_safe_lock

# About half a million allocations and frees, which take up to a second from the job.
FULL_BYTES = 2 * MIB
_POLL_S, _HOLD_S = 0.02, 1.0
_SILENT = 100
_FILLER_SIZES, _FILLERS = range(15, 96, 16), 4000

_lock = fork_safe_lock()


def trace_allocations(
    longest_s: float, rest: Rest, shield: Shield, *, with_objects: bool
) -> tuple[bytes, float]:
    """Returns memray's file, and how long the window was. It ends early once that is full.

    `with_objects` adds Python's small objects, which do not come from `malloc` one by one.
    """
    if reason := next(lasting_objections(), None):
        raise StoppedError(reason)
    try:
        if not memray.cache_info().currsize:
            load_apart(_extension, rest)
        hooks = Hooks(_extension(), rest)
        # In memory, so that a kill leaves no file behind.
        with open(memory_file(), "rb", buffering=0) as file:
            with closing(_Window(file, hooks, shield, with_objects)) as window:
                while window.has_room and window.span_s < longest_s:
                    rest(_POLL_S)
            return window.capture, window.span_s
    except OSError as error:
        raise StoppedError(f"memray could not start ({error.strerror or error})") from None


def may_trace_objects() -> bool:
    """memray and tracemalloc both replace Python's allocator, and each would undo the other."""
    return "_tracemalloc" not in sys.modules


@cache
def memray() -> Any:
    try:
        with own_imports():
            import memray
    except ImportError:
        raise StoppedError("memray is not installed") from None
    memray.set_log_level(_SILENT)  # type: ignore[attr-defined]
    return memray


def _extension() -> str:
    return str(memray()._memray.__file__)


class _Window:
    """memray takes over every thread's profile function, and gives none of them back."""

    def __init__(self, file: FileIO, hooks: Hooks, shield: Shield, with_objects: bool) -> None:
        self._file, self.capture, path = file, b"", f"/proc/self/fd/{file.fileno()}"
        destination = memray().FileDestination(path, overwrite=True, compress_on_exit=False)
        # It imports as it is made.
        with own_imports():
            self._tracker = memray().Tracker(
                destination=destination,
                native_traces=True,
                trace_python_allocators=with_objects,
                memory_interval_ms=1000,
            )
        self._threading = memray()._memray.threading
        # Old pointers lead to the objects that we have just freed. If the job's got their places,
        # those would never seem lost.
        self._fillers = [bytes(size) for size in _FILLER_SIZES for _ in range(_FILLERS)]
        self._handover = Handover(memray().start_thread_trace, shield)
        with _lock, gil.held(_HOLD_S), noting_its_pipe(), ExitStack() as stack:
            if reason := next(objections_just_now(with_objects=with_objects), None):
                raise StoppedError(reason)
            # memray and we would go on to use the job's next files as ours.
            stack.enter_context(ending_before(sys.modules["os"], "closerange"))
            stack.enter_context(ending_before_a_listing())
            if MINDS_A_DEBUGGER:
                stack.enter_context(ending_before(sys, "settrace"))
            stack.enter_context(hooks.confined_to(self._start))
            self._restoring = stack.pop_all()
            self._started_s, self._ended_s = time.monotonic(), 0.0
            own_profilers.append(self.close)

    def _start(self) -> None:
        thread = self._threading.Thread
        usual = dict(vars(thread))
        try:
            self._tracker.__enter__()
            # Before this call returns, which memray is not told of.
            self._its_function = own_profile().function
            self._handover.install_everywhere()
        except BaseException:
            self._tracker.__exit__(None, None, None)
            raise
        finally:
            # It patches the class to learn the threads' names, and fails on one that is no text.
            for name in vars(thread).keys() - usual.keys():
                delattr(thread, name)
            for name, value in usual.items():
                if vars(thread)[name] is not value:
                    setattr(thread, name, value)

    @property
    def span_s(self) -> float:
        return (self._ended_s or time.monotonic()) - self._started_s

    @property
    def has_room(self) -> bool:
        with suppress(OSError, ValueError):  # a thread of the job's has ended the window
            return os.fstat(self._file.fileno()).st_size < FULL_BYTES
        return False

    def close(self) -> None:
        with _lock:
            if self.close in own_profilers:
                with gil.held(_HOLD_S):
                    own_profilers.clear()
                    self._ended_s = time.monotonic()
                    self._stop()
                with self._file:
                    self.capture = self._file.readall()

    def _stop(self) -> None:
        """A profiler that the job has started meanwhile goes on."""
        its_hook, hook = memray().start_thread_trace, self._threading.getprofile()
        kept = [
            # With its argument, which must not be freed meanwhile.
            (each, each.argument and ctypes.cast(each.argument, ctypes.py_object).value)
            for each in profiles()
            if each.function != self._its_function
            and each.argument not in (id(its_hook), id(self._handover))
        ]
        with self._restoring:
            self._tracker.__exit__(None, None, None)
        if hook is not its_hook:
            self._threading.setprofile(hook)
        for profile, _ in kept:
            profile.install()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=end_profiling)
