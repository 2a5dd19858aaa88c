"""Blocks as a pull request's comment, in which the user's text stays text.

Only a code span is safe: outside one, GitHub makes mentions, links and emoji even of escaped text.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from stormlog._base.blocks import Block, Cell
from stormlog._base.text import printable, shortened

# A word or a figure to which no renderer gives a meaning.
_PLAIN = re.compile(r"\(?(?:[A-Za-z][A-Za-z'-]*|[+-]?\d[\d,.]*%?)\)?[,.:;]?", re.ASCII)
# GitHub refuses a comment of more than 65,536 characters.
_LONGEST_TEXT = 400


def to_markdown(blocks: Iterable[Block]) -> str:
    paragraphs: list[str] = []
    for kind, run in groupby((block for block in blocks if block.rows), lambda block: block.kind):
        alike = list(run)
        paragraphs += ["\n".join(_items(alike))] if kind == "list" else map(_paragraph, alike)
    return "\n\n".join(filter(None, paragraphs))


def _items(lists: list[Block]) -> Iterator[str]:
    """A row of several cells starts with its label."""
    for block in lists:
        bullet = "  -" if block.indent > lists[0].indent else "-"
        for first, *rest in block.rows:
            label = f"**{_cell(first)}**" if rest else _cell(first)
            yield " ".join(filter(None, (bullet, label, *map(_cell, rest))))


def _paragraph(block: Block) -> str:
    if block.kind == "line":
        cell = block.rows[0][0]
        marks = "#### " if block.indent else "### "
        return _cell(cell) if cell.look in ("plain", "dim") else marks + _cell(cell)
    # A bar ends a cell even within a code span.
    rows = [[_cell(cell).replace("|", "\\|") for cell in row] for row in block.rows]
    rows.insert(1, ["--:" if cell.look == "figure" else "---" for cell in block.rows[0]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(cell: Cell) -> str:
    """A sentence may quote the user, so whatever is not a plain word becomes code."""
    text = shortened(printable(cell.text), _LONGEST_TEXT)
    if cell.look == "code":
        return text and _code(text)
    runs = groupby(text.split(), key=lambda word: bool(_PLAIN.fullmatch(word)))
    return " ".join(" ".join(run) if is_plain else _quoted(" ".join(run)) for is_plain, run in runs)


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{text}{padding}{fence}"


def _quoted(words: str) -> str:
    # The sentence's own punctuation stays outside.
    return _code(words[:-1]) + words[-1] if words[1:] and words[-1] in ",.:;" else _code(words)
