"""A trace says where memory was made, and a census what it is and what holds it. Join the two."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from stormlog._analysis.peak.traces import Trace
from stormlog._model.observations import Census, DeviceContents
from stormlog._model.origins.activities import BACKWARD, FORWARD
from stormlog._model.peak import PeakPart, by_line, origin_key
from stormlog._model.recording import Recording

# How near to a part's size a census must have found it, to tell what it is, and its arrays' shapes.
_LEAST_LIKENESS, _LIKENESS_OF_SHAPES = 0.25, 0.75
_OF_A_STEP = ("activations", "gradients")
_PASSING = (*_OF_A_STEP, "temporaries")
_SCOPE = re.compile(r"(\w+)\(\)$")
_UNSURE_ROLES = ("temporaries", "unexplained")
FREED, _LEAST_FREED_SHARE = "the C allocator, which keeps it though it was freed", 0.02


class _View(NamedTuple):
    """What one census found in the memory of one origin."""

    parts: list[PeakPart]
    time_s: float

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)

    def likeness(self, size_bytes: int) -> float:
        return min(self.bytes, size_bytes) / max(self.bytes, size_bytes, 1)


def labelled(recording: Recording, trace: Trace) -> Trace:
    views: dict[int, list[_View]] = defaultdict(list)
    seen: list[DeviceContents] = []
    for census in recording.events(Census, process=trace.process):
        found: dict[int, list[PeakPart]] = defaultdict(list)
        for contents in (each for each in census.devices if each.device == trace.device):
            seen.append(contents)
            is_near = (contents.used_bytes or 0) >= _LIKENESS_OF_SHAPES * trace.bytes
            for part, key in zip(contents.parts, contents.traced_as, strict=False):
                # What a step left in another line's pages says nothing of a different moment.
                if is_near or part.role not in _OF_A_STEP or origin_key(part) == key:
                    found[key].append(part)
        for key, parts in found.items():
            views[key].append(_View(parts, census.time_s - census.ago_s))
    # Several stacks may have one origin.
    sizes: dict[int, int] = defaultdict(int)
    for part in trace.parts:
        sizes[origin_key(part)] += part.bytes

    def told(part: PeakPart) -> Iterator[PeakPart]:
        size = sizes[key := origin_key(part)]
        best = max(views[key], key=lambda view: _merit(view, size, trace), default=None)
        if best and best.likeness(size) >= _LEAST_LIKENESS:
            yield from _split(part, best.parts, best.likeness(size) >= _LIKENESS_OF_SHAPES)
        elif rest := views[origin_key(by_line(part))] if part.sampled and not best else None:
            # It was among the small parts of its line.
            nearest = min(rest, key=lambda view: abs(view.time_s - trace.time_s))
            yield from _split(part, nearest.parts, False) if size <= nearest.bytes else [part]
        else:
            yield part

    parts = [each for part in trace.parts for each in told(part)]
    return attrs.evolve(trace, parts=tuple(_within_the_model(parts, seen) if seen else parts))


def _within_the_model(parts: list[PeakPart], seen: list[DeviceContents]) -> Iterator[PeakPart]:
    """A census's proportions may overstate gradients, beside which a backward pass makes more."""
    most = max(each.roles.get(role, 0) for each in seen for role in ("parameters", "gradients"))
    total = sum(part.bytes for part in parts if part.role == "gradients" and part.sampled)
    for part in parts:
        if part.role == "gradients" and part.sampled and total > most:
            yield attrs.evolve(part, bytes=(kept := part.bytes * most // total))
            rest = attrs.evolve(part, holder=None, shape=None, dtype=None)
            yield attrs.evolve(rest, bytes=part.bytes - kept, role="temporaries")
        else:
            yield part


def _merit(view: _View, size_bytes: int, trace: Trace) -> tuple[float, bool, float]:
    """Of those that are about as like it, the nearest in time once data has reached its holder."""
    data = sum(p.bytes for p in view.parts if p.holder and p.role not in _PASSING)
    likeness = min(view.likeness(size_bytes), _LIKENESS_OF_SHAPES)
    return likeness, data > view.bytes / 2, -abs(view.time_s - trace.time_s)


def _split(part: PeakPart, found: Sequence[PeakPart], has_shapes: bool) -> Iterator[PeakPart]:
    """In the census's proportions."""
    total, left = sum(each.bytes for each in found), part.bytes
    # On a device, a census lists only what it found an owner for.
    size = part.bytes if part.sampled else min(part.bytes, total)
    for each in found:
        share = each.bytes * size // max(total, 1)
        left -= share
        is_elsewhere = part.sampled and (each.location != part.location or bool(each.stack))
        origin = each if is_elsewhere else part
        yield attrs.evolve(
            origin,
            bytes=share,
            role=each.role if part.sampled or part.role in _UNSURE_ROLES else part.role,
            holder=part.holder or each.holder,
            shape=part.shape or (each.shape if has_shapes else None),
            dtype=part.dtype or each.dtype,
            stack=origin.stack or tuple(filter(None, [origin.location])),
        )
    if left > len(found):
        yield attrs.evolve(part, bytes=left)


def is_ownerless(part: PeakPart) -> bool:
    return part.role in _UNSURE_ROLES and not part.holder


def with_freed(trace: Trace) -> Trace:
    """Freed pages keep their lines. They are taken to be of other lines before the running one."""
    parts, left = list(trace.parts), trace.freed_bytes
    if left < _LEAST_FREED_SHARE * trace.bytes:
        return trace
    running = trace.running and trace.running.location
    for is_running in (False, True):
        places = [
            index
            for index, part in enumerate(parts)
            if is_ownerless(part) and (part.location == running) == is_running
        ]
        there = sum(parts[index].bytes for index in places)
        for index in places if left > 0 and there else ():
            part = parts[index]
            freed = part.bytes * min(left, there) // there
            parts[index] = attrs.evolve(part, bytes=part.bytes - freed)
            parts.append(
                attrs.evolve(
                    by_line(part), bytes=freed, role="native", holder=FREED, stack=part.stack
                )
            )
        left -= there
    return attrs.evolve(trace, parts=tuple(parts))


def with_activations(trace: Trace) -> Trace:
    """What a forward pass made, and is still there in the backward pass, was saved for that."""
    if not (trace.running and trace.running.activity == BACKWARD):
        return trace
    running = {call.function for call in trace.running.stack}

    def saved(part: PeakPart) -> PeakPart:
        # A census may have found it in a variable of a call that has returned since.
        scope = _SCOPE.search(part.holder or "")
        returned = {call.function for call in part.stack} - running
        holder = None if scope and scope[1] in returned else part.holder
        role = "activations" if part.role == "temporaries" else part.role
        return attrs.evolve(part, role=role, holder=holder)

    parts = (saved(part) if part.activity == FORWARD else part for part in trace.parts)
    return attrs.evolve(trace, parts=tuple(parts))
