"""Give the bytes that have no owner to the program that was running, and to input pipelines."""

import math
from collections.abc import Iterator, Sequence

import attrs

from stormlog._analysis.oom_text.message import agree, parse_oom
from stormlog._analysis.peak.labels import is_ownerless
from stormlog._analysis.peak.traces import Trace
from stormlog._model.events import Failure
from stormlog._model.observations import OutOfMemory
from stormlog._model.origins.stacks import ARRAY_LIBRARIES
from stormlog._model.peak import PeakPart
from stormlog._model.recording import Recording
from stormlog._model.records import HOST
from stormlog._model.scratch import Scratch

# A trace is stored a moment after its level was seen.
_SLACK_S = 0.2
# How far a program's size may be from what has no owner, and still be evidence that it was running.
_MARGIN = 1.5
_FRAMEWORKS = ARRAY_LIBRARIES - {"numpy"}

Claim = tuple[Scratch, Sequence[PeakPart]]


def with_scratch(recording: Recording, trace: Trace) -> Trace:
    """The total stays as it was measured."""
    known = [
        e for e in recording.events(Scratch, process=trace.process) if trace.device in e.devices
    ]
    for refused in _refused(recording, trace, known):
        known = [each for each in known if each is not refused]
        trace = attrs.evolve(trace, request=trace.request or _as_a_request(refused))
    known = [each for each in known if each.time_s <= trace.time_s + _SLACK_S]
    program = _program(trace, [each for each in known if each.is_program])
    parts = _shared(trace.parts, [(each, each.parts) for each in program])
    for each in program:
        named = _size([part for part in trace.parts if part.holder and part.role != "native"])
        if each.arguments and each.arguments.bytes > named:
            unnamed = attrs.evolve(each.arguments, bytes=each.arguments.bytes - named)
            parts = _shared(parts, [(each, [unnamed])])
    for kind in ([each for each in known if not each.is_program], program):
        for turn in range(max((len(each.possible) for each in kind), default=0)):
            parts = _shared(parts, [(e, group) for e in kind for group in e.possible[turn:][:1]])
    return attrs.evolve(trace, parts=tuple(parts))


def _size(*groups: Sequence[PeakPart]) -> int:
    return sum(part.bytes for group in groups for part in group)


def _may_be(part: PeakPart, scratch: Scratch) -> bool:
    if not is_ownerless(part):
        return False
    # A pipeline may have been idle for hours, so it takes only what rose where it was read.
    is_lineless = part.by_native_threads or part == PeakPart(bytes=part.bytes)
    if (scratch.is_program and is_lineless) or part.operation in scratch.waits:
        return True
    call, library = scratch.call or PeakPart(), part.library and part.library.name
    is_its_library = not library or library in (*_FRAMEWORKS, call.library and call.library.name)
    return part.location is not None and part.location == call.location and is_its_library


def _program(trace: Trace, programs: list[Scratch]) -> list[Scratch]:
    """The one that was running, if its line or its size is evidence of any."""

    def room(program: Scratch) -> int:
        return max(_size([part for part in trace.parts if _may_be(part, program)]), 1)

    def misfit(program: Scratch) -> float:
        least, most = max(_size(program.parts), 1), _size(program.parts, *program.possible)
        return max(least / room(program), room(program) / max(most, 1), 1)

    def is_called(program: Scratch) -> bool:
        line = program.call and program.call.location
        return bool(line and trace.running and line == trace.running.location)

    # An allocator counts a block whole, where the host counts only the pages that were used.
    if trace.device != HOST:
        programs = [p for p in programs if not p.is_one_block or _size(p.parts) <= room(p)]
    found = [*filter(is_called, programs)] or [p for p in programs if misfit(p) <= _MARGIN]
    # Of those that fit alike, the later.
    return [min(reversed(found), key=misfit)] if found else []


def _shared(parts: Sequence[PeakPart], claims: Sequence[Claim]) -> list[PeakPart]:
    """If there is too little for all, each gets the same share of what it claims."""
    rest, given = list(parts), list[PeakPart]()
    for scratch, claimed in claims:
        rivals = _size(*(group for other, group in claims if other.call == scratch.call))
        there = _size([part for part in parts if _may_be(part, scratch)])
        left = wanted = math.floor(_size(claimed) * min(there / max(rivals, 1), 1))
        for index in sorted(range(len(rest)), key=lambda index: -rest[index].bytes):
            if _may_be(part := rest[index], scratch):
                rest[index] = attrs.evolve(part, bytes=max(part.bytes - left, 0))
                left -= min(part.bytes, left)
        share = (wanted - left) / max(_size(claimed), 1)
        given += (attrs.evolve(p, bytes=int(p.bytes * share), sampled=True) for p in claimed)
    return [part for part in (*given, *rest) if part.bytes]


def _refused(recording: Recording, trace: Trace, known: Sequence[Scratch]) -> Iterator[Scratch]:
    """The programs for whose scratch memory a request has failed."""
    errors = [e.error for e in recording.events(OutOfMemory, process=trace.process)]
    errors += [e for each in recording.events(Failure, process=trace.process) for e in each.chain]
    figures = filter(None, (parse_oom(f"{error.type}: {error.message}") for error in errors[-8:]))
    requests = [each.requested_bytes for each in figures]
    for scratch in reversed(known):
        if scratch.is_one_block and any(agree(_size(scratch.parts), size) for size in requests):
            yield scratch


def _as_a_request(scratch: Scratch) -> PeakPart:
    size, largest = _size(scratch.parts), max(scratch.parts, key=lambda part: part.bytes)
    # The shape is one buffer's, so it tells of the request only if that is most of it.
    if largest.bytes < size / 2:
        largest = attrs.evolve(largest, shape=None, dtype=None)
    return attrs.evolve(largest, bytes=size, role="temporaries")
