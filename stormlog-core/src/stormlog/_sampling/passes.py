"""Notice that the job is still inside one pass through a model, however long that takes.

What a pass allocates is its working memory, so only the levels between passes make a trend. A hook
on the model would make a compiler compile it again, so passes are read from the threads' stacks.
"""

import re
import sys
from collections import deque
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from types import CodeType, FrameType

from stormlog._base.text import MIB
from stormlog._process.originals import time
from stormlog._process.stacks import calling, following, uninterrupted

_BY_CONVENTION = re.compile(
    r"_?(forward|backward)(_pass)?|(train|training|eval|validation|test|predict)_step"
)
_INSTALLED = re.compile(r".*(?:site|dist)-packages/(.*)")
_GENERATES = re.compile(r"_?(generate|sample|(greedy_|beam_)?(decode|search))")
_OF_ONE_SEQUENCE = re.compile(r"max_\w*(tokens|len|length)|past(_key_values)?|(kv_)?caches?")
_LEAST_RISE_BYTES = MIB
_MOST_FUNCTIONS = 4096

_Function = tuple[str, int, str]
_function = attrgetter("co_filename", "co_firstlineno", "co_name")


def is_pass(code: CodeType, patterns: Collection[str]) -> bool:
    """`patterns` are the collectors' `pass_functions`."""
    name, installed = code.co_name, _INSTALLED.match(code.co_filename.replace("\\", "/"))
    if installed and any(fnmatchcase(f"{installed[1]}:{name}", each) for each in patterns):
        return True
    if _GENERATES.fullmatch(name):
        # One that calls another of its kind is the loop over the prompts.
        is_loop = "generate" in code.co_names
        return not is_loop and any(map(_OF_ONE_SEQUENCE.fullmatch, code.co_varnames))
    return bool(_BY_CONVENTION.fullmatch(name))


class _Mark:
    """Tells a call from the next, whose frame may well have the same address.

    It stands in the frame's `f_trace`, which Python ignores unless the job sets a trace function.
    """

    def __init__(self) -> None:
        self.made_s = time.monotonic()

    def __call__(self, *event: object) -> None:
        pass


class Passes:
    def __init__(self, patterns: Collection[str] = ()) -> None:
        self._patterns = patterns
        # Not by the code itself, which must be free to die, with what was compiled from it.
        self._known: set[_Function] = set()
        self._passes: set[_Function] = set()
        self._mark: _Mark | None = None
        self._began_s = self._low_bytes = 0.0
        self._steps = 0

    def age_s(self, now_s: float, used_bytes: float, steps: int) -> float:
        """For how long one pass has been seen to run, with no step counted meanwhile."""
        self._low_bytes = min(self._low_bytes, used_bytes)
        if self._mark is None and used_bytes < self._low_bytes + _LEAST_RISE_BYTES:
            return 0.0
        mark = self._oldest_mark()
        if mark is None or mark is not self._mark or steps != self._steps:
            self._began_s = now_s
        self._mark, self._low_bytes, self._steps = mark, used_bytes, steps
        return now_s - self._began_s

    def _oldest_mark(self) -> _Mark | None:
        if len(self._known) > _MOST_FUNCTIONS:
            self._known, self._passes = set(), set()
        codes, traces = _mark_calls(self._passes)
        new = {key: code for code in codes if (key := _function(code)) not in self._known}
        self._known.update(new)
        if found := {key for key, code in new.items() if is_pass(code, self._patterns)}:
            self._passes |= found
            _, traces = _mark_calls(self._passes)
        marks = [trace for trace in traces if type(trace) is _Mark]
        return min(marks, key=lambda mark: mark.made_s, default=None)


def _mark_calls(functions: set[_Function]) -> tuple[list[CodeType], list[object]]:
    """Mark the running calls of `functions`. Returns all running code, and those calls' marks."""
    frames: list[FrameType] = []
    calls: list[FrameType] = []
    codes: list[CodeType] = []
    traces: list[object] = []
    innermost = chain.from_iterable(map(dict.values, calling([sys._current_frames])))
    is_wanted = map(functions.__contains__, map(_function, codes))
    # A debugger's or a coverage tool's frames are left alone.
    unmarked = compress(calls, map(is_, repeat(None), map(attrgetter("f_trace"), calls)))
    work: list[Callable[[], object]] = [
        partial(frames.extend, innermost),
        following("f_back", frames),
        partial(codes.extend, map(attrgetter("f_code"), frames)),
        partial(calls.extend, compress(frames, is_wanted)),
        partial(deque, map(setattr, unmarked, repeat("f_trace"), repeat(_Mark())), 0),
        partial(traces.extend, map(attrgetter("f_trace"), calls)),
    ]
    uninterrupted(work, calls, frames)
    return codes, traces
