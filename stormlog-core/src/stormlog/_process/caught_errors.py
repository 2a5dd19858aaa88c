"""Learn of errors that the job catches, at no cost to a job that has none."""

import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter
from types import CodeType
from typing import Any

from stormlog._process.signal_handlers import is_from_signal_handler
from stormlog._process.stacks import calling, following, uninterrupted
from stormlog._process.threads import asking_the_main_thread

_OF_PYTHON = set(map(id, (MemoryError, RuntimeError, ValueError)))
_ARGUMENTS = vars(BaseException)["args"].__get__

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
    def __bool__(self) -> bool:
        raise self.pop(0)


_undelivered = _Undelivered()


def _raising_when_dropped(error: BaseException) -> object:
    """Hand Ctrl+C, or what a signal handler raised, on to the job from a finalizer.

    Python drops a finalizer's result after its last line. No Python code runs for this one then, so
    the error arrives in the job's own.
    """
    import threading

    # Pending calls are made on the main thread, where signal handlers run too.
    if get_ident() != threading.main_thread().ident:
        raise error
    call = asking_the_main_thread(_undelivered)
    _undelivered.append(error)
    return type("Pending", (), {"__del__": staticmethod(call)})()


def forget(listener: Callable[[BaseException], object]) -> None:
    for cls, listeners in list(_listeners.items()):
        with suppress(ValueError):
            listeners.remove(listener)
        if not listeners:
            del _listeners[cls], cls.__del__  # type: ignore[attr-defined]


def being_handled() -> set[int]:
    """The ids of the errors in an `except` now whose classes are Python's, with no finalizer."""
    errors: list[Any] = []
    ids: set[int] = set()
    are_pythons = map(_OF_PYTHON.__contains__, map(id, map(type, errors)))
    note = partial(ids.update, map(id, compress(errors, are_pythons)))
    uninterrupted([partial(errors.extend, _in_handlers()), note], errors)
    return ids


def replica(identity: int) -> tuple[BaseException, list[tuple[CodeType, int]]] | None:
    """An error with the text of one of those, and the lines that it passed, innermost last.

    To hold the error itself would keep all that the failed calls had allocated.
    """
    every: list[Any] = []
    errors: list[Any] = []
    causes: list[Any] = []
    entries: list[Any] = []
    words: list[Any] = []
    classes: list[type[BaseException]] = []
    lines: list[tuple[CodeType, int]] = []
    texts: tuple[list[str], list[str]] = [], []
    work: list[Callable[[], object]] = [
        partial(every.extend, _in_handlers()),
        partial(errors.extend, compress(every, map(identity.__eq__, map(id, every)))),
        partial(classes.extend, map(type, errors)),
        partial(entries.extend, filter(None, map(attrgetter("__traceback__"), errors))),
        following("tb_next", entries),
        partial(lines.extend, map(attrgetter("tb_frame.f_code", "tb_lineno"), entries)),
        partial(causes.extend, map(attrgetter("__cause__"), errors)),
    ]
    real_causes = compress(causes, map(is_not, causes, repeat(None)))
    for sources, found in zip((errors, real_causes), texts, strict=True):
        # Any other argument would run the job's code to become text.
        arguments = chain.from_iterable(map(_ARGUMENTS, sources))
        plain = compress(words, map(is_, map(type, words), repeat(str)))
        work += [partial(words.extend, arguments), partial(found.extend, plain), words.clear]
    uninterrupted(work, every, errors, causes, entries, words)
    if not classes or id(classes[0]) not in _OF_PYTHON:
        return None
    error = classes[0](*texts[0])
    error.__cause__ = RuntimeError(*texts[1]) if texts[1] else None
    return error, lines


def _in_handlers() -> Iterator[Any]:
    states = chain.from_iterable(map(dict.values, calling([sys._current_exceptions])))
    return states if sys.version_info >= (3, 12) else map(itemgetter(1), states)
