"""Stormlog and the job each get their own modules, though they share an interpreter.

- The import statements of our modules pass over the job's files, at any time and on any thread.
- What they load is kept out of `sys.modules`, so the job's imports search as they would alone.
- If such a search ends at a file that we have run, and so do those of all that the file imports,
  the job is given our module. So a module runs twice only where the two runs would differ.

This file is loaded first, and may import only what Python has loaded by itself.
"""

import builtins
import os
import sys
from _frozen_importlib import BuiltinImporter, FrozenImporter, ModuleSpec
from _frozen_importlib_external import PathFinder, SourceFileLoader
from _thread import RLock, get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from types import ModuleType
    from typing import Any

# NumPy and the frameworks cannot be loaded twice, so we use the job's.
_DEPENDENCIES = {
    *("attr", "attrs", "cattrs", "exceptiongroup", "pluggy", "psutil", "typing_extensions"),
    *("click", "memray", "rich", "tomli", "typer"),
}
# Up to Python 3.11, `copy` and `pickle` look for Jython's `org`.
_STANDARD = sys.stdlib_module_names | {"org"}
_OURS = _STANDARD | _DEPENDENCIES
# These import as Stormlog does, and the job is never given them. cattrs imports as it works, on our
# threads. On Python 3.10 it loads a backport, which rewrites tracebacks unless told not to.
_PRIVATE = {"stormlog", "cattrs", "exceptiongroup"}
# These work only while they are in `sys.modules`, so they stay if a plugin imports them.
_SOUGHT_BY_NAME = {"dataclasses", "threading", "typing", "warnings"}
# A window of allocations must be over before the job can use one of these.
UPSET_BY_MEMRAY = ("memray", "greenlet", "greenlet._greenlet", "_tracemalloc")
_NO_PATCH = "EXCEPTIONGROUP_NO_PATCH"
_LIBRARY = os.path.dirname(getattr(os, "__file__", ""))
_HOME = os.path.dirname(os.path.dirname(__file__))

# Where `stormlog attach` has its dependencies, which the job's Python may lack.
borrowed_path: list[str] = []

_own: "dict[str, ModuleType]" = {}
# Those that the job has not been given. One that it is about to be given is true.
_hidden: dict[str, bool] = {}
# What each imported as it ran, in order.
_needs: dict[str, dict[str, None]] = {}
_asking: set[tuple[object, str, int]] = set()
_has_job = True


def _top(name: str) -> str:
    return name.partition(".")[0]


def _spec_of(module: object) -> "ModuleSpec | None":
    try:
        # A lazy module would be loaded by any plainer look at it.
        return object.__getattribute__(module, "__spec__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def _is_same(one: "ModuleSpec | None", other: "ModuleSpec | None") -> bool:
    return bool(one and other and one.origin == other.origin)


def _is_own_thread() -> bool:
    return get_ident() in getattr(sys.modules.get("stormlog._process.threads"), "own_threads", ())


def _own_path(name: str) -> list[str]:
    """What stands before the standard library is the job's, unless Stormlog is installed there."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    start = path.index(_LIBRARY) if _LIBRARY in path else 0
    if name in _STANDARD:
        # Its native modules may come first, as they do on Windows.
        return path[start:] + [each for each in path if each.endswith(("DLLs", "lib-dynload"))]
    own = [_HOME, *path] if _HOME in path[:start] else path[start:] + path[:start]
    return borrowed_path + own


def dependency_folders() -> list[str]:
    """For another Python's `borrowed_path`."""
    specs = (PathFinder.find_spec(name, _own_path(name)) for name in sorted(_DEPENDENCIES))
    places = ((s.submodule_search_locations or [s.origin])[0] for s in specs if s and s.origin)
    return list(dict.fromkeys(os.path.dirname(str(place)) for place in places))


def ask_other_finders(
    asker: object, name: str, path: "Sequence[str] | None" = None, *, as_ours: bool = False
) -> "ModuleSpec | None":
    # Other finders delegate too, and would come back.
    if (question := (asker, name, get_ident())) in _asking:
        return None
    _asking.add(question)
    try:
        # Python's own come first for us, as any other would search the job's path.
        first: list[Any] = [BuiltinImporter, FrozenImporter, PathFinder] if as_ours else []
        for finder in first + [each for each in sys.meta_path if each not in first]:
            if finder is not asker and hasattr(finder, "find_spec"):
                places = _own_path(name) if as_ours and finder is PathFinder else path
                spec: ModuleSpec | None = finder.find_spec(name, places, None)
                if spec is not None:
                    return spec
        return None
    finally:
        _asking.discard(question)


def _is_the_jobs(top: str) -> bool:
    """Whether `sys.modules` has another module by this name than we use, or would load."""
    module = sys.modules.get(top)
    if (spec := _spec_of(module)) is None:
        return False
    if top not in _own:
        ours = ask_other_finders(_Finder, top, as_ours=True) if spec.has_location else spec
        if (ours or top in _STANDARD) and not _is_same(spec, ours):
            return True
        if not getattr(spec, "_initializing", False):
            _own[top] = sys.modules[top]
    return _own.get(top, module) is not module


def _take(modules: "Mapping[str, ModuleType]", name: str, fromlist: "Sequence[str]") -> "Any":
    """What `__import__` would return, if all that it needs is among `modules`."""
    module = modules.get(name)
    if module is None or getattr(_spec_of(module), "_initializing", False):
        return None
    if not fromlist:
        return modules.get(_top(name))
    return module if all(each in module.__dict__ for each in fromlist) else None


class _Loading:
    """While it lasts our modules are in `sys.modules`, as a module needs them to be as it runs."""

    def __init__(self) -> None:
        self.threads: list[int] = []
        # The job's other threads may go on importing, and must keep what they get.
        self._wanted_by_job: set[str] = set()
        self._plain_import = builtins.__import__
        builtins.__import__ = self._import  # type: ignore[assignment]
        self._the_jobs = set(filter(_is_the_jobs, _OURS.intersection(sys.modules.copy())))
        self._set_aside: dict[str, ModuleType] = {}
        self._known = set(_own)
        self._added: set[str] = set()
        self._enter([name for name in _own if _top(name) not in self._the_jobs])
        self._sets_variable = sys.version_info < (3, 11) and _NO_PATCH not in os.environ
        if self._sets_variable:
            os.environ[_NO_PATCH] = "1"

    def _enter(self, names: "Sequence[str]") -> None:
        missing = {name: _own[name] for name in names if name not in sys.modules}
        self._added.update(missing)
        sys.modules.update(missing)

    def _make_way(self, top: str) -> None:
        """Only once we import it, since the job's threads may look for theirs in `sys.modules`."""
        with _lock:
            if top in self._the_jobs:
                self._the_jobs.remove(top)
                names = [name for name in sys.modules.copy() if _top(name) == top]
                self._set_aside.update({name: sys.modules.pop(name) for name in names})
                self._enter([name for name in _own if _top(name) == top])

    def is_ours(self) -> bool:
        # Plugins are loaded on a thread of ours, for which the caller waits.
        return bool(self.threads) and (get_ident() in self.threads or _is_own_thread())

    def _note_need(self, name: str) -> None:
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        importer = frame.f_globals.get("__name__", "") if frame else "stormlog"
        if _top(importer) in _OURS:
            _needs.setdefault(importer, {})[name] = None
        elif name in _SOUGHT_BY_NAME and _top(importer) not in ("stormlog", "__main__"):
            self._wanted_by_job.add(name)

    def searched(self, name: str) -> None:
        if not self.is_ours():
            self._wanted_by_job.add(_top(name))
        elif _top(name) in _OURS:
            self._added.add(name)
            self._note_need(name)

    def _import(
        self,
        name: str,
        globals: "Any" = None,
        locals: "Any" = None,
        fromlist: "Sequence[str]" = (),
        level: int = 0,
    ) -> "Any":
        if not self.is_ours():
            with _lock:
                if self.threads and not level:
                    if module := _take(self._set_aside, name, fromlist):
                        return module
                    self._wanted_by_job.add(_top(name))
            return self._plain_import(name, globals, locals, fromlist, level)
        self._make_way(_top(globals["__name__"] if level else name))
        module = self._plain_import(name, globals, locals, fromlist, level)
        if name == "psutil" and name in self._added:
            _make_independent(sys.modules[name])
        name = module.__name__ if level else name
        if _top(name) in _OURS:
            for needed in (name, *(f"{name}.{each}" for each in fromlist or ())):
                if _spec_of(sys.modules.get(needed)):
                    _own.setdefault(needed, sys.modules[needed])
                    self._note_need(needed)
        return module

    def end(self) -> None:
        if self._sets_variable:
            os.environ.pop(_NO_PATCH, None)
        # A module may enter others by itself, as `typing` does `typing.io`.
        packages = {_top(name) for name in self._added}
        for name in [name for name in sys.modules.copy() if _top(name) in packages]:
            if name not in self._added and name.rpartition(".")[0] not in self._added:
                continue
            if name not in self._known and _top(name) not in _PRIVATE:
                _hidden[name] = False
            _own.setdefault(name, sys.modules[name])
            # A package that the job has is never without the parts that are its attributes.
            is_in_sight = _top(name) in self._wanted_by_job or _top(name) not in self._added
            if is_in_sight and _top(name) not in self._set_aside:
                _hidden.pop(name, None)
            else:
                del sys.modules[name]
        sys.modules.update(self._set_aside)
        if builtins.__import__ == self._import:
            builtins.__import__ = self._plain_import


def _make_independent(psutil: "Any") -> None:
    """It would look for itself in `sys.modules` at each reading."""
    if hasattr(getattr(psutil, "_psplatform", None), "get_procfs_path"):
        psutil._psplatform.get_procfs_path = lambda: psutil.PROCFS_PATH


_loading: "_Loading | None" = None
# Never held during an import, which may wait for a thread that wants it.
_lock = RLock()


class own_imports:
    """A block in which all imports are ours, also those of code that is not, such as a plugin's."""

    def __enter__(self) -> None:
        global _loading
        with _lock:
            if _has_job:
                _loading = _loading or _Loading()
                _loading.threads.append(get_ident())

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if _loading:
                _loading.threads.remove(get_ident())
                _end_if_left()


def _end_if_left() -> None:
    global _loading
    if _loading and not _loading.threads:
        ended, _loading = _loading, None
        ended.end()


def _forget_other_threads() -> None:
    global _lock
    _lock = RLock()
    if _loading:
        _loading.threads[:] = [thread for thread in _loading.threads if thread == get_ident()]
        _end_if_left()


def claim_process() -> None:
    """No job runs in this process, though its files may be on the path. All imports are ours."""
    global _has_job
    _has_job = False
    for name in list(_hidden):
        sys.modules.setdefault(name, _own[name])
    _hidden.clear()


def _own_import(
    name: str,
    globals: "Any" = None,
    locals: "Any" = None,
    fromlist: "Sequence[str]" = (),
    level: int = 0,
) -> "Any":
    # C code passes a list, and then looks for the module in `sys.modules`.
    if not _has_job or level or _top(name) not in _OURS or type(fromlist) is list:
        return builtins.__import__(name, globals, locals, fromlist, level)
    if name not in _own:
        _is_the_jobs(_top(name))
    if not (module := _take(_own, name, fromlist)):
        with own_imports():
            module = builtins.__import__(name, globals, locals, fromlist, level)
    # The job is importing a part of Stormlog as it would any library, and with it what that needs.
    if globals is locals and not (_loading or _is_own_thread()):
        for each in (name, *(f"{name}.{part}" for part in fromlist or ())):
            if each in _hidden and _can_give(each):
                builtins.__import__(each)
    return module


_BUILTINS = vars(builtins) | {"__import__": _own_import}


class _OwnLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> "Any":
        module: Any = type(sys)(spec.name)
        module.__builtins__ = _BUILTINS
        return module


class _ReusingLoader:
    """The loader of a module that has run already. It repeats the module's imports."""

    def __init__(self, module: "ModuleType") -> None:
        self._module, self._spec = module, module.__spec__

    def create_module(self, spec: ModuleSpec) -> "ModuleType":
        self._name = spec.name
        return self._module

    def exec_module(self, module: "ModuleType") -> None:
        module.__spec__ = self._spec
        _hidden.pop(self._name, None)
        parts = [name for name in _hidden if name.startswith(f"{self._name}.")]
        # Such as `typing.io`, which no file stands for.
        for name in parts:
            if getattr(_spec_of(_own[name]), "name", None) != name:
                sys.modules.setdefault(name, _own[name])
        for name in list(_needs.get(self._name, ())):
            if name in _hidden and name not in sys.modules:
                __import__(name)
        # `from package import part` finds these as attributes, and would not import them.
        for name in parts:
            sys.modules.setdefault(name, _own[name])
            _hidden.pop(name, None)


def _can_give(name: str) -> bool:
    """Whether importing this would run the very files that we ran, with the same modules."""
    names, waiting = set(), [name]
    while waiting:
        each = waiting.pop()
        if each in names or each not in _own:
            continue
        if each in sys.modules:
            if sys.modules[each] is not _own[each]:
                return False
            continue
        if each not in _hidden:
            return False
        if "." not in each and not _is_same(ask_other_finders(_Finder, each), _spec_of(_own[each])):
            return False
        names.add(each)
        waiting += [each.rpartition(".")[0], *_needs.get(each, ())]
    _hidden.update(dict.fromkeys(names, True))
    return True


def _is_importing() -> bool:
    """Whoever only asks for a spec, as `python -m` does, must get the file's own loader."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return bool(frame and frame.f_back.f_code.co_name == "_find_and_load_unlocked")


def _own_spec(name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
    spec = ask_other_finders(_Finder, name, path, as_ours=name in _OURS)
    if spec is None and name in _STANDARD and _is_importing():
        # Python would go on to search the job's folders.
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    if spec and spec.origin and _top(name) in _PRIVATE and type(spec.loader) is SourceFileLoader:
        spec.loader = _OwnLoader(name, spec.origin)
    return spec


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: object = None) -> "ModuleSpec | None":
        if (cls, name, get_ident()) in _asking:
            return None
        if name.startswith("stormlog."):
            return _own_spec(name, path)
        if name in (*UPSET_BY_MEMRAY, "threadpoolctl") and not _is_own_thread():
            getattr(sys.modules.get("stormlog._process.interpreter"), "end_profiling", bool)()
        if loading := _loading:
            loading.searched(name)
        if not _has_job or (loading and loading.is_ours()):
            return _own_spec(name, path) if _top(name) in _OURS else None
        if name in _hidden and _is_importing() and (_hidden.get(name) or _can_give(name)):
            return ModuleSpec(name, _ReusingLoader(_own[name]))  # type: ignore[arg-type]
        # A plugin may import late. That must not run the job's file.
        if name in _STANDARD and _is_own_thread():
            found = ask_other_finders(cls, name)
            if found and not _is_same(found, ask_other_finders(cls, name, as_ours=True)):
                raise ImportError(f"the job has a module of its own named {name}", name=name)
        return None


sys.meta_path.insert(0, _Finder)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
