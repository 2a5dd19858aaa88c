"""The memory that a job would need, worked out without running it."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from stormlog._base.blocks import Block, Cell, amount, line, listing, more, to_text
from stormlog._base.display import Displayed
from stormlog._base.text import size
from stormlog._model.inventory import with_source
from stormlog._model.records import Location

_ROWS_SHOWN = 12


@attrs.frozen(kw_only=True)
class Part:
    """Something that takes memory: an array, or several from one line."""

    name: str
    bytes: int
    location: Location | None = None


@attrs.frozen(kw_only=True, repr=False)
class Estimate(Displayed):
    """Printing it gives a table. A subclass adds fields, and shows them through `sections`."""

    # On the fullest device.
    peak_bytes: int
    # What the figure is for, in words that follow "for": "PyTorch on the CPU".
    backend: str
    # The parts of the peak, which sum to it.
    categories: dict[str, int]
    # The bytes at the peak that belong to each module or layer, those of its children included.
    modules: dict[str, int] = attrs.field(factory=dict)
    # The largest things at the peak, largest first.
    largest: Sequence[Part] = ()
    # What the figure leaves out or assumes, a sentence each.
    notes: Sequence[str] = ()

    def sections(self) -> Iterator[tuple[str, Sequence[Part]]]:
        """The titled lists that are printed below the categories."""
        yield "By module", [Part(name=name, bytes=part) for name, part in self.modules.items()]
        yield "Largest at the peak", self.largest

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def __repr__(self) -> str:
        return to_text(estimate_blocks(self))


def estimate_blocks(estimate: Estimate) -> Iterator[Block]:
    peak = estimate.peak_bytes
    yield line(f"Estimated peak: {size(peak)}, for {estimate.backend}", "title")
    categories = (
        (amount(part, peak), Cell(f"{part / max(peak, 1):>4.0%}", "figure"), name)
        for name, part in estimate.categories.items()
        if part
    )
    yield listing(categories, 2)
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
