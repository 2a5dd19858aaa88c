"""Learn when the job imports a module, without importing it or appearing in its tracebacks."""

import sys
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stormlog._isolation import ask_other_finders
from stormlog._process.stacks import callers
from stormlog._process.threads import asking_the_main_thread, own_threads

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    """`callback` must not raise: it runs inside the job's import statement."""
    _waiting.setdefault(name, []).append(callback)
    _notify(name)
    if name in _waiting and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def forget(name: str, callback: Callable[[ModuleType], object]) -> None:
    # The name stays, as another thread may be adding to its list.
    with suppress(KeyError, ValueError):
        _waiting[name].remove(callback)


def catch_up() -> None:
    """Call back for modules that were there already, or got past the finder as lazy loaders' do."""
    if get_ident() not in own_threads:
        for name in list(_waiting):
            _notify(name)
    elif any(_imported(name) is not None for name in list(_waiting)):
        _main_thread.ask()


class _MainThread:
    _is_asked = False

    def ask(self) -> None:
        if not self._is_asked:
            self._is_asked = True
            if asking_the_main_thread(self)():
                self._is_asked = False

    def __bool__(self) -> bool:
        self._is_asked = False
        catch_up()
        return False


_main_thread = _MainThread()


def _imported(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    # A lazy module has a class of its own, and would be loaded by any look at it.
    if module is None or type(module).__name__ == "_LazyModule":
        return None
    if getattr(getattr(module, "__spec__", None), "_initializing", False):
        return None
    # Only an import statement sets that flag. A module that is loaded otherwise may not have begun,
    # or this thread may be in the midst of it.
    names = getattr(module, "__dict__", {})
    if str(names.get("__file__")).endswith(".py") and "__builtins__" not in names:
        return None
    for frame in callers(sys._getframe(1)) if name != "__main__" else ():
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == name:
            return None
    return module


def _notify(name: str) -> None:
    if get_ident() not in own_threads and (module := _imported(name)) is not None:
        for callback in _waiting.pop(name, ()):
            callback(module)


class _WatchedSpec(ModuleSpec):
    """importlib clears `_initializing` as soon as the module has run."""

    def __setattr__(self, attribute: str, value: Any) -> None:
        super().__setattr__(attribute, value)
        if attribute == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            _notify(self.name)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = ask_other_finders(cls, name, path) if name in _waiting else None
        if type(spec) is ModuleSpec:
            spec.__class__ = _WatchedSpec
        return spec
