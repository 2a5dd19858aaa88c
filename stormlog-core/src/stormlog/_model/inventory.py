"""What fills a device, and what a holder holds, in words."""

import math
from collections.abc import Iterator

from stormlog._base.text import counted, printable, size
from stormlog._model.inspectors import ROLES
from stormlog._model.observations import DeviceContents, Holder


def holder_name(holder: Holder) -> str:
    if holder.garbage:
        return "(garbage in reference cycles)"
    return holder.name or "(native code or an unfinished expression)"


def bound_sign(holder: Holder) -> str:
    """What to write before its size."""
    return ("", ">", "<=", "~")[holder.partial + 2 * holder.upper_bound]


def bound_words(holder: Holder) -> str:
    return ("", "at least ", "at most ", "about ")[holder.partial + 2 * holder.upper_bound]


def role_bytes(contents: DeviceContents) -> dict[str, int]:
    """The parts of what the device held. They sum to `used_bytes`, where that is larger."""
    parts: dict[str, int] = {
        "other arrays" if role == "other" else role: contents.roles[role]
        for role in ROLES
        if contents.roles.get(role)
    }
    rest = (contents.used_bytes or 0) - sum(parts.values())
    if rest > 0:
        parts["everything else"] = rest
    return parts


def table_lines(contents: DeviceContents, when: str) -> Iterator[str]:
    used = "" if contents.used_bytes is None else f": {size(contents.used_bytes)}"
    yield printable(f"{contents.device} {when}{used}")
    for role, part in role_bytes(contents).items():
        yield f"  {size(part):>11}  {role}"
    if contents.holders:
        yield "  Largest holders"
    for holder in contents.holders:
        amount = f"{bound_sign(holder)}{size(holder.bytes)}"
        yield printable(
            f"  {amount:>11}  {holder_name(holder)}   {holder_summary(holder)}".rstrip()
        )
    yield from (f"  {caveat}" for caveat in census_caveats(contents))


def census_caveats(contents: DeviceContents) -> Iterator[str]:
    if contents.upper_bound:
        yield "Arrays that share memory cannot all be told apart, so their sizes are upper bounds."
    elif sum(contents.roles.values()) > (contents.used_bytes or math.inf):
        yield "Arrays count as allocated, though not all of their pages are resident."
    if contents.partial:
        yield "Not every object was measured, so the true figures may be higher."


def holder_summary(holder: Holder) -> str:
    parts = [holder.type]
    if holder.items is not None:
        parts.append(counted(holder.items, "object" if holder.garbage else "item"))
    if holder.arrays > 1:
        parts.append(counted(holder.arrays, "array"))
    if holder.saved_bytes:
        parts.append(f"{size(holder.saved_bytes)} saved for backward")
    return ", ".join(filter(None, parts))
