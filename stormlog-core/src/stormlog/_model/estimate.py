"""The memory that a job would need, worked out without running it."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from stormlog._base.display import Displayed
from stormlog._base.text import printable, size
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
        return "\n".join(map(printable, self._lines()))

    def _headline(self) -> str:
        return f"Estimated peak: {size(self.peak_bytes)}, for {self.backend}"

    def _lines(self) -> Iterator[str]:
        yield self._headline()
        for name, part in self.categories.items():
            if part:
                yield f"  {size(part):>11}  {part / max(self.peak_bytes, 1):>4.0%}  {name}"
        for title, parts in self.sections():
            if parts:
                yield title
                yield from _rows(parts)
        yield from self.notes


def largest_parts(parts: Sequence[Part]) -> list[Part]:
    """As many as a table shows, in the order given."""
    by_size = sorted(range(len(parts)), key=lambda index: -abs(parts[index].bytes))
    return [parts[index] for index in sorted(by_size[:_ROWS_SHOWN])]


def _rows(parts: Sequence[Part]) -> Iterator[str]:
    for part in largest_parts(parts):
        where = f"   {part.location}   {part.location.source or ''}" if part.location else ""
        yield f"  {size(part.bytes):>11}  {part.name}{where}".rstrip()
    if len(parts) > _ROWS_SHOWN:
        yield f"  {'':>11}  and {len(parts) - _ROWS_SHOWN:,} smaller"
