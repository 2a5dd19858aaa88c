"""What a device's memory was made of at one moment.

A recording's peak, another tool's file, an estimate and `inspect` are all told in these terms.
"""

import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Literal

import attrs

from stormlog._model.events import Event
from stormlog._model.recording import grouped
from stormlog._model.records import Library, Location, Process

PartRole = Literal[
    "parameters",
    "gradients",
    "optimizer state",
    "activations",
    "temporaries",
    "other arrays",
    "objects",
    "native",
    "baseline",
    "unexplained",
]
SideEffect = Literal["results", "speed"]
# These are alike in every module, so each would be many small parts.
WHOLES = ("parameters", "gradients", "optimizer state", "baseline")
# A merged part keeps a detail that is true of this much of it.
NEARLY_ALL = 0.9
_DETAILS = ("library", "holder", "module", "operation", "activity")
_UNPRINTED = ("details", "stack", "by_native_threads", "each_bytes")


@attrs.frozen(kw_only=True, cache_hash=True)
class PeakPart:
    """Memory with one origin. What is not known is None."""

    bytes: int = 0
    role: PartRole = "unexplained"
    # The user's innermost line when it was allocated.
    location: Location | None = None
    library: Library | None = None
    holder: str | None = None
    # With `[*]` for any index: "blocks[*].mlp".
    module: str | None = None
    operation: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    # The size of each of its allocations, where a history shows that. Only details have it.
    each_bytes: int | None = None
    # What the job was busy with, in words that follow "in": "the backward pass".
    activity: str | None = None
    # Its size and origin were inferred from samples, and not seen as it was allocated.
    sampled: bool = False
    # Threads that run no Python touched it first, while the job was at `location`.
    by_native_threads: bool = False
    # The calls that matter, outermost first. Only `Peak.details` have them.
    stack: tuple[Location, ...] = ()


@attrs.frozen(kw_only=True)
class Remedy:
    """A change to the job, and what the peak would fall by. What is not known is None."""

    OF_A_LEAK: ClassVar = "an end to the leak"

    name: str
    advice: str
    # The line to change.
    location: Location | None
    saves_bytes: int | None
    # It is "measured" if some of the job's steps ran as the change would make all of them run.
    basis: Literal["computed", "measured"]
    changes: SideEffect | None = None
    # After running out of memory: whether it brings the peak's `needs_at_least_bytes` within room.
    is_enough: bool | None = None


@attrs.frozen(kw_only=True)
class Moment:
    """A device's memory at some time, with the origin of each part."""

    bytes: int
    parts: tuple[PeakPart, ...]
    # The latest allocation, and one that failed then.
    running: PeakPart | None = None
    request: PeakPart | None = None
    unix_s: float | None = None

    @property
    def activity(self) -> str | None:
        return self.running.activity if self.running else None


@attrs.frozen(kw_only=True)
class Peak:
    """Make one with `Peak.of`."""

    device: str
    bytes: int
    # Largest first. Both sum to `bytes`: `details` by call stack, and `parts` by line and purpose.
    parts: tuple[PeakPart, ...]
    details: tuple[PeakPart, ...] = attrs.field(repr=False)
    time_s: float | None = None
    # The step under way, from 1.
    step: int | None = None
    process: Process | None = None
    # The user's line that was running, and what the job was busy with.
    location: Location | None = None
    activity: str | None = None
    # A sentence on what set this moment apart from the job's other steps.
    why: str | None = None
    # What a request that failed here was for, and how much more memory it would have needed.
    request: PeakPart | None = None
    short_by_bytes: int | None = None
    # Best first.
    remedies: tuple[Remedy, ...] = ()
    # If the job died here: the least that its step needs, and the room that it had for that.
    needs_at_least_bytes: int | None = None
    room_bytes: int | None = None
    # If no remedy is enough alone, the names of the fewest that are together.
    enough_together: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, device: str, details: Iterable[PeakPart], total: int | None = None, **fields: Any
    ) -> "Peak":
        """What `details` leave of `total` is unexplained. If they exceed it, all shrink alike."""
        found = [part for part in details if part.bytes > 0]
        known = sum(part.bytes for part in found)
        total = known if total is None else total
        if known > total:
            found = [attrs.evolve(part, bytes=part.bytes * total // known) for part in found]
            # What rounding took is no measurement.
            rest = total - sum(part.bytes for part in found)
            found[0] = attrs.evolve(found[0], bytes=found[0].bytes + rest)
        elif known < total:
            found.append(PeakPart(bytes=total - known))
        found = _largest_first(found)
        parts = _largest_first(map(merged, grouped(found, identity).values()))
        return cls(device=device, bytes=total, parts=tuple(parts), details=tuple(found), **fields)

    def to_dict(self) -> dict[str, Any]:
        """As `analyze --format json` prints it, which leaves the stacks to the exporters."""
        return attrs.asdict(self, filter=lambda field, _: field.name not in _UNPRINTED)


def identity(part: PeakPart) -> Hashable:
    """Details that agree in this are one part."""
    if part.role in WHOLES:
        return part.role, None if part.role == "baseline" else part.location
    return part.role, part.location or part.activity, part.holder, part.module, part.operation


def stage_of(running: PeakPart) -> Hashable:
    """Of the moments that agree in this, only the highest could become the peak."""
    return running.activity or running.location


def by_line(part: PeakPart) -> PeakPart:
    """What is kept of a part that is too small to be told in full."""
    return PeakPart(
        role=part.role,
        location=part.location,
        holder=part.holder,
        activity=part.activity,
        sampled=part.sampled,
        by_native_threads=part.by_native_threads,
    )


def origin_key(part: PeakPart) -> int:
    """The same for a trace's part and for what a census found in its memory."""
    where = part.location and (part.location.file, part.location.line)
    origin = where, part.role == "baseline", part.activity, part.module, part.operation
    return zlib.crc32(ascii(origin).encode())


def _largest_first(parts: Iterable[PeakPart]) -> list[PeakPart]:
    return sorted((part for part in parts if part.bytes), key=lambda part: -part.bytes)


def merged(details: Sequence[PeakPart]) -> PeakPart:
    """`details` are largest first."""
    total = sum(part.bytes for part in details)

    def common(values: Iterable[Hashable]) -> Any:
        sizes: Counter[Hashable] = Counter()
        for value, part in zip(values, details, strict=True):
            sizes[value] += part.bytes
        value, size = sizes.most_common()[0]
        return value if size >= NEARLY_ALL * total else None

    fields = {name: common(getattr(part, name) for part in details) for name in _DETAILS}
    # A library may have asked at several of its lines.
    if name := common(part.library and part.library.name for part in details):
        fields["library"] = next(p.library for p in details if p.library and p.library.name == name)
    return PeakPart(
        bytes=total,
        role=details[0].role,
        location=None if details[0].role == "baseline" else details[0].location,
        shape=common(part.shape for part in details),
        dtype=common(part.dtype for part in details),
        sampled=any(part.sampled for part in details),
        **fields,
    )


@attrs.frozen(kw_only=True)
class PartSeen(Event):
    """What a number in this process's `PeakTraced` events stands for. Its `bytes` are 0."""

    kind = "part"

    id: int
    part: PeakPart


@attrs.frozen(kw_only=True)
class PeakTraced(Event):
    """A process's memory on `device` was this high, `ago_s` before, and made of these parts."""

    kind = "peak_traced"

    device: str
    bytes: int
    # Pairs of a `PartSeen`'s id and its bytes.
    sizes: tuple[tuple[int, int], ...]
    ago_s: float = 0.0
    step: int | None = None
    # The id of the part that has the line then running.
    running: int | None = None
    # The id and the bytes of a request that failed.
    request: tuple[int, int] | None = None
    # How much of its parts the job had freed, and the allocator had kept.
    freed_bytes: int = 0
    # What its twelve largest allocations took, where that is known.
    largest_blocks_bytes: int = 0


@attrs.frozen(kw_only=True)
class RunnerUpTraced(PeakTraced):
    """The highest moment of one `stage_of` the job below its peak, which a remedy may uncover."""

    kind = "runner_up_traced"


@attrs.frozen(kw_only=True)
class WorkersStarted(Event):
    """The process started others at the line of `part`."""

    kind = "workers_started"

    part: PeakPart
