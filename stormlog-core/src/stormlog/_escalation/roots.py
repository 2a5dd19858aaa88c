"""Where a walk starts: the names that the user gave, and then the libraries'."""

import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from stormlog._escalation.layouts import Table, Variable, frame_table, globals_of
from stormlog._inspectors import current_frames
from stormlog._source import is_own_file, is_user_file
from stormlog._threads import own_threads

# A namespace, as a module's dict or a frame, with its variables.
Root = tuple[object, Table]


class Roots:
    def __init__(self, unwound: Sequence[types.FrameType] = ()) -> None:
        # The frames of an exception's traceback, which no longer run.
        self._unwound = unwound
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
        return list(dict.fromkeys([*running_frames(), *self._unwound]))

    def of_the_user(self) -> Iterator[Root]:
        mine = [frame for frame in self._frames() if is_user_file(frame.f_code.co_filename)]
        # Code run by `exec` or `runpy` has globals that belong to no module.
        spaces = {id(frame.f_globals): frame.f_globals for frame in mine}
        for name in sorted(self.user_modules, key=lambda name: (name != "__main__", name)):
            spaces[id(self.namespaces[name])] = self.namespaces[name]
        for namespace in spaces.values():
            yield namespace, _globals_table(namespace, is_users=True)
        for frame in mine:
            yield frame, frame_table(frame)
        # In a notebook or a debugger, the last error keeps the variables of the call that failed.
        yield vars(sys), (Variable, ["sys.last_value"], [vars(sys).get("last_value")])

    def of_library_frames(self) -> Iterator[Root]:
        for frame in self._frames():
            if not is_user_file(frame.f_code.co_filename):
                yield frame, frame_table(frame)

    def of_library_modules(self) -> Iterator[Root]:
        for name, namespace in self.namespaces.items():
            if name not in self.user_modules and name.partition(".")[0] != "stormlog":
                yield namespace, _globals_table(namespace, is_users=False)


def running_frames() -> list[types.FrameType]:
    """The job's frames, each thread's outermost first, since those names last longest."""
    found = []
    for thread, innermost in current_frames().items():
        frame: types.FrameType | None = innermost
        while frame is not None and thread not in own_threads:
            if not is_own_file(frame.f_code.co_filename):
                found.append(frame)
            frame = frame.f_back
    # One of them is this function's own frame, which would be a cycle.
    del innermost
    return found[::-1]


def _globals_table(namespace: dict[str, Any], *, is_users: bool) -> Table:
    module = dict.get(namespace, "__name__")
    main = type(module) is not str or module in ("__main__", "__mp_main__")
    prefix = "" if main else f"{module}."
    names = [name for name in list(namespace) if type(name) is str and name[:2] != "__"]
    if "Out" in names:
        # A notebook gives each result a name of its own too, such as `_7`.
        names = [name for name in names if not name.removeprefix("_").isdecimal() and name != "_"]
    # Of two names for one object, such as a notebook's `Out` and `_oh`, the public one comes first.
    names.sort(key=lambda name: name[:1] == "_")
    values = [dict.get(namespace, name) for name in names]
    return (lambda name: Variable(prefix + name, "", is_users)), names, values
