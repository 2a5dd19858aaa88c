"""Blocks as a terminal shows them: in colour, and wrapped within their columns."""

import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stormlog._base.blocks import Block, Look
from stormlog._base.text import printable

_WIDEST, _NARROWEST = 110, 20
_STYLES: dict[Look, str] = {
    "title": "bold",
    "dim": "dim",
    "command": "dim",
    "alarm": "bold red",
    "warning": "bold yellow",
    "success": "bold green",
}


def console(**options: Any) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    made = Console(markup=False, emoji=False, highlight=False, **options)
    # In a log file there is no edge to wrap at, and a line that stays whole can be searched for.
    made.width = min(made.width, _WIDEST) if made.is_terminal else 10_000
    return made


def text(content: str, look: Look = "plain") -> Text:
    return Text(printable(content), style=_STYLES.get(look, ""))


def print_blocks(blocks: Iterable[Block], target: Console | None = None) -> None:
    target = target or console()
    if lines := list(wrapped(blocks, target, target.width)):
        target.print(Text("\n").join(lines), soft_wrap=True)


def for_stderr(blocks: Iterable[Block]) -> str:
    """What `print_blocks` would write there."""
    target = console(stderr=True)
    with target.capture() as captured:
        print_blocks(blocks, target)
    return captured.get()


def wrapped(blocks: Iterable[Block], target: Console, width: int) -> Iterator[Text]:
    """Their lines, without the spaces that pad a last column."""
    for block in blocks:
        if not block.rows:
            continue
        margin, first = " " * block.indent, block.rows[0][0]
        whole = text((margin + first.text).rstrip(), first.look)
        if block.kind == "line" and (first.look == "command" or whole.cell_len <= width):
            yield whole
            continue
        options = target.options.update(width=max(width - block.indent, _NARROWEST), no_wrap=False)
        for segments in target.render_lines(_grid(block), options, pad=False):
            line = Text.assemble(margin, *((each.text, each.style or "") for each in segments))
            line.rstrip()
            yield line


def _grid(block: Block) -> Table:
    grid = Table(box=None, pad_edge=False, show_header=False)
    for cell in block.rows[0]:
        grid.add_column(justify="right" if cell.look == "figure" else "left", overflow="fold")
    for number, row in enumerate(block.rows):
        style = "bold" if block.kind == "table" and not number else None
        grid.add_row(*(text(cell.text, cell.look) for cell in row), style=style)
    return grid
