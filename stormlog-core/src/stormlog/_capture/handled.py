"""Learn of errors that the job catches, at no cost to a job that has none."""

import gc
import sys
from _thread import _count, get_ident
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from stormlog._sampling.handlers import is_from_signal_handler

_SPARE_OBJECTS = 8

_listeners: dict[type[BaseException], list[Callable[[BaseException], object]]] = {}


def when_released(cls: type[BaseException], listener: Callable[[BaseException], object]) -> None:
    """Call back as the job lets go of such an error, while its traceback still holds the frames."""
    if cls not in _listeners:
        if hasattr(cls, "__del__"):
            return
        listeners: list[Callable[[BaseException], object]] = []

        def released(error: BaseException) -> object:
            try:
                for listener in tuple(listeners):
                    listener(error)
            except BaseException as raised:  # noqa: BLE001 - Python would print it and go on
                if not isinstance(raised, Exception) or is_from_signal_handler(raised):
                    return _raising_when_dropped(raised.with_traceback(None))
            return None

        try:
            cls.__del__ = released  # type: ignore[attr-defined]
        except TypeError:  # a class that native code has sealed
            return
        _listeners[cls] = listeners
    _listeners[cls].append(listener)


class _Undelivered(list[BaseException]):
    """Python makes a pending call through C. Asking for this one's truth is a call that raises."""

    def __bool__(self) -> bool:
        raise self.pop(0)


_undelivered = _Undelivered()


def _raising_when_dropped(error: BaseException) -> object:
    """Hand Ctrl+C, or what a signal handler raised, on to the job from a finalizer.

    Python drops a finalizer's result after its last line. No Python code runs for this one then, so
    the error arrives in the job's own.
    """
    import ctypes
    import threading

    # Pending calls are made on the main thread, where signal handlers run too.
    if get_ident() != threading.main_thread().ident:
        raise error
    api = ctypes.pythonapi
    call = partial(api["Py_AddPendingCall"], api["PyObject_IsTrue"], ctypes.py_object(_undelivered))
    _undelivered.append(error)
    return type("Pending", (), {"__del__": staticmethod(call)})()


def forget(listener: Callable[[BaseException], object]) -> None:
    for cls, listeners in list(_listeners.items()):
        with suppress(ValueError):
            listeners.remove(listener)
        if not listeners:
            del _listeners[cls], cls.__del__  # type: ignore[attr-defined]


def can_ask_threads() -> bool:
    """In older versions, a garbage collection while the threads are listed can deadlock."""
    if sys.version_info >= (3, 11, 9) or not gc.isenabled():
        return True
    threshold = gc.get_threshold()[0]
    return not threshold or gc.get_count()[0] + _count() + _SPARE_OBJECTS < threshold


def being_handled() -> Iterator[BaseException]:
    """The errors of Python's own classes, which take no finalizer, that are in an `except` now."""
    for state in sys._current_exceptions().values() if can_ask_threads() else ():
        error = state[1] if isinstance(state, tuple) else state
        if error is not None and type(error) in (MemoryError, RuntimeError, ValueError):
            yield error
