"""Learn of errors that the job catches, at no cost to a job that has none."""

import gc
import sys
from _thread import _count, get_ident
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from stormlog._capture.handlers import is_from_signal_handler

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


def _raising_when_dropped(error: BaseException) -> object:
    """Hand Ctrl+C, or what a signal handler raised, on to the job from a finalizer.

    Python drops a finalizer's result after its last line. No Python code runs for this one then, so
    the error arrives in the job's own.
    """
    import ctypes

    # Only a class can be sent. Python then calls it, and this one answers with the error.
    sent = type(error)
    if sent is not KeyboardInterrupt:
        sent = type(sent.__name__, (sent,), {"__new__": lambda cls: error})
    send = ctypes.pythonapi["PyThreadState_SetAsyncExc"]
    to_this_thread = partial(send, ctypes.c_ulong(get_ident()), ctypes.py_object(sent))
    return type("Pending", (), {"__del__": staticmethod(to_this_thread)})()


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
