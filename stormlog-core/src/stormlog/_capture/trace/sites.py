"""Find the call stack that is making memory just now."""

import sys
from collections.abc import Sequence
from itertools import islice, takewhile
from operator import attrgetter
from types import CodeType

import attrs

from stormlog._model.origins.calls import Frame
from stormlog._model.origins.packages import package_of
from stormlog._model.origins.stacks import BASELINE, is_importing, made_by
from stormlog._model.peak import PeakPart
from stormlog._model.source import is_own_file, is_user_file
from stormlog._process.host.activity import ThreadActivity
from stormlog._process.stacks import instructions_of

_MOST_STACKS = 4096
_name = attrgetter("co_name")

Stack = tuple[list[CodeType], list[int]]


@attrs.define(eq=False)
class Site:
    """Stacks that are described alike. It is compared by identity, which is quick."""

    part: PeakPart


IMPORTS = Site(BASELINE)
UNKNOWN = Site(PeakPart())


class Sites:
    def __init__(self, main_thread: int) -> None:
        self._main_thread = main_thread
        self._activity = ThreadActivity(main_thread)
        self._last = self._main_thread, 0
        # By a hash, since code must be free to die.
        self._by_stack: dict[int, Site] = {}
        self._by_part: dict[PeakPart, Site] = {}

    def running(self, rise_bytes: int) -> Site:
        """What native threads do is the main thread's, which has started it or waits for it."""
        thread = self._activity.busiest(rise_bytes)
        codes, offsets = instructions_of(thread or self._main_thread)
        if not codes:  # it has ended
            thread, (codes, offsets) = self._main_thread, instructions_of(self._main_thread)
        self._last = thread or self._main_thread, _key(codes, offsets)
        is_helper = thread not in (None, self._main_thread)
        if is_helper and not any(is_user_file(code.co_filename) for code in codes):
            outer = instructions_of(self._main_thread)
            codes, offsets = codes + outer[0], offsets + outer[1]
        return self.of((codes, offsets), by_native_threads=thread is None)

    def is_still_running(self) -> bool:
        """Whether the last `running` site's thread is where it was."""
        return _key(*instructions_of(self._last[0])) == self._last[1]

    def of(self, stack: Stack, *, by_native_threads: bool = False) -> Site:
        codes, offsets = stack
        key = _key(codes, offsets) + by_native_threads
        if (site := self._by_stack.get(key)) is None:
            if is_importing(code.co_filename for code in codes):
                return IMPORTS
            if len(self._by_stack) >= _MOST_STACKS:
                self._by_stack, self._by_part = {}, {}
            part = made_by(_before_our_own_work(_frames(codes, offsets)))
            part = attrs.evolve(part, sampled=True, by_native_threads=by_native_threads)
            site = self._by_stack[key] = self._by_part.setdefault(part, Site(part))
        return site


def _before_our_own_work(frames: list[Frame]) -> list[Frame]:
    """What the job has called us for did not make the rise, nor did a notebook's shell."""
    inner = takewhile(
        lambda f: is_own_file(f.file) or not (is_user_file(f.file) or package_of(f.file)), frames
    )
    if not (ours := [index for index, frame in enumerate(inner) if is_own_file(frame.file)]):
        return frames
    return frames[ours[-1] :] if any(is_user_file(frame.file) for frame in frames) else []


def _key(codes: Sequence[CodeType], offsets: Sequence[int]) -> int:
    return hash((*map(id, codes), *map(_name, codes), *offsets))


def _frames(codes: Sequence[CodeType], offsets: Sequence[int]) -> list[Frame]:
    return [_frame(code, max(offset, 0)) for code, offset in zip(codes, offsets, strict=True)]


def _frame(code: CodeType, offset: int) -> Frame:
    if sys.version_info < (3, 11):
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        return Frame(code.co_filename, next(lines, None) or code.co_firstlineno, code.co_name)
    span = next(islice(code.co_positions(), offset // 2, None), (None,))
    line = span[0] or code.co_firstlineno
    return Frame(code.co_filename, line, code.co_name, None if None in span else span)  # type: ignore[arg-type]
