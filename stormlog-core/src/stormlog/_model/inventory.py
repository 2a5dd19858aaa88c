"""What fills a device, and what a holder holds, in words."""

import math
from collections.abc import Iterable, Iterator, Sequence

from stormlog._base.blocks import GAP, Block, Cell, amount, line, listing
from stormlog._base.text import counted, size
from stormlog._model.change_blocks import change_blocks
from stormlog._model.contents import part_role, peak_of
from stormlog._model.inspectors import ROLES
from stormlog._model.looks import GARBAGE_NAME, Changes, Member
from stormlog._model.observations import DeviceContents, Holder
from stormlog._model.peak_blocks import peak_blocks
from stormlog._model.records import Location

NOT_ALL_MEASURED = "Not every object was measured, so the true figures may be higher."


def with_source(location: Location | None) -> str:
    return f"{location}   {location.source or ''}".rstrip() if location else ""


def holder_name(holder: Holder) -> str:
    if holder.garbage:
        return GARBAGE_NAME
    return holder.name or "(native code or an unfinished expression)"


def bound_sign(holder: Holder | Member) -> str:
    """What to write before its size."""
    return ("", ">", "<=", "~")[holder.partial + 2 * holder.upper_bound]


def bound_words(holder: Holder | Member) -> str:
    return ("", "at least ", "at most ", "about ")[holder.partial + 2 * holder.upper_bound]


def role_bytes(contents: DeviceContents) -> dict[str, int]:
    """The parts of what the device held. They sum to `used_bytes`, where that is larger."""
    parts: dict[str, int] = {
        part_role(role): contents.roles[role] for role in ROLES if contents.roles.get(role)
    }
    rest = (contents.used_bytes or 0) - sum(parts.values())
    if rest > 0:
        parts["everything else"] = rest
    return parts


def inventory_blocks(
    devices: Iterable[DeviceContents], notes: Iterable[str], changes: Sequence[Changes] = ()
) -> Iterator[Block]:
    for contents in devices:
        used = "" if contents.used_bytes is None else f": {size(contents.used_bytes)}"
        peak = peak_of(contents)
        yield from peak_blocks(peak, f"{contents.device} now{used}")
        yield from _holder_blocks(contents, peak.bytes)
        for since in (each for each in changes if each.device == contents.device):
            yield from change_blocks(since, 2)
        yield from (*(line(caveat, "dim", 2) for caveat in census_caveats(contents)), GAP)
    for note in notes:
        yield from (line(note), GAP)


def _holder_blocks(contents: DeviceContents, total: int) -> Iterator[Block]:
    whole = max([total, *(holder.bytes for holder in contents.holders)])
    if contents.holders:
        yield line("Largest holders", indent=2)
    holders = (
        (
            amount(holder.bytes, whole, bound_sign(holder)),
            Cell(holder_name(holder), "code"),
            Cell(holder_summary(holder), "dim"),
        )
        for holder in contents.holders
    )
    yield listing(holders, 2)


def census_caveats(contents: DeviceContents) -> Iterator[str]:
    if contents.upper_bound:
        yield "Arrays that share memory cannot all be told apart, so their sizes are upper bounds."
    elif sum(contents.roles.values()) > (contents.used_bytes or math.inf):
        yield "Arrays count at their full size, though not all of their pages are in RAM."
    if contents.partial:
        yield NOT_ALL_MEASURED


def holder_summary(holder: Holder) -> str:
    parts = [holder.type]
    if holder.items is not None:
        parts.append(counted(holder.items, "object" if holder.garbage else "item"))
    if holder.arrays > 1:
        parts.append(counted(holder.arrays, "array"))
    if holder.saved_bytes:
        parts.append(f"{size(holder.saved_bytes)} saved for backward")
    return ", ".join(filter(None, parts))
