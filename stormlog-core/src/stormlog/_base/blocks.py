"""Lines and tables, of which every printed result is made. Whatever is in them stays text.

A result is laid out once, and then written for a terminal, as HTML, as Markdown or as plain text.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from stormlog._base.text import counted, printable, size

# A "command" is never wrapped, so that it can be copied.
Look = Literal["plain", "title", "dim", "code", "command", "figure", "alarm", "warning", "success"]


class Cell(NamedTuple):
    text: str
    look: Look = "plain"
    # Of a whole. HTML shows it as a bar.
    share: float | None = None


class Block(NamedTuple):
    # A line has one cell, and a table's first row has its headings.
    kind: Literal["line", "list", "table"]
    rows: list[list[Cell]]
    indent: int


def line(text: str, look: Look = "plain", indent: int = 0) -> Block:
    return Block("line", [[Cell(text, look)]], indent)


GAP = line("")


def listing(rows: Iterable[Iterable[Cell | str]], indent: int = 0) -> Block:
    cells = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in rows]
    return Block("list", cells, indent)


def table(headings: Sequence[str], rows: Iterable[Iterable[Cell | str]], indent: int = 0) -> Block:
    """A heading that starts with ">" is that of a column of figures."""
    cells = listing([[heading.lstrip(">") for heading in headings], *rows]).rows
    for row in cells:
        for column, heading in enumerate(headings):
            if heading.startswith(">"):
                row[column] = row[column]._replace(look="figure")
    return Block("table", cells, indent)


def amount(count: int, whole: float, sign: str = "") -> Cell:
    """As wide as any size, so that lists below each other line up."""
    return Cell(f"{sign + size(count):>11}", "figure", count / max(whole, 1))


def more(things: Sequence[object], shown: int, noun: str, indent: int = 0) -> Iterator[Block]:
    if len(things) > shown:
        yield line(f"and {counted(len(things) - shown, noun)}", "dim", indent)


def to_text(blocks: Iterable[Block]) -> str:
    return "\n".join(text for block in blocks for text in _lines(block)).strip("\n")


def _lines(block: Block) -> Iterator[str]:
    rows = [[cell._replace(text=printable(cell.text)) for cell in row] for row in block.rows]
    widths = [max(len(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.text.rjust(width) if cell.look == "figure" else cell.text.ljust(width)
            for cell, width in zip(row, widths, strict=True)
        )
        yield (" " * block.indent + "  ".join(cells)).rstrip()
