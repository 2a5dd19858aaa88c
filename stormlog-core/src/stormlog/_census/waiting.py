"""Find the tasks and the threads that pile up, and give each kind a name of its own.

Otherwise the event loop would be blamed for tasks, and each thread would hold too little to matter.
"""

import types
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stormlog._base.lazy import loaded
from stormlog._census import frames, unreachable
from stormlog._census.layouts import Variable, scope_of
from stormlog._census.roots import running_frames
from stormlog._model.origins.packages import package_of
from stormlog._model.recording import grouped
from stormlog._model.records import Location
from stormlog._model.source import is_user_file, locate
from stormlog._process.originals import os
from stormlog._process.stacks import callers, current_frames

PLURALS = _TASKS, _THREADS = "tasks", "threads"

# Few pools have more threads, and their variables are better named one by one.
_LEAST_TASKS, _LEAST_THREADS = 8, 33
_IN_ASYNCIO = f"{os.sep}asyncio{os.sep}"

_Calls = Sequence[types.FrameType]


class Waiting(NamedTuple):
    """Those that wait inside one function."""

    name: Variable
    # One for each: a task's coroutine, or the values of a thread's variables.
    items: list[Any]
    # What would otherwise lead to the items: the tasks, or the threads' frames.
    owners: list[Any]
    # An object that each of them refers to.
    shared: object
    waits_at: Location


def waiting_in_the_job() -> Iterator[Waiting]:
    yield from _tasks()
    yield from _threads()


def _tasks() -> Iterator[Waiting]:
    cls, files = (
        loaded("_asyncio", "Task"),
        [frame.f_code.co_filename for frame in running_frames()],
    )
    # Many libraries import asyncio, and to list every object would slow each census down.
    if not (cls and any(_IN_ASYNCIO in file for file in files)):
        return
    stacks = ((task, _telling(_awaited(cls.get_coro(task)))) for task in unreachable.instances(cls))
    for code, tasks, name, waits_at in _kinds(_TASKS, stacks, _LEAST_TASKS):
        yield Waiting(name, list(map(cls.get_coro, tasks)), tasks, code, waits_at)


def _threads() -> Iterator[Waiting]:
    known = loaded("threading", "_active") or {}
    if len(known) < _LEAST_THREADS:
        return
    innermost = current_frames()
    calls = {key: [*callers(innermost.get(key))][::-1] for key in known.copy()}
    # One of them may be this function's own frame, which would be a cycle.
    innermost.clear()
    stacks = ((key, _telling(each)) for key, each in calls.items())
    for _, keys, name, waits_at in _kinds(_THREADS, stacks, _LEAST_THREADS):
        items = [[v for frame in calls[k] for v in frames.variables(frame).values()] for k in keys]
        # The oldest keeps its variables' names, for what all of them share.
        owners = [frame for key in keys[1:] for frame in calls[key]]
        yield Waiting(name, items, owners, type(known[keys[-1]]), waits_at)
    calls.clear()


def _kinds(
    plural: str, stacks: Iterator[tuple[Any, _Calls]], least: int
) -> Iterator[tuple[types.CodeType, list[Any], Variable, Location]]:
    by_code = grouped((each for each in stacks if each[1]), lambda each: each[1][0].f_code)
    for code, alike in by_code.items():
        if len(alike) >= least:
            places = Counter((c[-1].f_code.co_filename, c[-1].f_lineno) for _, c in alike)
            name = Variable(plural, f" running {scope_of(code)}", is_user_file(code.co_filename))
            yield code, [one for one, _ in alike], name, locate(*places.most_common(1)[0][0])


def _awaited(coroutine: Any) -> _Calls:
    """A task that has ended has none."""
    found = []
    while type(coroutine) is types.CoroutineType and coroutine.cr_frame:
        found.append(coroutine.cr_frame)
        coroutine = coroutine.cr_await
    return found


def _telling(calls: _Calls) -> _Calls:
    """The user's, or else the libraries', outermost first. Or else Python's outermost."""
    users = [frame for frame in calls if is_user_file(frame.f_code.co_filename)]
    libraries = (frame for frame in calls if package_of(frame.f_code.co_filename))
    started = (frame for frame in calls if not _starts_a_thread(frame.f_code))
    return users or [*libraries] or [*started][:1] or calls[-1:]


def _starts_a_thread(code: types.CodeType) -> bool:
    """`Thread.run()` only calls the target, unlike the `run()` of a subclass."""
    return code.co_name.startswith("_bootstrap") or "_target" in code.co_names
