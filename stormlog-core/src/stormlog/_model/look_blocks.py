"""What is inside a holder, in words."""

from collections.abc import Iterator

from stormlog._base.blocks import GAP, Block, Cell, amount, line, listing
from stormlog._base.text import counted, size
from stormlog._model.inventory import NOT_ALL_MEASURED, bound_sign, bound_words
from stormlog._model.looks import HolderContents, Member
from stormlog._model.records import HOST

_MOST_TYPES = 8
# Less is not worth a remark.
_LEAST_BYTES, _LEAST_SHARE = 16 * 1024, 0.05


def holder_blocks(holder: HolderContents) -> Iterator[Block]:
    yield line(f"{holder.name}: {bound_words(holder)}{size(holder.bytes)}", "title")
    yield line(_summary(holder), "dim", 2)
    if _is_notable(shared := holder.shared_bytes or 0, holder):
        alone = size(holder.bytes - shared)
        yield line(f"Without the {size(shared)} that other names keep too: {alone}", "dim", 2)
    members = [(each, _remarks(each)) for each in holder.children]
    for each in holder.variables:
        members.append((each, Cell(f"{_summary(each)}, a variable that it leads to", "dim")))
    rows = [
        (amount(each.bytes, holder.bytes, bound_sign(each)), Cell(each.name, "code"), remarks)
        for each, remarks in sorted(members, key=lambda pair: -pair[0].bytes)
    ]
    if holder.other_children:
        more = f"{holder.other_children:,} {'more' if rows else 'of next to no size'}"
        rows.append((amount(holder.other_bytes, holder.bytes), Cell(f"({more})"), Cell("")))
    if unlisted := holder.variable_bytes - sum(each.bytes for each in holder.variables):
        other = Cell("(other variables that it leads to)")
        rows.append((amount(unlisted, holder.bytes), other, Cell("")))
    if rows and (own := holder.own_bytes - holder.variable_bytes):
        rows.append((amount(own, holder.bytes), Cell(_own(holder)), Cell("")))
    yield listing(rows, 2)
    if _is_notable(holder.other_bytes, holder):
        yield from _type_blocks(holder)
    if any(each.name.count("[#") > holder.name.count("[#") for each in holder.children):
        yield line("[#N] is a position. It stands for a key that is not shown.", "dim", 2)
    if holder.partial:
        yield line(NOT_ALL_MEASURED, "dim", 2)
    yield GAP


def _own(holder: HolderContents) -> str:
    if holder.shape is not None and _is_notable(_pinned(holder), holder):
        return f"(the {holder.type} itself, and what it pins)"
    has_keys = "dict" in holder.type.lower() or "cache" in holder.type
    return (
        f"(the {holder.type} itself{', and its keys' * has_keys})" if holder.type else "(the rest)"
    )


def _pinned(member: Member) -> int:
    return member.array_bytes - member.visible_bytes


def _type_blocks(holder: HolderContents) -> Iterator[Block]:
    rows = [(each.bytes, each.name, each.count) for each in holder.types]
    if others := rows[_MOST_TYPES:]:
        rest = sum(row[0] for row in others), "other types", sum(row[2] for row in others)
        rows[_MOST_TYPES:] = [rest]
    yield line("By type", indent=2)
    cells = (
        (amount(total, holder.bytes), Cell(name, "code"), Cell(f"{count:,}", "figure"))
        for total, name, count in rows
    )
    yield listing(cells, 2)


def _is_notable(count: int, member: Member) -> bool:
    return count >= max(_LEAST_BYTES, _LEAST_SHARE * member.bytes)


def _summary(member: Member) -> str:
    shape = None if member.shape is None else f"[{', '.join(map(str, member.shape))}]"
    parts = [" ".join(filter(None, (member.type, member.dtype, shape)))]
    if member.items is not None:
        parts.append(counted(member.items, "item" if member.type else "object"))
    if member.arrays and member.shape is None:
        parts.append(counted(member.arrays, "array"))
    parts += (f"{size(n)} on {device}" for device, n in member.devices.items() if device != HOST)
    if member.gradient_bytes:
        parts.append(f"with a gradient of {size(member.gradient_bytes)}")
    if member.saved_bytes:
        parts.append(f"{size(member.saved_bytes)} saved for backward")
    if _is_notable(hidden := _pinned(member), member):
        parts.append(f"{size(hidden)} pinned by {'views' if member.shape is None else 'a view'}")
    if member.opaque_objects:
        parts.append(f"{counted(member.opaque_objects, 'native object')} of unknown size")
    return ", ".join(filter(None, parts))


def _remarks(child: Member) -> Cell:
    text = _summary(child)
    if child.same_as:
        text += f", the same object as {child.same_as}"
    elif _is_notable(shared := child.shared_bytes or 0, child):
        text += f", {size(shared)} kept by other names too"
    elif child.visible_bytes >= _LEAST_BYTES > child.array_bytes:
        text += ", shares memory that is counted in another row"
    elif child.shape and not child.bytes:
        text += ", takes no memory of its own"
    return Cell(text, "dim")
