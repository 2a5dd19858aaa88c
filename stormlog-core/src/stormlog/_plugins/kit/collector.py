"""Read a framework's private names, so that one which has gone costs one feature, with a reason."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from stormlog._base.lazy import loaded
from stormlog._model.error_text import harmless_description
from stormlog._model.events import Unmeasured
from stormlog._model.interfaces import Collector, Readings, Sink
from stormlog._plugins.kit.patching import patched
from stormlog._process.signal_handlers import contained

# What a changed name, key or signature raises.
_CHANGED = (AttributeError, KeyError, TypeError)


class FrameworkCollector(Collector):
    """Waits for the job to import `module_name`. Override `attach`, `read` and `is_started`.

    If they meet a name that this version of the framework lacks, the report says that `measures`
    was not measured.
    """

    module_name: str
    # As in "Not measured: Acme's memory".
    measures: str
    # Set once `attach` has returned. Set it to None, and `read` is no longer called.
    module: Any = None
    # Closed when the recording stops.
    undo: ExitStack

    def attach(self, module: Any) -> None:
        """Runs on the job's thread, as it finishes importing the module."""

    def read(self, module: Any) -> Readings | None:
        """Take one sample."""

    def is_started(self, module: Any) -> bool:
        """Whether there is a device or a rank, which a fork inherits and must leave alone."""
        return False

    def needed_for(self, what: str) -> contained:
        """A `with` block that a missing name ends early. `what` is then reported as unmeasured."""
        return contained(
            lambda error: _report(self.sink, what, harmless_description(error)), _CHANGED
        )

    def when_imported(self, name: str, callback: Callable[[Any], object], what: str) -> None:
        """As `sink.when_imported`, but `what` is reported if the module or a name has gone."""
        _when_imported(self.sink, name, self.needed_for(what).wrap(callback), what)

    def guard(self, callback: Callable[..., object]) -> Callable[..., None]:
        """As `sink.guard`, but a missing name is reported as it is in `read`."""
        return self.sink.guard(self._measuring.wrap(callback))

    def patch(self, owner: object, name: str, replacement: object) -> None:
        """Replace an attribute until the recording stops."""
        self.undo.enter_context(patched(owner, name, replacement))

    def start(self) -> None:
        self.undo, self._measuring = ExitStack(), self.needed_for(self.measures)
        cls, base = type(self), FrameworkCollector
        if cls.read is base.read and cls.sample is base.sample:
            self.every_s = math.inf
        self.when_imported(self.module_name, self._attach, self.measures)

    def _attach(self, module: ModuleType) -> None:
        self.attach(module)
        self.module = module

    def sample(self) -> Readings:
        if (module := self.module) is not None:
            with self._measuring:
                return self.read(module) or {}
        return {}

    def forked(self) -> None:
        with self._measuring:
            if self.module is not None and self.is_started(self.module):
                self.module = None

    def stop(self) -> None:
        with self._measuring:
            self.undo.close()


class PrivateClass(NamedTuple):
    """A class that an inspector knows by its private name."""

    module: str
    name: str
    needed_for: str

    def find(self) -> Any:
        """None until the job has imported it."""
        return loaded(self.module, self.name)


class ClassCheck(Collector):
    """Reports the classes that are missing, whose instances would pass for ordinary objects."""

    def __init__(self, *classes: PrivateClass) -> None:
        self._classes = classes

    def start(self) -> None:
        for cls in self._classes:
            _when_imported(self.sink, cls.module, partial(self._check, cls), cls.needed_for)

    def _check(self, cls: PrivateClass, module: ModuleType) -> None:
        if cls.find() is None:
            _report(self.sink, cls.needed_for, f"{cls.module} has no {cls.name}")


def _when_imported(sink: Sink, module: str, callback: Callable[[Any], object], what: str) -> None:
    """`sink.when_imported` alone would wait in silence for a module that has been renamed."""
    top, *path = module.split(".")

    def check(package: ModuleType) -> None:
        # The job may have a file of its own with the package's name.
        roots = getattr(package, "__path__", None)
        if roots and module not in sys.modules:
            places = [os.path.join(root, *path[:-1]) for root in roots]
            if not PathFinder.find_spec(path[-1], places):
                _report(sink, what, f"there is no module {module}")

    sink.when_imported(module, callback)
    if path:
        sink.when_imported(top, check)


def _report(sink: Sink, what: str, why: str) -> None:
    sink.declare(Unmeasured(what=what, reason=f"this version is not as Stormlog expects: {why}"))
