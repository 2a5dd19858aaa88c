"""Draw panels with Matplotlib, or with Plotly if they are to be interactive."""

import html
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stormlog._base.lazy import require
from stormlog._base.text import MIB, printable
from stormlog._profilers.formats.files import StrPath, drafted_in_folder

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7f7f7f", "#000000")
_MOST_ROWS, _LONGEST_LABEL, _MOST_MARKERS, _MOST_IN_LEGEND = 25, 40, 60, 16
_TIME, _MEMORY = "Time (s)", "Memory (MB)"


class Lines:
    """For each label, its (time in seconds, bytes). None is a gap, and time starts at the first."""

    def __init__(
        self, title: str, series: Mapping[str, Sequence[tuple[float, float | None]]]
    ) -> None:
        measured = {name: own for name, own in series.items() if any(p[1] is not None for p in own)}
        start_s = min((time_s for own in measured.values() for time_s, _ in own), default=0.0)
        self.title = title
        self.data = {
            name: (
                [t - start_s for t, _ in own],
                [math.nan if n is None else n / MIB for _, n in own],
            )
            for name, own in measured.items()
        }

    def draw(self, axis: Any) -> None:
        axis.set_prop_cycle(color=_COLOURS)
        for name, (times_s, sizes) in self.data.items():
            marker = "." if len(times_s) <= _MOST_MARKERS else None
            axis.plot(times_s, sizes, marker=marker, label=_literal(name))
        axis.update_datalim([(0, 0)])
        axis.autoscale_view()
        axis.set(xlabel=_TIME, ylabel=_MEMORY, ylim=(0, None))
        axis.grid(alpha=0.3)
        if len(self.data) <= _MOST_IN_LEGEND:
            axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    def add_to(self, figure: Any, **cell: int) -> None:
        for name, (times_s, sizes) in self.data.items():
            figure.add_scatter(x=times_s, y=sizes, name=_escaped(name), **cell)
        figure.update_xaxes(title=_TIME, **cell)
        figure.update_yaxes(title=_MEMORY, rangemode="tozero", **cell)


class Bars:
    def __init__(self, title: str, unit: str, values: Mapping[str, float]) -> None:
        self.title, self._unit = _with_count(title, len(values)), unit
        self.data = dict(sorted(values.items(), key=lambda pair: -pair[1])[:_MOST_ROWS])

    def draw(self, axis: Any) -> None:
        bars = axis.barh(range(len(self.data)), list(self.data.values()), color=_COLOURS[0])
        axis.bar_label(bars, list(map(_figure, self.data.values())), padding=3)
        axis.set_yticks(range(len(self.data)), list(map(_literal, self.data)))
        axis.set_xlabel(self._unit)
        axis.invert_yaxis()
        axis.margins(x=0.1)

    def add_to(self, figure: Any, **cell: int) -> None:
        names, values = list(map(_escaped, self.data)), list(self.data.values())
        look = {"orientation": "h", "marker_color": _COLOURS[0], "showlegend": False}
        figure.add_bar(x=values, y=names, name=self._unit, **look, **cell)
        figure.update_xaxes(title=self._unit, **cell)
        figure.update_yaxes(type="category", autorange="reversed", **cell)


class Heatmap:
    """Each column has its own unit, so a cell's colour is its share of the column's largest."""

    def __init__(
        self, title: str, columns: Sequence[str], rows: Mapping[str, Sequence[float]]
    ) -> None:
        self.title, self._columns = _with_count(title, len(rows)), columns
        largest = sorted(rows, key=lambda name: -rows[name][0])[:_MOST_ROWS]
        self.data = {name: row for name, row in rows.items() if name in largest}

    def draw(self, axis: Any) -> None:
        rows = self.data.values()
        scales = [max(map(abs, column)) or 1 for column in zip(*rows, strict=True)]
        shares = [[abs(v) / scale for v, scale in zip(row, scales, strict=True)] for row in rows]
        image = axis.imshow(shares, aspect="auto", cmap="Blues", vmin=0, vmax=1)
        for y, row in enumerate(rows):
            for x, value in enumerate(row):
                colour = "white" if shares[y][x] > 0.6 else "black"
                axis.text(x, y, _figure(value), ha="center", va="center", color=colour)
        axis.set_xticks(range(len(self._columns)), self._columns)
        axis.set_yticks(range(len(rows)), list(map(_literal, self.data)))
        axis.figure.colorbar(image, ax=axis, label="Share of the column's largest")


def _with_count(title: str, count: int) -> str:
    return title if count <= _MOST_ROWS else f"{title} (largest {_MOST_ROWS} of {count})"


def _literal(name: str) -> str:
    text = printable(str(name))
    text = text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"
    # Matplotlib reads what lies between dollar signs as a formula.
    return text.replace("$", r"\$")


def _escaped(name: str) -> str:
    return html.escape(printable(str(name)), quote=False)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _check_data(panels: Sequence[Lines | Bars | Heatmap]) -> None:
    if not (panels and all(panel.data for panel in panels)):
        raise ValueError("No data available for plotting")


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
        figure = pyplot.figure(figsize=size or (10, 1.5 + 3.5 * len(panels)), layout="constrained")
        for row, panel in enumerate(panels, 1):
            panel.draw(figure.add_subplot(len(panels), 1, row, title=panel.title))
        if save_path is not None:
            # pyplot would keep it alive for ever. It can still be changed and saved again.
            pyplot.close(figure)
            with drafted_in_folder(
                save_path if Path(save_path).suffix else f"{save_path}.png"
            ) as draft:
                figure.savefig(draft, dpi=120)
    return figure


def draw_interactive(panels: Sequence[Lines | Bars], save_path: StrPath | None = None) -> Any:
    """A Plotly figure. It is saved as a page that needs no network, or else as a picture."""
    _check_data(panels)
    titles, height = [panel.title for panel in panels], 150 + 350 * len(panels)
    figure = require("plotly.subplots").make_subplots(len(panels), 1, subplot_titles=titles)
    for row, panel in enumerate(panels, 1):
        panel.add_to(figure, row=row, col=1)
    figure.update_layout(template="plotly_white", colorway=_COLOURS, height=height, showlegend=True)
    if save_path is not None and Path(save_path).suffix.lower() in ("", ".html", ".htm"):
        with drafted_in_folder(save_path) as draft:
            figure.write_html(draft)
    elif save_path is not None:
        # Plotly needs a browser to make a picture.
        draw(panels, save_path)
    return figure


def show(figure: Any) -> None:
    if hasattr(figure, "to_html"):
        figure.show()
    elif (pyplot := require("matplotlib.pyplot")).get_backend().lower() != "agg":
        pyplot.show()
