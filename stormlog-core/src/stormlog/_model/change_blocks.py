"""What has changed since the last look, in words."""

from collections.abc import Iterator

from stormlog._base.blocks import Block, Cell, line, listing
from stormlog._base.text import counted, duration, size
from stormlog._model.looks import Changes


def change_blocks(changes: Changes, indent: int = 0) -> Iterator[Block]:
    whole = [_signed(changes.bytes)] if changes.bytes else []
    if changes.items:
        whole.append(f"{'+' if changes.items > 0 else '-'}{counted(abs(changes.items), 'item')}")
    if changes.bytes == 0 and not whole:
        whole.append("the same size")
    heading = f"Since the last look, {duration(changes.ago_s)} ago"
    yield line(f"{heading}: {', '.join(whole) or 'the total is unknown'}", indent=indent)
    rows = [
        (_figure(each.bytes), Cell(each.name, "code"), Cell(each.kind, "dim"))
        for each in changes.largest
    ]
    for total in changes.totals:
        listed = [each.bytes for each in changes.largest if each.kind == total.name]
        if count := total.count - len(listed):
            name = f"({count:,} {'more' if listed else 'of the smaller ones'})"
            rows.append((_figure(total.bytes - sum(listed)), Cell(name), Cell(total.name, "dim")))
    yield listing(rows, 2)


def _signed(count: int) -> str:
    return f"{'-' if count < 0 else '+'}{size(abs(count))}"


def _figure(count: int) -> Cell:
    return Cell(f"{_signed(count):>11}", "figure")
