"""Find asyncio's tasks that pile up, and give each kind a name of its own.

The event loop leads to them too, but by ways that tell the user nothing.
"""

import types
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stormlog._base.lazy import loaded
from stormlog._census import unreachable
from stormlog._census.layouts import Variable, scope_of
from stormlog._model.recording import grouped
from stormlog._model.records import Location
from stormlog._model.source import is_user_file, locate
from stormlog._process.originals import os

_LEAST_TASKS = 8
_IN_ASYNCIO = f"{os.sep}asyncio{os.sep}"


class Tasks(NamedTuple):
    """Those that wait inside one function."""

    name: Variable
    code: types.CodeType
    coroutines: list[Any]
    tasks: list[Any]
    waits_at: Location


def waiting_tasks(running: Sequence[types.FrameType]) -> Iterator[Tasks]:
    cls = loaded("_asyncio", "Task")
    # Many libraries import asyncio, and to list every object would slow each census down.
    if not (cls and any(_IN_ASYNCIO in frame.f_code.co_filename for frame in running)):
        return
    waiting = [(task, calls) for task in unreachable.instances(cls) if (calls := _calls(cls, task))]
    for code, alike in grouped(waiting, lambda each: each[1][0].f_code).items():
        if len(alike) >= _LEAST_TASKS:
            places = Counter((c[-1].f_code.co_filename, c[-1].f_lineno) for _, c in alike)
            tasks = [task for task, _ in alike]
            name = Variable(f"tasks in {scope_of(code)}", "", is_user_file(code.co_filename))
            waits_at = locate(*places.most_common(1)[0][0])
            yield Tasks(name, code, list(map(cls.get_coro, tasks)), tasks, waits_at)


def _calls(cls: Any, task: Any) -> list[types.FrameType]:
    """The user's, or else the libraries', outermost first. A task that has ended has none."""
    frames, coroutine = [], cls.get_coro(task)
    while type(coroutine) is types.CoroutineType and coroutine.cr_frame:
        frames.append(coroutine.cr_frame)
        coroutine = coroutine.cr_await
    users = [frame for frame in frames if is_user_file(frame.f_code.co_filename)]
    return users or [f for f in frames if _IN_ASYNCIO not in f.f_code.co_filename] or frames
