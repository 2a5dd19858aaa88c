"""Where a walk starts: the names that the user gave, and then the libraries'."""

import re
import sys
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from stormlog._census.layouts import Table, Variable, frame_table, globals_of
from stormlog._model.source import ipython, is_own_file, is_user_file
from stormlog._process.stacks import callers, current_frames
from stormlog._process.threads import own_threads

# A namespace, as a module's dict or a frame, with its variables.
Root = tuple[object, Table]

# What a notebook keeps of its cells' results, and how it is told from the user's variables.
RESULTS = Variable("Out")
A_RESULT = " (a cell's result)"
LAST_RESULTS = ("_", "__", "___")
RESULT_NAME = re.compile(r"_{1,3}|_\d+")
# A recursion has thousands. The walk reaches the others through the error itself.
_MOST_FAILED_FRAMES = 200


class Roots:
    def __init__(self, unwound: Sequence[types.FrameType] = ()) -> None:
        # The frames of an exception's traceback, which no longer run.
        self._unwound = unwound
        # The ids of frames whose variables are to be reached in another way.
        self.set_aside: set[int] = set()
        # Every module's globals, by the module's name. Walks enter them here or not at all.
        self.namespaces: dict[str, dict[str, Any]] = {
            name: globals_of(module)
            for name, module in sys.modules.copy().items()
            if type(name) is str and issubclass(type(module), types.ModuleType)
        }
        self.user_modules = {name for name in self.namespaces if self._is_users(name)}

    def _is_users(self, name: str) -> bool:
        file = self.namespaces[name].get("__file__")
        if type(file) is not str:
            return name == "__main__"
        return file.endswith(".py") and is_user_file(file)

    def _frames(self) -> list[types.FrameType]:
        frames = dict.fromkeys([*running_frames(), *self._unwound])
        return [frame for frame in frames if id(frame) not in self.set_aside]

    def frames_of_the_user(self) -> list[types.FrameType]:
        return [frame for frame in self._frames() if is_user_file(frame.f_code.co_filename)]

    def _user_namespaces(self, frames: list[types.FrameType]) -> list[dict[str, Any]]:
        # Code run by `exec` or `runpy` has globals that belong to no module.
        spaces = [f.f_globals for f in frames if is_user_file(f.f_code.co_filename)]
        for name in sorted(self.user_modules, key=lambda name: (name != "__main__", name)):
            spaces.append(self.namespaces[name])
        if shell := ipython():
            # While `%run` runs a script, the notebook's is no module's either.
            spaces.append(shell.user_ns)
        return list({id(namespace): namespace for namespace in spaces}.values())

    def of_the_user(self) -> Iterator[Root]:
        if shell := ipython():
            # These lead to all that the notebook keeps, by ways that would tell the user nothing.
            for part in (shell, vars(shell).get("displayhook")):
                yield part, (Variable, (), ())
        mine = self.frames_of_the_user()
        for namespace in self._user_namespaces(mine):
            yield namespace, _globals_table(namespace, is_users=True)
        for frame in mine:
            yield frame, frame_table(frame)

    def of_library_frames(self) -> Iterator[Root]:
        """The interpreter's leftovers too, which get only what no name of the user's leads to."""
        frames = self._frames()
        for namespace in self._user_namespaces(frames):
            yield from _of_results(namespace)
        yield from _of_the_last_error(frames)
        for frame in frames:
            if not is_user_file(frame.f_code.co_filename):
                yield frame, frame_table(frame)

    def of_library_modules(self) -> Iterator[Root]:
        for name, namespace in self.namespaces.items():
            if name not in self.user_modules and name.partition(".")[0] != "stormlog":
                yield namespace, _globals_table(namespace, is_users=False)


def running_frames() -> list[types.FrameType]:
    """The job's frames, each thread's outermost first, since those names last longest."""
    found: list[types.FrameType] = []
    for thread, innermost in current_frames().items():
        if thread not in own_threads:
            found += (f for f in callers(innermost) if not is_own_file(f.f_code.co_filename))
    # One of them is this function's own frame, which would be a cycle.
    del innermost
    return found[::-1]


def _globals_table(namespace: dict[str, Any], *, is_users: bool) -> Table:
    module = dict.get(namespace, "__name__")
    main = type(module) is not str or module in ("__main__", "__mp_main__")
    prefix = "" if main else f"{module}."
    names = [name for name in list(namespace) if type(name) is str and name[:2] != "__"]
    if "_oh" in names:
        results = result_names(namespace)
        # Here the underscores are variables like any other, once the user has assigned to them.
        names += [name for name in LAST_RESULTS[1:] if name in namespace]
        names = [name for name in names if name not in results]
    # Of two names for one object, the public one comes first.
    names.sort(key=lambda name: name[:1] == "_")
    values = [dict.get(namespace, name) for name in names]
    return (lambda name: Variable(prefix + name, "", is_users)), names, values


def result_names(namespace: dict[str, Any]) -> set[str]:
    """The names that IPython has given to results, and that the user has not bound again."""
    cache = dict.get(namespace, "_oh")
    if type(cache) is not dict:
        return set()
    shell, cached = ipython(), set(map(id, list(cache.values())))

    def is_ipythons(name: str, value: object) -> bool:
        if name in ("Out", "_oh"):
            return value is cache
        if not RESULT_NAME.fullmatch(name):
            return False
        if shell is None:
            return id(value) in cached
        copies = (shell.user_ns_hidden, vars(shell.displayhook))
        return any(name in copy and copy[name] is value for copy in copies)

    return {n for n, v in list(dict.items(namespace)) if type(n) is str and is_ipythons(n, v)}


def _of_results(namespace: dict[str, Any]) -> Iterator[Root]:
    if type(cache := dict.get(namespace, "_oh")) is not dict:
        return
    yield namespace, (Variable, [RESULTS.name], [cache])
    cached = set(map(id, list(cache.values())))
    # After `del Out[3]` and `del _3`, IPython still has copies that no name shows.
    copies = [shell.user_ns_hidden, vars(shell.displayhook)] if (shell := ipython()) else []
    for copy in (namespace, *copies):
        kept = {
            name: value
            for name, value in list(dict.items(copy))
            if type(name) is str and RESULT_NAME.fullmatch(name) and id(value) not in cached
        }
        yield namespace, (lambda name: Variable(name, A_RESULT), kept, kept.values())


def last_errors() -> dict[str, object]:
    """Where the interpreter keeps the last uncaught error or its traceback, for a debugger."""
    kept = {f"sys.{n}": vars(sys).get(n) for n in ("last_value", "last_exc", "last_traceback")}
    if shell := ipython():
        kept["get_ipython().InteractiveTB.tb"] = getattr(shell.InteractiveTB, "tb", None)
        error = getattr(shell.last_execution_result, "error_in_exec", None)
        kept["get_ipython().last_execution_result.error_in_exec"] = error
    return kept


def failed_frames(kept: object) -> list[types.FrameType]:
    """Those of a traceback, or of an error and the errors behind it. Outermost first."""
    frames, waiting, seen = [], [kept], set()
    while waiting:
        if id(link := waiting.pop()) in seen:
            continue
        seen.add(id(link))
        if type(link) is types.TracebackType:
            frames.append(link.tb_frame)
            waiting.append(link.tb_next)
        elif issubclass(type(link), BaseException):
            parts = ("__context__", "__cause__", "__traceback__")
            waiting += (vars(BaseException)[part].__get__(link) for part in parts)
    return frames


def _of_the_last_error(known: Collection[types.FrameType]) -> Iterator[Root]:
    """It keeps the variables of every call that failed."""
    for way, kept in last_errors().items():
        frames = [frame for frame in failed_frames(kept) if frame not in known]
        frames.sort(key=lambda frame: not is_user_file(frame.f_code.co_filename))
        for frame in frames[:_MOST_FAILED_FRAMES]:
            yield frame, _through(way, frame_table(frame))
        yield vars(sys), (Variable, [way], [kept])


def _through(way: str, table: Table) -> Table:
    spell, names, values = table

    def spell_with_way(name: str) -> Variable:
        variable = spell(name)
        assert isinstance(variable, Variable)
        return variable._replace(scope=f"{variable.scope}, through {way}")

    return spell_with_way, names, values
