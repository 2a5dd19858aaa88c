"""Describe the job's errors for the recording, and ask the plugins which are out of memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType

from stormlog._base.errors import describe, message_of
from stormlog._model.error_text import harmless_description, harmless_message
from stormlog._model.events import Event, FailedRequest, PluginFault, Raised
from stormlog._model.oom.calls import pins
from stormlog._model.records import Location
from stormlog._model.redaction.text import MAY_BE_OOM
from stormlog._model.source import first_of_the_users, is_user_file, locate, raised_at
from stormlog._plugins.discovery import Plugin
from stormlog._process.signal_handlers import contained
from stormlog._process.threads import within

_HOOK = "stormlog_out_of_memory"
_HOOK_TIMEOUT_S = 1.0
_LONGEST_CHAIN = 8
_LONGEST_CALL_LINES = 12
_QUOTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.MULTILINE)

_Lines = Sequence[tuple[CodeType, int]]


def chain_of(error: BaseException) -> Iterator[BaseException]:
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is None:
            return
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)


class Errors:
    def __init__(self, plugins: Sequence[Plugin], emit: Callable[[Event, str], object]) -> None:
        self._with_hook = {plugin.name: plugin for plugin in plugins if _HOOK in plugin.hooks}
        self._watched: dict[type[BaseException], str] = {}
        self._failed: set[str] = set()
        self._emit = emit

    def add_class(self, cls: type[BaseException], plugin: str) -> None:
        # Every library raises Python's own classes, for any reason.
        if cls.__module__ != "builtins":
            self._watched = {**self._watched, cls: plugin}

    def described(self, error: BaseException) -> Raised:
        return self.if_out_of_memory(error) or _raised(error, raised_at(error.__traceback__))

    def if_out_of_memory(
        self, error: BaseException, lines: _Lines = (), *, as_it_is_freed: bool = False
    ) -> Raised | None:
        """None if it is surely something else. `lines` stand in for a traceback, innermost last."""
        plugin, request = self._claim(error, as_it_is_freed)
        # Libraries with no plugin, and workers, are left to the analysis, which reads the text.
        if not (plugin or isinstance(error, MemoryError) or MAY_BE_OOM.search(describe(error))):
            return None
        # The driver's error does not say whether it was the device's memory or the host's.
        if not plugin and pins(_calls(lines or _lines_of(error))):
            request = FailedRequest(pinned=True)
        here = first_of_the_users(reversed(lines)) or raised_at(error.__traceback__)
        return _raised(error, _in_a_worker(error) or here, plugin, request)

    def _claim(
        self, error: BaseException, as_it_is_freed: bool
    ) -> tuple[str | None, FailedRequest | None]:
        watching = [name for cls, name in self._watched.items() if isinstance(error, cls)]
        for name in [name for name in self._with_hook if name not in self._failed]:
            # An error that is being freed must stay on its thread, so nothing could end a hook
            # that hung. Only the plugin that watches its class is trusted with it.
            if as_it_is_freed:
                request = self._answer(name, error) if name in watching else None
            else:
                request = self._answer_in_time(name, error)
            if request:
                return name, request
        return next((name for name in watching if name not in self._with_hook), None), None

    def _answer_in_time(self, name: str, error: BaseException) -> FailedRequest | None:
        # The thread outlives its answer, and must not be the last to hold the error.
        lent = [error]
        try:
            with contained(partial(self._set_aside, name), (TimeoutError,)):
                return within(_HOOK_TIMEOUT_S, lambda: self._answer(name, lent[0]))
            return None
        except RuntimeError:  # no thread to spare
            return self._answer(name, error)
        finally:
            lent.clear()

    def _answer(self, name: str, error: BaseException) -> FailedRequest | None:
        with contained(partial(self._set_aside, name), (Exception, SystemExit)):
            request = self._with_hook[name].call(_HOOK, error=error)
            if not isinstance(request, FailedRequest | None):
                raise TypeError(f"{_HOOK} gave a {type(request).__name__}")
            return request
        return None

    def _set_aside(self, name: str, fault: BaseException) -> None:
        self._failed.add(name)
        self._emit(PluginFault(reason=harmless_description(fault)), name)
        # It is part of a cycle, which would keep the job's error and all its frames alive.
        fault.__traceback__ = None


def _raised(
    error: BaseException,
    location: Location | None,
    plugin: str | None = None,
    request: FailedRequest | None = None,
) -> Raised:
    kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    message = harmless_message(error)
    return Raised(type=kind, message=message, location=location, plugin=plugin, request=request)


def _lines_of(error: BaseException) -> _Lines:
    lines, entry = [], error.__traceback__
    while entry is not None:
        lines.append((entry.tb_frame.f_code, entry.tb_lineno or 0))
        entry = entry.tb_next
    return lines


def _calls(lines: _Lines) -> Iterator[tuple[str, str]]:
    """Innermost first, each as its file and all the lines of its source."""
    for code, first in reversed(lines):
        call = ""
        for line in range(first, first + _LONGEST_CALL_LINES):
            call += locate(code.co_filename, line).source or ""
            if call.count("(") <= call.count(")"):
                break
        yield code.co_filename, call


def _in_a_worker(error: BaseException) -> Location | None:
    """A worker's traceback arrives as text: in the message, or in a cause that was never raised."""
    cause = error.__cause__
    text = message_of(cause if cause is not None and cause.__traceback__ is None else error)
    for file, line, function in reversed(_QUOTED_FRAME.findall(text)):
        if is_user_file(file):
            return locate(file, int(line), function)
    return None
