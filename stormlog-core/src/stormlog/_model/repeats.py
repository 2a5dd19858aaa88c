"""Count the like arrays in a peak's parts, and find those of a model's repeated blocks."""

import math
import re
from collections.abc import Iterable

import attrs

from stormlog._model.peak import Moment, PeakPart
from stormlog._model.recording import grouped
from stormlog._model.records import Location
from stormlog._model.remedies import total

_LEAST_REPEATS, _LARGE_KIND = 4, 0.08


def array_bytes(part: PeakPart) -> int | None:
    """The size of one of its arrays."""
    if part.each_bytes or part.shape is None or not part.dtype:
        return part.each_bytes
    bits = re.search(r"\d+", part.dtype)
    return math.prod(part.shape) * (int(bits[0]) if bits else 8) // 8 or None


def origin(part: PeakPart) -> tuple[Location | None, str | None, str | None]:
    """It is the same at every moment, while the role and the holder may be known at only some."""
    return part.location, part.module, part.operation


@attrs.frozen
class Kind:
    """The parts of one origin, and the size of each of their arrays if that is known."""

    parts: list[PeakPart]
    each_bytes: int | None

    @property
    def bytes(self) -> int:
        return total(self.parts)

    @property
    def count(self) -> int | None:
        return round(self.bytes / self.each_bytes) if self.each_bytes else None


def kinds_of(parts: Iterable[PeakPart]) -> list[Kind]:
    """Largest first."""
    kinds = []
    for alike in grouped(parts, origin).values():
        shaped = grouped([part for part in alike if array_bytes(part)], array_bytes)
        sizes = sorted(shaped, key=lambda size: -total(shaped[size]))
        if sizes:
            # Samples that no census has labelled are most likely of the usual size.
            shaped[sizes[0]] += [part for part in alike if not array_bytes(part)]
        kinds += [Kind(shaped[size], size) for size in sizes] or [Kind(alike, None)]
    return sorted(kinds, key=lambda kind: -kind.bytes)


def fewest(kinds: list[Kind]) -> int:
    """How many blocks have made these: the least count of a large kind, or 0 if none has one."""
    least = _LARGE_KIND * sum(kind.bytes for kind in kinds)
    return min((kind.count for kind in kinds if kind.count and kind.bytes >= least), default=0)


def stack_of(part: PeakPart) -> str | None:
    """The list of modules that it was made in: "blocks[*]" for "blocks[*].mlp"."""
    start, mark, _ = (part.module or "").partition("[*]")
    return start + mark if mark else None


def repeated_activations(moment: Moment) -> dict[str | None, list[PeakPart]]:
    """By their list of modules. Under None are those that one line has made many times."""
    saved = [part for part in moment.parts if part.role == "activations"]
    found = grouped(saved, stack_of)
    kinds = kinds_of(found.pop(None, ()))
    looped = [part for kind in kinds if (kind.count or 0) >= _LEAST_REPEATS for part in kind.parts]
    return {**found, None: looped} if looped else dict(found)
