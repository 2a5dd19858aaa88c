"""Lines and tables that can be had as HTML or as plain text. Whatever is in them stays text."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

from stormlog._base.text import printable

Look = Literal["plain", "title", "dim", "code", "figure", "alarm", "warning"]

# Inline, since an untrusted notebook loses its style sheets. Colours come from the notebook's
# theme, or suit a light and a dark one.
_BADGE = "color:#fff;font-size:85%;font-weight:600;padding:1px 6px;border-radius:3px;background:"
_STYLES: dict[Look, str] = {
    "plain": "",
    "title": "font-weight:600",
    "dim": "opacity:.7",
    "code": "font:92% ui-monospace,Menlo,monospace;white-space:pre-wrap;overflow-wrap:anywhere",
    "figure": "font-variant-numeric:tabular-nums;white-space:nowrap",
    "alarm": f"{_BADGE}#c62828",
    "warning": f"{_BADGE}#a85f00",
}
_TABLE = "border-spacing:0;border:0;table-layout:auto;margin:2px 0;font-size:inherit;color:inherit"
_CELL = "padding:1px 12px 1px 0;border:0;vertical-align:baseline"
_BAR = "display:inline-block;height:.7em;border-radius:2px;background:#4c8dd8;width:"
_BAR_PX = 80


class Words(NamedTuple):
    text: str
    look: Look = "plain"


class Bar(NamedTuple):
    """Plain text leaves it out."""

    share: float


class Line(NamedTuple):
    parts: Sequence[Words]
    starts_paragraph: bool = False


class Table(NamedTuple):
    rows: Sequence[Sequence[Words | Bar]]
    has_headings: bool = False


Block = Line | Table


def to_html(blocks: Iterable[Block]) -> str:
    body = "\n".join(_line(b) if isinstance(b, Line) else _table(b) for b in blocks)
    # Without these classes, MathJax takes what stands between two dollar signs for a formula.
    classes = "stormlog tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="line-height:1.45;max-width:62em">\n{body}\n</div>'


def _span(part: Words | Bar) -> str:
    if isinstance(part, Bar):
        return f'<span style="{_BAR}{max(min(part.share, 1) * _BAR_PX, 1):.0f}px"></span>'
    return f'<span style="{_STYLES[part.look]}">{escape(printable(part.text))}</span>'


def _line(line: Line) -> str:
    space = "margin-top:.8em" if line.starts_paragraph else ""
    return f'<div style="{space}">{" ".join(map(_span, line.parts))}</div>'


def _table(table: Table) -> str:
    def cell(part: Words | Bar, is_first: bool) -> str:
        align = "right" if isinstance(part, Words) and part.look == "figure" else "left"
        wrap = "white-space:pre" if is_first else ""
        return f'<td style="{_CELL};text-align:{align};{wrap}">{_span(part)}</td>'

    body = ""
    for number, row in enumerate(table.rows):
        weight = _STYLES["title"] if table.has_headings and not number else ""
        cells = "".join(cell(part, not index) for index, part in enumerate(row))
        body += f'<tr style="background:none;border:0;{weight}">{cells}</tr>'
    return f'<table style="{_TABLE}">{body}</table>' if body else ""


def to_text(blocks: Iterable[Block]) -> str:
    return "\n".join(line.rstrip() for block in blocks for line in _text_lines(block)).strip("\n")


def _text_lines(block: Block) -> Iterator[str]:
    if isinstance(block, Line):
        yield "\n" * block.starts_paragraph + "  ".join(printable(p.text) for p in block.parts)
        return
    rows = [
        [Words(printable(part.text), part.look) for part in row if isinstance(part, Words)]
        for row in block.rows
    ]
    widths = [max(len(part.text) for part in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "".join(
            "  " + (part.text.rjust if part.look == "figure" else part.text.ljust)(width)
            for part, width in zip(row, widths, strict=True)
        )
