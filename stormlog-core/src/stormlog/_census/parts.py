"""What a census found, by the origin of its memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from mmap import PAGESIZE
from typing import Any, NamedTuple, Protocol

import attrs

from stormlog._census.safe_read import Rest
from stormlog._census.tracing import Shield
from stormlog._census.tree import Node
from stormlog._model.inspectors import Buffer
from stormlog._model.origins import activities
from stormlog._model.origins.stacks import made_by
from stormlog._model.peak import PartRole, PeakPart, by_line, origin_key
from stormlog._model.records import HOST
from stormlog._process.host.pages import STRETCH_BYTES

# The activity that makes the arrays of each role.
_MADE_IN = {
    "gradients": activities.BACKWARD,
    "optimizer state": activities.OPTIMIZER,
    "activations": activities.FORWARD,
}
_MOST_PARTS = 96
# Of all that was found on the device: for a part's shape, its origin, and to be told at all.
_LEAST_SHARES = 0.01, 0.002, 0.0002


class Origins(Protocol):
    """What the trace knows of the host's memory. Its parts have no bytes, except in `parts`."""

    def parts(self) -> Iterable[PeakPart]: ...

    def at(self, address: int, length: int) -> Iterable[tuple[PeakPart, float]]:
        """The parts that lie there, each with its share. What is not in RAM is in none."""

    def latest_in(self, activity: str) -> PeakPart | None: ...

    def watch_lines(self, shield: Shield, rest: Rest) -> None:
        """Measure what each line of the running loop adds, for the parts from now on."""


class Claim(NamedTuple):
    buffer: Buffer
    # More than the buffer's, if that stands for many.
    bytes: int
    role: PartRole
    node: Node


class Found(NamedTuple):
    """Memory that is alike in all of this."""

    device: str
    # The part of the trace in whose memory it lies, and the part that made it.
    traced_as: PeakPart | None
    origin: PeakPart | None
    # None for memory that the trace has, and in which the census found nothing.
    role: PartRole | None = None
    node: Node | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


def found_by_origin(claims: Iterable[Claim], origins: Origins | None) -> dict[Found, int]:
    sizes: dict[Found, float] = defaultdict(float)
    maker = cache(lambda role, part: _maker(role, part, origins) if part and origins else None)
    described = cache(made_by)
    parts_at = cache(lambda place: list(origins.at(*place)) if origins and place else [(None, 1)])
    # Small arrays come by the ten thousand, and those of one stretch have the same origins.
    alike: dict[tuple[Any, ...], Counter[tuple[int, int] | None]] = defaultdict(Counter)
    for buffer, size, role, node in claims:
        kind = buffer.device, buffer.made_by, role, node, buffer.shape, buffer.dtype
        alike[kind][_place_of(buffer)] += size
    for (device, stack, role, node, shape, dtype), places in alike.items():
        shares: dict[PeakPart | None, float] = defaultdict(float)
        for place, size in places.items():
            for part, share in parts_at(place):
                shares[part] += share * size
        for part, amount in shares.items():
            origin = described(stack) if stack else maker(role, part)
            sizes[Found(device, part, origin, role, node, shape, dtype)] += amount
    return dict(_fitted(sizes, origins.parts() if origins else ()))


def _place_of(buffer: Buffer) -> tuple[int, int] | None:
    """Its address and length on the host. A small one stands for the middle of its stretch."""
    if buffer.device != HOST or type(buffer.address) is not int:
        return None
    if buffer.size_bytes >= PAGESIZE:
        return buffer.address, buffer.size_bytes
    return buffer.address - buffer.address % STRETCH_BYTES + STRETCH_BYTES // 2, 1


def _maker(role: PartRole, part: PeakPart, origins: Origins) -> PeakPart | None:
    """The C heap hands out freed pages again, and the trace knows only who touched them first."""
    is_of_a_step, activity = part.activity in _MADE_IN.values(), _MADE_IN.get(role)
    if part.role == "baseline" and role != "objects" and not activity:
        return None
    if role == "parameters" and is_of_a_step:
        return None
    # A loss is computed outside of any module, and an optimizer's state may have been loaded.
    may_be_its_own = part.role != "baseline" and (
        (role == "activations" and not is_of_a_step) or part.activity == activities.LOADING
    )
    if activity in (None, part.activity) or may_be_its_own:
        return part
    latest = origins.latest_in(activity or "")
    return by_line(latest) if latest else part


def _fitted(
    sizes: Mapping[Found, float], traced: Iterable[PeakPart]
) -> Iterator[tuple[Found, int]]:
    """No part of the trace holds more than it has. What it has beyond that is listed too."""
    room: Counter[PeakPart | None] = Counter()
    for part in traced:
        room[attrs.evolve(part, bytes=0)] += part.bytes
    taken: dict[PeakPart | None, float] = defaultdict(float)
    for found, size in sizes.items():
        taken[found.traced_as] += size
    for found, size in sizes.items():
        share = min(room[found.traced_as] / (taken[found.traced_as] or 1), 1)
        yield found, int(size * (share if found.traced_as else 1))
    for origin, size in room.items():
        if size > taken[origin]:
            yield Found(HOST, origin, origin), int(size - taken[origin])


def told(
    everything: Mapping[Found, int], device: str, holder_of: Callable[[Node, bool], str | None]
) -> list[tuple[PeakPart, int]]:
    """The device's largest parts, each with the key of the trace's part. Small ones are merged."""
    holder_of = cache(holder_of)
    sizes: Counter[tuple[PeakPart, PeakPart | None]] = Counter()
    for found, size in everything.items():
        if found.device == device:
            part = _part(found, holder_of)
            sizes[part, found.traced_as or found.origin] += size
    # An allocator's history has the blocks whose stacks it lacks, as one part with no origin.
    untraced = 0 if device == HOST else origin_key(PeakPart())
    shaped, placed, least = (share * sizes.total() for share in _LEAST_SHARES)
    for (part, traced), size in list(sizes.items()):
        if size < shaped and part.shape is not None:
            sizes[attrs.evolve(part, shape=None, dtype=None), traced] += sizes.pop((part, traced))
    for (part, traced), size in list(sizes.items()):
        if size < placed:
            del sizes[part, traced]
            sizes[by_line(part), traced and by_line(traced)] += size
    return [
        (attrs.evolve(part, bytes=size), origin_key(traced) if traced else untraced)
        for (part, traced), size in sizes.most_common()[:_MOST_PARTS]
        if size > least
    ]


def _part(found: Found, holder_of: Callable[[Node, bool], str | None]) -> PeakPart:
    origin = found.origin or PeakPart()
    if found.role == "objects" and origin.role == "baseline":
        return attrs.evolve(origin, stack=())
    role = found.role or origin.role
    holder = holder_of(found.node, False) if found.node else origin.holder
    if found.node and found.origin and not holder_of(found.node, True):
        # Of a graph that has its lines, a library's name for it tells nothing more.
        holder = None if role == "activations" else holder
        role = origin.role if (role, origin.role) == ("other arrays", "temporaries") else role
    return attrs.evolve(
        origin,
        role=role,
        holder=holder,
        shape=found.shape,
        dtype=found.dtype,
        # The trace has stored it.
        stack=() if origin is found.traced_as else origin.stack,
    )
