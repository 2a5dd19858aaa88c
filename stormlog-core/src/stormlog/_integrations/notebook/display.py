"""Results as a notebook shows them."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

import attrs

from stormlog._analysis.report import Report
from stormlog._base.blocks import GAP, Block, Cell, Look, line, to_text
from stormlog._base.display import Displayed
from stormlog._base.text import printable, size
from stormlog._capture.inspection import Inventory
from stormlog._model.estimate import Estimate, estimate_blocks
from stormlog._model.records import HOST, Finding
from stormlog._reports.layout import as_argument, finding_blocks, report_blocks

# Inline, since an untrusted notebook loses its style sheets. Colours come from the notebook's
# theme, or suit a light and a dark one.
_BADGE = "color:#fff;font-size:85%;font-weight:600;padding:1px 6px;border-radius:3px;background:"
_CODE = "font:92% ui-monospace,Menlo,monospace;white-space:pre-wrap;overflow-wrap:anywhere"
_STYLES: dict[Look, str] = {
    "title": "font-weight:600",
    "dim": "opacity:.7",
    "code": _CODE,
    "command": _CODE,
    "figure": "font-variant-numeric:tabular-nums;white-space:nowrap",
    "alarm": f"{_BADGE}#c62828",
    "warning": f"{_BADGE}#a85f00",
}
_TABLE = "border-spacing:0;border:0;table-layout:auto;margin:2px 0;font-size:inherit;color:inherit"
_CELL = "padding:1px 12px 1px 0;border:0;vertical-align:baseline"
_BAR = "display:inline-block;height:.7em;border-radius:2px;background:#4c8dd8;width:"
_BAR_PX = 80


@attrs.frozen(repr=False)
class CellReport(Displayed):
    """What `%%stormlog` says after the cell."""

    report: Report
    folder: Path
    changes: Sequence[str]


def changes(before: Mapping[str, float], after: Mapping[str, float]) -> list[str]:
    """A line for each device, accelerators first."""
    return [
        f"{device}: {size(before[device])} before, {size(after[device])} now"
        if device in before
        else f"{device}: {size(after[device])} now"
        for device in sorted(after, key=lambda name: (name == HOST, name))
    ]


def as_text(result: Displayed) -> str:
    return to_text(_blocks(result))


def as_html(result: Displayed) -> str:
    body = "\n".join(_html(block) for block in _blocks(result) if block.rows)
    # Without these classes, MathJax takes what stands between two dollar signs for a formula.
    classes = "stormlog tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="line-height:1.45;max-width:62em">\n{body}\n</div>'


def _blocks(result: Displayed) -> Iterator[Block]:
    match result:
        case Finding():
            yield from finding_blocks(result, indent=0)
        case Inventory():
            yield from result.blocks()
        case Estimate():
            yield from estimate_blocks(result)
        case Report():
            yield from report_blocks(result, is_brief=True)
        case CellReport():
            yield from (*report_blocks(result.report, result.changes, is_brief=True), GAP)
            yield line(f"The timeline: stormlog report {as_argument(result.folder)}", "command", 2)


def _html(block: Block) -> str:
    if block.kind == "line":
        return f'<div style="min-height:.8em">{_span(block.rows[0][0])}</div>'
    body = ""
    for number, row in enumerate(block.rows):
        weight = _STYLES["title"] if block.kind == "table" and not number else ""
        cells = "".join(_td(cell, is_first=not index) for index, cell in enumerate(row))
        body += f'<tr style="background:none;border:0;{weight}">{cells}</tr>'
    return f'<table style="{_TABLE}">{body}</table>'


def _td(cell: Cell, *, is_first: bool) -> str:
    align = "right" if cell.look == "figure" else "left"
    wrap = "white-space:pre" if is_first else ""
    html = f'<td style="{_CELL};text-align:{align};{wrap}">{_span(cell)}</td>'
    if cell.share is not None:
        bar = f'<span style="{_BAR}{max(min(cell.share, 1) * _BAR_PX, 1):.0f}px"></span>'
        html += f'<td style="{_CELL};text-align:left">{bar}</td>'
    return html


def _span(cell: Cell) -> str:
    text = escape(printable(cell.text).rstrip())
    return f'<span style="{_STYLES.get(cell.look, "")}">{text}</span>'
