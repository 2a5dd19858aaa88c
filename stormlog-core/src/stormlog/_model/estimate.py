"""The memory that a job would need, worked out without running it."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast, get_args

import attrs

from stormlog._base.blocks import Block, Cell, amount, line, listing, more, to_text
from stormlog._base.display import Displayed
from stormlog._base.text import size
from stormlog._model.inventory import with_source
from stormlog._model.peak import PartRole, Peak, PeakPart
from stormlog._model.peak_blocks import described, peak_blocks, role_name
from stormlog._model.records import Location

E = TypeVar("E", bound="Estimate")

_ROWS_SHOWN, _LARGEST = 12, 8
_CATEGORIES = ("parameters", "gradients", "optimizer state", "activations", "temporaries")


@attrs.frozen(kw_only=True)
class Part:
    """Something that takes memory: an array, or several from one line."""

    name: str
    bytes: int
    location: Location | None = None


@attrs.frozen(kw_only=True, repr=False)
class Estimate(Displayed):
    """Make one with `Estimate.of`. A subclass adds fields, and shows them through `sections`."""

    # On the fullest device.
    peak_bytes: int
    # The peak of what a caching allocator takes from that device, if it has memory to spare.
    reserved_bytes: int | None = None
    # The least that the allocator gets by with, since it gives back its cache before it fails.
    least_reserved_bytes: int | None = None
    # What the figure is for, in words that follow "for": "PyTorch on the CPU".
    backend: str
    # The peak in a few parts, which sum to it.
    categories: dict[str, int]
    # The peak line by line. If it is not given, its parts are the categories.
    peak: Peak = attrs.field()
    # The bytes at the peak that belong to each module or layer, those of its children included.
    modules: dict[str, int] = attrs.field(factory=dict)
    # The largest things at the peak, largest first.
    largest: Sequence[Part] = ()
    # What the figure leaves out or assumes, a sentence each.
    notes: Sequence[str] = ()

    @peak.default
    def _peak_of_categories(self) -> Peak:
        parts = (
            PeakPart(bytes=count, role=cast(PartRole, name))
            if name in get_args(PartRole)
            else PeakPart(bytes=count, role="other arrays", holder=name)
            for name, count in self.categories.items()
        )
        return Peak.of("device", parts, self.peak_bytes)

    @classmethod
    def of(cls: type[E], peak: Peak, **fields: Any) -> E:
        """The categories are the roles of the peak's parts, unless others are given."""
        roles = dict.fromkeys(_CATEGORIES, 0)
        for part in peak.parts:
            roles[part.role] = roles.get(part.role, 0) + part.bytes
        views: dict[str, Any] = {"categories": roles, "largest": _largest(peak)}
        return cls(peak_bytes=peak.bytes, peak=peak, **(views | fields))

    def sections(self) -> Iterator[tuple[str, Sequence[Part]]]:
        """The titled lists that are printed below the peak."""
        # Those that follow from the peak would only repeat it.
        if self.largest != _largest(self.peak):
            yield "By module", [Part(name=name, bytes=n) for name, n in self.modules.items()]
            yield "Largest at the peak", self.largest

    def to_dict(self) -> dict[str, Any]:
        plain = attrs.asdict(
            self, filter=lambda field, _: field.name != "peak" and field.name[0] != "_"
        )
        return plain | {"peak": self.peak.to_dict()}

    def __repr__(self) -> str:
        return to_text(estimate_blocks(self))


def _largest(peak: Peak) -> list[Part]:
    return [
        Part(name=f"{role_name(p)} {described(p)}".rstrip(), bytes=p.bytes, location=p.location)
        for p in peak.parts[:_LARGEST]
    ]


def estimate_blocks(estimate: Estimate) -> Iterator[Block]:
    peak = estimate.peak_bytes
    yield from peak_blocks(estimate.peak, f"Estimated peak: {size(peak)}, for {estimate.backend}")
    totals = [f"{name} {size(part)}" for name, part in estimate.categories.items() if part]
    if len(totals) < len(estimate.peak.parts):
        yield line(f"In all: {' | '.join(totals)}")
    if (reserved := estimate.reserved_bytes) is not None:
        least = size(estimate.least_reserved_bytes or reserved)
        tight = f", or {least} where memory is short" if least != size(reserved) else ""
        yield line(f"Reserved by the allocator: {size(reserved)}{tight}")
    for title, parts in estimate.sections():
        if parts:
            yield line(title, "title")
        # The largest, in the order given.
        by_size = sorted(enumerate(parts), key=lambda each: -abs(each[1].bytes))
        rows = (
            (amount(part.bytes, peak), part.name, Cell(with_source(part.location), "code"))
            for _, part in sorted(by_size[:_ROWS_SHOWN])
        )
        yield from (listing(rows, 2), *more(parts, _ROWS_SHOWN, "smaller part", 15))
    yield from (line(note, "dim") for note in estimate.notes)
