"""Terminal output in which the user's text stays text."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stormlog._base.text import printable

_WIDEST = 110


def console(**options: Any) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    made = Console(markup=False, emoji=False, highlight=False, **options)
    # In a log file there is no edge to wrap at, and a line that stays whole can be searched for.
    made.width = min(made.width, _WIDEST) if made.is_terminal else 10_000
    return made


def text(content: object, style: str = "") -> Text:
    return Text(printable(str(content)), style=style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Trimmed":
    """A header that starts with ">" gets a right-aligned column."""
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        right = header.startswith(">")
        grid.add_column(
            text(header.lstrip(">")), justify="right" if right else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return Trimmed(grid)


class Trimmed:
    """A table, indented, without the spaces that pad its last column."""

    def __init__(self, grid: Table, indent: int = 0) -> None:
        self._grid, self._indent = grid, indent

    def indented(self, indent: int) -> "Trimmed":
        return Trimmed(self._grid, indent)

    def __rich_console__(self, target: Console, options: Any) -> Iterable[Text]:
        narrower = options.update_width(max(options.max_width - self._indent, 20))
        for segments in target.render_lines(self._grid, narrower, pad=False):
            line = Text.assemble(" " * self._indent, *((s.text, s.style or "") for s in segments))
            line.rstrip()
            yield line
