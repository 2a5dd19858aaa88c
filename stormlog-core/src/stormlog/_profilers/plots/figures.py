"""Draw panels with Matplotlib, or with Plotly if they are to be interactive."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stormlog._base.lazy import require
from stormlog._base.text import MIB, printable
from stormlog._profilers.formats.files import StrPath

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7f7f7f", "#000000")
_MOST_ROWS = 25
_LONGEST_LABEL = 40
_MOST_MARKERS = 60
_MOST_IN_LEGEND = 16
_TIME, _MEMORY = "Time (s)", "Memory (MB)"


@dataclass(frozen=True)
class Lines:
    """For each label, its (time in seconds, bytes). None is a gap, and time starts at the first."""

    title: str
    series: Mapping[str, Sequence[tuple[float, float | None]]]

    def traces(self) -> list[tuple[str, list[float], list[float], str]]:
        measured = {
            label: points
            for label, points in self.series.items()
            if any(size is not None for _, size in points)
        }
        start = min((when for points in measured.values() for when, _ in points), default=0.0)
        return [
            (
                label,
                [when - start for when, _ in points],
                [math.nan if size is None else size / MIB for _, size in points],
                _COLOURS[index % len(_COLOURS)],
            )
            for index, (label, points) in enumerate(measured.items())
        ]


@dataclass(frozen=True)
class Bars:
    title: str
    unit: str
    values: Mapping[str, float]

    def largest(self) -> tuple[str, list[str], list[float]]:
        names = sorted(self.values, key=lambda name: -self.values[name])[:_MOST_ROWS]
        title = _with_count(self.title, len(self.values))
        return title, names, [self.values[name] for name in names]


@dataclass(frozen=True)
class Heatmap:
    """Each column has its own unit, so a cell's colour is its share of the column's largest."""

    title: str
    columns: Sequence[str]
    rows: Mapping[str, Sequence[float]]


def _with_count(title: str, count: int) -> str:
    return title if count <= _MOST_ROWS else f"{title} (largest {_MOST_ROWS} of {count})"


def _short(text: str) -> str:
    text = printable(str(text))
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def _literal(text: str) -> str:
    """Matplotlib reads what lies between dollar signs as a formula."""
    return _short(text).replace("$", r"\$")


def draw(
    panels: Sequence[Lines | Bars | Heatmap],
    save_path: StrPath | None = None,
    *,
    style: str = "default",
    size: tuple[float, float] | None = None,
) -> Any:
    """A Matplotlib figure, with the panels above each other."""
    _check_data(panels)
    pyplot = require("matplotlib.pyplot")
    with pyplot.style.context(style):
        size = size or (10, 1.5 + 3.5 * len(panels))
        figure, axes = pyplot.subplots(
            len(panels), figsize=size, squeeze=False, layout="constrained"
        )
        for panel, (axis,) in zip(panels, axes, strict=True):
            if isinstance(panel, Lines):
                _draw_lines(axis, panel)
            elif isinstance(panel, Bars):
                _draw_bars(axis, panel)
            else:
                _draw_heatmap(axis, panel)
        if save_path is not None:
            # pyplot would keep it alive for ever. It can still be changed and saved again.
            pyplot.close(figure)
            figure.savefig(_in_folder(save_path), dpi=120)
    return figure


def _check_data(panels: Sequence[Lines | Bars | Heatmap]) -> None:
    contents = [
        p.traces() if isinstance(p, Lines) else p.values if isinstance(p, Bars) else p.rows
        for p in panels
    ]
    if not (contents and all(contents)):
        raise ValueError("No data available for plotting")


def _in_folder(path: StrPath) -> Path:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _draw_lines(axis: Any, panel: Lines) -> None:
    traces = panel.traces()
    for label, times, sizes, colour in traces:
        marker = "." if len(times) <= _MOST_MARKERS else None
        axis.plot(times, sizes, color=colour, marker=marker, label=_literal(label))
    axis.set(title=panel.title, xlabel=_TIME, ylabel=_MEMORY)
    axis.update_datalim([(0, 0)])
    axis.autoscale_view()
    axis.set_ylim(bottom=0)
    axis.grid(alpha=0.3)
    if len(traces) <= _MOST_IN_LEGEND:
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_bars(axis: Any, panel: Bars) -> None:
    title, names, values = panel.largest()
    bars = axis.barh(range(len(names)), values, color=_COLOURS[0])
    axis.bar_label(bars, [_figure(value) for value in values], padding=3)
    axis.set_yticks(range(len(names)), [_literal(name) for name in names])
    axis.set(title=title, xlabel=panel.unit)
    axis.invert_yaxis()
    axis.margins(x=0.1)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _draw_heatmap(axis: Any, panel: Heatmap) -> None:
    largest = sorted(panel.rows, key=lambda name: -panel.rows[name][0])[:_MOST_ROWS]
    names = [name for name in panel.rows if name in largest]
    rows = [panel.rows[name] for name in names]
    scales = [max(map(abs, column)) or 1 for column in zip(*rows, strict=True)]
    shares = [[abs(v) / scale for v, scale in zip(row, scales, strict=True)] for row in rows]
    image = axis.imshow(shares, aspect="auto", cmap="Blues", vmin=0, vmax=1)
    for y, row in enumerate(rows):
        for x, value in enumerate(row):
            colour = "white" if shares[y][x] > 0.6 else "black"
            axis.text(x, y, _figure(value), ha="center", va="center", color=colour)
    axis.set_xticks(range(len(panel.columns)), panel.columns)
    axis.set_yticks(range(len(names)), [_literal(name) for name in names])
    axis.set_title(_with_count(panel.title, len(panel.rows)))
    axis.figure.colorbar(image, ax=axis, label="Share of the column's largest")


def draw_interactive(panels: Sequence[Lines | Bars], save_path: StrPath | None = None) -> Any:
    """A Plotly figure. It is saved as a page that needs no network, or else as a picture."""
    _check_data(panels)
    titles = [panel.largest()[0] if isinstance(panel, Bars) else panel.title for panel in panels]
    figure = require("plotly.subplots").make_subplots(len(panels), 1, subplot_titles=titles)
    for row, panel in enumerate(panels, 1):
        cell = {"row": row, "col": 1}
        if isinstance(panel, Lines):
            for label, times, sizes, colour in panel.traces():
                name = html.escape(_short(label), quote=False)
                figure.add_scatter(x=times, y=sizes, name=name, line_color=colour, **cell)
            figure.update_xaxes(title=_TIME, **cell)
            figure.update_yaxes(title=_MEMORY, rangemode="tozero", **cell)
        else:
            _, names, values = panel.largest()
            names = [html.escape(printable(str(name)), quote=False) for name in names]
            look = {"orientation": "h", "marker_color": _COLOURS[0], "showlegend": False}
            figure.add_bar(x=values, y=names, name=panel.unit, **look, **cell)
            figure.update_xaxes(title=panel.unit, **cell)
            figure.update_yaxes(type="category", autorange="reversed", **cell)
    figure.update_layout(template="plotly_white", height=150 + 350 * len(panels), showlegend=True)
    if save_path is not None:
        if Path(save_path).suffix.lower() in ("", ".html", ".htm"):
            figure.write_html(_in_folder(save_path))
        else:
            # Plotly needs a browser to make a picture.
            draw(panels, save_path)
    return figure


def show(figure: Any) -> None:
    if hasattr(figure, "to_html"):
        figure.show()
        return
    pyplot = require("matplotlib.pyplot")
    if pyplot.get_backend().lower() != "agg":
        pyplot.show()
