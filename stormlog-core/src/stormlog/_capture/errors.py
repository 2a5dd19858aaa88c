"""Describe the job's errors for the recording, and ask the plugins which are out of memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType

from stormlog._base.errors import describe, message_of
from stormlog._model.error_text import harmless_description, harmless_message
from stormlog._model.events import Event, FailedRequest, PluginFault, Raised
from stormlog._model.records import Location
from stormlog._model.redaction.text import MAY_BE_OOM
from stormlog._model.source import first_of_the_users, is_user_file, locate, raised_at
from stormlog._plugins.discovery import Plugin
from stormlog._process.signal_handlers import is_from_signal_handler

_HOOK = "stormlog_out_of_memory"
_LONGEST_CHAIN = 8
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
        self._asked = {plugin.name: plugin for plugin in plugins if _HOOK in plugin.hooks}
        self._classes: dict[type[BaseException], str] = {}
        self._failed: set[str] = set()
        self._emit = emit

    def add_class(self, cls: type[BaseException], plugin: str) -> None:
        # Every library raises Python's own classes, for any reason.
        if plugin not in self._asked and cls.__module__ != "builtins":
            self._classes = {**self._classes, cls: plugin}

    def described(self, error: BaseException) -> Raised:
        return self.if_out_of_memory(error) or _raised(error, raised_at(error.__traceback__))

    def if_out_of_memory(self, error: BaseException, lines: _Lines = ()) -> Raised | None:
        """None if it is surely something else. `lines` stand in for a traceback, innermost last."""
        plugin, request = self._claim(error)
        # Libraries with no plugin, and workers, are left to the analysis, which reads the text.
        if not (plugin or isinstance(error, MemoryError) or MAY_BE_OOM.search(describe(error))):
            return None
        here = first_of_the_users(reversed(lines)) or raised_at(error.__traceback__)
        return _raised(error, _in_a_worker(error) or here, plugin, request)

    def _claim(self, error: BaseException) -> tuple[str | None, FailedRequest | None]:
        for name, plugin in self._asked.items():
            try:
                if (request := plugin.call(_HOOK, error=error)) is not None:
                    if not isinstance(request, FailedRequest):
                        raise TypeError(f"{_HOOK} gave a {type(request).__name__}")
                    return name, request
            except (Exception, SystemExit) as fault:
                if is_from_signal_handler(fault):
                    raise
                if name not in self._failed:
                    self._failed.add(name)
                    self._emit(PluginFault(reason=harmless_description(fault)), name)
        owners = (name for cls, name in self._classes.items() if isinstance(error, cls))
        return next(owners, None), None


def _raised(
    error: BaseException,
    location: Location | None,
    plugin: str | None = None,
    request: FailedRequest | None = None,
) -> Raised:
    kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    message = harmless_message(error)
    return Raised(type=kind, message=message, location=location, plugin=plugin, request=request)


def _in_a_worker(error: BaseException) -> Location | None:
    """A worker's traceback arrives as text: in the message, or in a cause that was never raised."""
    cause = error.__cause__
    text = message_of(cause if cause is not None and cause.__traceback__ is None else error)
    for file, line, function in reversed(_QUOTED_FRAME.findall(text)):
        if is_user_file(file):
            return locate(file, int(line), function)
    return None
