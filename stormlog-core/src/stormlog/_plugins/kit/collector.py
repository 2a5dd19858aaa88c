"""Use a framework's private names so that one which has gone costs one feature, with a reason."""

import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NamedTuple, ParamSpec

from stormlog._base.lazy import loaded
from stormlog._model.error_text import harmless_description
from stormlog._model.events import Unmeasured
from stormlog._model.interfaces import Collector, Sink
from stormlog._plugins.kit.resets import read_marks
from stormlog._process.signal_handlers import is_from_signal_handler

_Parameters = ParamSpec("_Parameters")
_READS_FIRST = "_stormlog_reads_first"


def _lose(sink: Sink, what: str, why: str) -> None:
    sink.declare(Unmeasured(what=what, reason=f"this version is not as Stormlog expects: {why}"))


def needed_for(what: str) -> Callable[[Callable[_Parameters, Any]], Callable[_Parameters, Any]]:
    """For a collector's method. If a name, key or signature has changed, it gives `{}`."""

    def decorate(method: Callable[_Parameters, Any]) -> Callable[_Parameters, Any]:
        @functools.wraps(method)
        def attempt(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except (AttributeError, KeyError, TypeError) as error:
                if is_from_signal_handler(error):
                    raise
                _lose(args[0].sink, what, harmless_description(error))
                return {}

        return attempt

    return decorate


def when_imported(
    sink: Sink, module: str, callback: Callable[[ModuleType], object], what: str
) -> None:
    """As `sink.when_imported`, which would wait in silence for a module that has been renamed."""
    top, *folders, name = module.split(".")

    def check(package: ModuleType) -> None:
        # The job may have a file of its own with the package's name.
        roots = getattr(package, "__path__", None)
        if roots and module not in sys.modules:
            places = [os.path.join(root, *folders) for root in roots]
            if not PathFinder.find_spec(name, places):
                _lose(sink, what, f"there is no module {module}")

    sink.when_imported(module, callback)
    sink.when_imported(top, check)


def read_before_reset(
    owner: object, name: str, shield: Callable[[Any], Any] = lambda read: read
) -> Any:
    """Have the marks read before this function resets them. Returns the wrapper, if it is new.

    It stays for good, since the readers come and go in any order.
    """
    reset, read = getattr(owner, name, None), shield(read_marks)
    if reset is None or hasattr(reset, _READS_FIRST):
        return None

    def read_and_reset(*args: Any, **kwargs: Any) -> Any:
        read()
        return reset(*args, **kwargs)

    setattr(read_and_reset, _READS_FIRST, True)
    setattr(owner, name, read_and_reset)
    return read_and_reset


class Internal(NamedTuple):
    """A class that an inspector knows by its private name."""

    module: str
    name: str
    needed_for: str

    def find(self) -> Any:
        """None until the job has imported it."""
        return loaded(self.module, self.name)


class Expected(Collector):
    """Says which are missing, since their instances would only pass for ordinary objects."""

    def __init__(self, *internals: Internal) -> None:
        self._internals = internals

    def start(self) -> None:
        for internal in self._internals:
            check = functools.partial(self._check, internal)
            when_imported(self.sink, internal.module, check, internal.needed_for)

    def _check(self, internal: Internal, module: ModuleType) -> None:
        if internal.find() is None:
            _lose(self.sink, internal.needed_for, f"{internal.module} has no {internal.name}")
