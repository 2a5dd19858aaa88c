"""Learn of errors that the job catches, at no cost to a job that has none."""

import gc
import sys
from _thread import _count
from collections.abc import Callable, Iterator
from contextlib import suppress

_SPARE_OBJECTS = 8

_listeners: dict[type[BaseException], list[Callable[[BaseException], object]]] = {}


def when_released(cls: type[BaseException], listener: Callable[[BaseException], object]) -> None:
    """Call back as the job lets go of such an error, while its traceback still holds the frames."""
    if cls not in _listeners:
        if hasattr(cls, "__del__"):
            return
        listeners: list[Callable[[BaseException], object]] = []

        def released(error: BaseException) -> None:
            for listener in tuple(listeners):
                listener(error)

        try:
            cls.__del__ = released  # type: ignore[attr-defined]
        except TypeError:  # a class that native code has sealed
            return
        _listeners[cls] = listeners
    _listeners[cls].append(listener)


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
