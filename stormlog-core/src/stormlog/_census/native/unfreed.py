"""Trace allocations, and find the lines and libraries whose blocks outlive the window."""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import attrs

from stormlog._base.errors import StoppedError
from stormlog._census.native.pointers import Block, lost_among
from stormlog._census.native.symbols import NativeStacks, as_a_file
from stormlog._census.native.window import FULL_BYTES, may_trace_objects, memray, trace_allocations
from stormlog._census.safe_read import Rest
from stormlog._census.tracing import Shield
from stormlog._frozen import frozen
from stormlog._model.observations import Unfreed, UnfreedSite
from stormlog._model.origins.calls import Call, Frame
from stormlog._model.origins.packages import package_of
from stormlog._model.origins.stacks import made_by
from stormlog._model.recording import grouped
from stormlog._model.source import is_own_file, is_user_file
from stormlog._process.host.heap import unreadable_reason
from stormlog._process.host.pages import resident_bytes
from stormlog._process.libc import libc
from stormlog._process.originals import os

_LONGEST_READING_S, _LONGEST_POINTER_SEARCH_S = 120.0, 6.0
_MOST_STACKS, _MOST_SITES, _MOST_CALLS = 2000, 4, 12
# One block is a buffer, and no growth.
_LEAST_BLOCKS = 2
# A smaller block shares its pages with others.
_LARGE_BYTES = 16 * 1024
_M_PERTURB = -6


@attrs.define(eq=False)
class _Stack:
    """What one stack allocated and did not free."""

    record: Any
    # Those of the window's first half. The later ones may still be in use.
    kept: list[Block] = attrs.Factory(list)
    later: list[Block] = attrs.Factory(list)
    bytes: int = 0
    lost_bytes: int = 0


class AllocationTracer:
    def __init__(self, shield: Shield) -> None:
        self._shield, self._with_objects = shield, True

    def trace(self, seconds: float, rest: Rest) -> Unfreed:
        with_objects = self._with_objects and may_trace_objects()
        capture, span_s = trace_allocations(seconds, rest, self._shield, with_objects=with_objects)
        # If Python's objects have filled it, the next window gets further without them.
        self._with_objects = len(capture) < FULL_BYTES or not with_objects
        # Without them, a lost array would seem to be kept by the object that was lost with it.
        work = partial(_sites, capture, seeks_pointers=with_objects and not unreadable_reason())
        sites = frozen.in_a_copy(work, rest, _LONGEST_READING_S)
        system = os.uname()
        platform = f"Python {sys.version.split()[0]} on {system.sysname} {system.machine}"
        return Unfreed(span_s=round(span_s / 2, 3), sites=sites, platform=platform)


def _sites(capture: bytes, *, seeks_pointers: bool) -> tuple[UnfreedSite, ...]:
    # What memray's reader frees is overwritten, or it would point to every block.
    libc().mallopt(_M_PERTURB, 0xFF)
    stacks = [stack for stack in _stacks(capture) if len(stack.kept) >= _LEAST_BLOCKS]
    libc().mallopt(_M_PERTURB, 0)
    blocks = sorted(block for stack in stacks for block in (*stack.kept, *stack.later))
    lost = lost_among(blocks, _LONGEST_POINTER_SEARCH_S) if seeks_pointers else None
    for stack in stacks:
        for block in stack.kept:
            size = block.length if block.length < _LARGE_BYTES else resident_bytes(*block[:2])
            stack.bytes += size
            stack.lost_bytes += size if lost and block in lost else 0

    stacks.sort(key=lambda stack: -stack.bytes)
    by_line = grouped((stack for stack in stacks[:_MOST_STACKS] if stack.bytes), _line_of)
    largest = sorted(by_line.values(), key=_bytes, reverse=True)[:_MOST_SITES]
    # To read a framework's symbols takes seconds, which a trifle is not worth.
    named = [alike[0] for alike in largest if _bytes(alike) >= _bytes(largest[0]) / 10]
    natives = NativeStacks(capture, (stack.record for stack in named))
    sites = (
        _site(
            alike,
            list(natives.of(alike[0].record)) if alike[0] in named else [],
            knows_lost=lost is not None,
        )
        for alike in largest
    )
    return tuple(filter(None, sites))


def _stacks(capture: bytes) -> Iterable[_Stack]:
    kinds = memray().AllocatorType
    frees = {kinds.FREE, kinds.PYMALLOC_FREE, kinds.MUNMAP}
    of_objects = {kinds.PYMALLOC_MALLOC, kinds.PYMALLOC_CALLOC, kinds.PYMALLOC_REALLOC}
    # A key's hash is stored, and an address's would look like a pointer.
    live: dict[int, tuple[int, Any]] = {}
    count = 0
    try:
        for count, record in enumerate(
            memray().FileReader(as_a_file(capture)).get_allocation_records()
        ):
            if record.allocator in frees:
                live.pop(-record.address, None)
            elif record.size:
                live[-record.address] = count, record
    except OSError as error:
        raise StoppedError(f"memray could not read its trace ({error})") from None
    stacks: dict[tuple[int, int], _Stack] = {}
    for index, record in live.values():
        stack = stacks.setdefault((record.stack_id, record.native_stack_id), _Stack(record))
        block = Block(record.address, record.size, record.allocator in of_objects)
        (stack.kept if index < count / 2 else stack.later).append(block)
    return stacks.values()


def _bytes(stacks: list[_Stack]) -> int:
    return sum(stack.bytes for stack in stacks)


def _python_calls(stack: _Stack) -> list[Call]:
    return [(file, line, function) for function, file, line in stack.record.stack_trace()]


def _line_of(stack: _Stack) -> Call | None:
    return next((call for call in _python_calls(stack) if is_user_file(call[0])), None)


def _owns(stack: _Stack, largest: _Stack) -> bool:
    """Whether it made an object for each of those blocks, as an array has one for its data."""
    is_as_often = 0.8 <= len(stack.kept) / len(largest.kept) <= 1.25
    return stack.kept[0].is_object and is_as_often


def _site(alike: list[_Stack], native: list[Frame], *, knows_lost: bool) -> UnfreedSite | None:
    """The first stack is the largest, and stands for the rest."""
    python = _python_calls(alike[0])
    # What a package has bundled is named after the distribution, which may be called otherwise.
    installed = [each for each in native if package_of(each.file) and ".libs/" not in each.file]
    part = made_by([*installed, *python])
    is_ours = any(is_own_file(file) for file, _, _ in python[:1])
    if is_ours or part.role == "baseline" or not (part.location or part.library):
        return None
    calls = dict.fromkeys(frame.function for frame in native if frame.function)
    lost = sum(stack.lost_bytes for stack in alike) / _bytes(alike)
    return UnfreedSite(
        bytes=_bytes(alike),
        blocks=sum(len(stack.kept) for stack in alike),
        location=part.location,
        library=part.library,
        calls=tuple(calls)[:_MOST_CALLS],
        lost=round(lost, 2) if knows_lost else None,
        has_objects=any(_owns(stack, alike[0]) for stack in alike),
        file=os.path.basename(native[0].file) if native else None,
    )
