"""The report's charts as one PNG or SVG picture."""

import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from stormlog._analysis.report import Report
from stormlog._base.text import counted, printable, shortened, size
from stormlog._model.inventory import with_source
from stormlog._model.recording import Recording
from stormlog._model.records import Location
from stormlog._reports import words
from stormlog._reports.charts import Chart, charts_of
from stormlog._reports.heat_map import HeatMap, heat_maps
from stormlog._reports.scales import COLORS, HEAT_COLORS, Unit, byte_unit, time_unit

_WIDTH_IN, _LINE_IN, _CHART_IN, _BAR_IN, _LANE_IN = 10.0, 0.2, 3.1, 1.3, 0.28
_MOST_FINDINGS = 3
_LINE_LENGTH = 110
_HEADROOM = 1.12
_INK, _QUIET, _GRID, _TRACK = "#1b2029", "#5d6675", "#e1e4ea", "#f0f2f5"
_TONES = {"critical": "#c92a32", "high": "#c92a32", "medium": "#a35c00"}
_TITLES_AT = 0.085
_STYLE = {
    "font.size": 9,
    "text.color": _INK,
    # Dollar signs in the user's text are no formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "savefig.dpi": 150,
    "axes.edgecolor": _GRID,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "grid.color": _GRID,
    "xtick.color": _QUIET,
    "ytick.color": _QUIET,
    "legend.frameon": False,
}


class _Line(NamedTuple):
    text: str
    badge: str = ""
    tone: str = _QUIET


def write_picture(recording: Recording, report: Report, path: Path, kind: str) -> None:
    # The user's own settings could ask for TeX, and pyplot would want a display.
    style = matplotlib.style.context(_STYLE, after_reset=True)
    with style, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure(recording, report)
        with open(path, "wb") as file:
            figure.savefig(file, format=kind)


def _figure(recording: Recording, report: Report) -> Any:
    charts, maps = charts_of(recording, report), list(heat_maps(recording))
    lines = [*_verdict(report)]
    if charts.left_out:
        lines.append(_Line(f"Not shown: {counted(charts.left_out, 'less full device')}"))
    if not charts.shown:
        lines.append(_Line("There are no readings to draw."))
    heights = [_LINE_IN * (len(lines) + 4), *(_CHART_IN for _ in maps)]
    heights += (
        _CHART_IN + _LANE_IN * len(c.lanes) if c.has_timeline else _BAR_IN for c in charts.shown
    )
    figure: Any = Figure((_WIDTH_IN, sum(heights)), layout="constrained")
    # Gaps are otherwise a share of the whole height.
    figure.get_layout_engine().set(hspace=0)
    head, *rows = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    step = _LINE_IN / heights[0]
    title = _plain(f"Stormlog: {words.headline(report)}")
    head.text(0.01, 1 - 1.3 * step, title, size=12, weight="bold")
    head.text(0.01, 1 - 2.3 * step, _plain(report.command), color=_QUIET)
    for index, line in enumerate(lines):
        y = 1 - (index + 3.7) * step
        head.text(0.01, y, line.badge, color=line.tone, weight="bold", size=8)
        head.text(_TITLES_AT, y, _plain(line.text), color=_INK if line.badge else _QUIET)

    x = time_unit(charts.end_s)
    for row, heat in zip(rows, maps, strict=False):
        _draw_heat(row, heat, x)
    for row, chart in zip(rows[len(maps) :], charts.shown, strict=True):
        if chart.has_timeline:
            _draw_timeline(row, chart, x, charts.end_s)
        else:
            _draw_moment(row, chart)
    return figure


def _verdict(report: Report) -> Iterator[_Line]:
    for finding in words.alarms(report)[:_MOST_FINDINGS] or report.findings[:_MOST_FINDINGS]:
        yield _Line(finding.title, words.badge(finding), _TONES.get(finding.severity, _QUIET))
        for label, value in words.details(finding):
            if isinstance(value, Location):
                yield _Line(f"{label} {with_source(value)}")
            elif label == "held by":
                yield _Line(f"{label} {value}")


def _plain(text: str) -> str:
    # XML has no way to write the last two code points.
    text = printable(text).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")
    return shortened(text, _LINE_LENGTH)


def _in(unit: Unit) -> str:
    return f"{{x:,g}} {unit.name}"


def _legend(row: Any, axes: Any) -> None:
    handles, labels = axes.get_legend_handles_labels()
    labels = [textwrap.fill(_plain(label), 48) for label in labels]
    row.legend(handles, labels, loc="outside lower left", ncols=4, columnspacing=1.2)


def _draw_timeline(row: Any, chart: Chart, x: Unit, end_s: float) -> None:
    y, end = byte_unit(chart.ceiling_bytes), x.of(end_s) * 1.01
    ratios = [_CHART_IN - 1, *[_LANE_IN * len(chart.lanes)] * bool(chart.lanes)]
    axes, *below = row.subplots(len(ratios), sharex=True, height_ratios=ratios, squeeze=False)[:, 0]
    limits = "".join(f", {limit.label}" for limit in chart.limits)
    axes.set_title(_plain(f"{chart.title}: peak {size(chart.peak.bytes)}{limits}"))
    axes.set(xlim=(0, end), ylim=(0, y.of(chart.ceiling_bytes) * _HEADROOM))
    axes.xaxis.set_major_formatter(_in(x))
    axes.yaxis.set_major_formatter(_in(y))
    axes.grid(axis="y")

    times, top = x.of(chart.times_s), 0.0
    for index, layer in enumerate(each for each in chart.layers if not each.is_off_scale):
        bottom, top = top, top + y.of(layer.values)
        # The outline keeps a thin spike visible, so a lower layer lies over the next one's.
        style = {"color": layer.color, "linewidth": 0.6, "zorder": 1 - index / 100}
        axes.fill_between(times, bottom, top, step="post", label=layer.label, **style)

    def plot(points: list[Any], shape: str, **style: Any) -> None:
        axes.plot([x.of(p.time_s) for p in points], [y.of(p.bytes) for p in points], shape, **style)

    plot([chart.peak], "o", color=_INK, markersize=4, label="peak", clip_on=False)
    if chart.spikes:
        plot(chart.spikes, "^", color=_INK, markersize=4, label="a spike between two samples")
    if ahead := chart.forecast:
        plot([ahead.start, ahead.end], "--", color=_INK, label=ahead.label)
    for limit in chart.limits:
        if limit.at <= chart.ceiling_bytes * _HEADROOM:
            axes.axhline(y.of(limit.at), color=COLORS["limit"], linestyle=":", label=limit.label)
    for index, failure in enumerate(chart.failures):
        axes.axvline(
            x.of(failure.at), color=COLORS["limit"], label=None if index else failure.label
        )
    _legend(row, axes)

    for lanes in below:
        axes.tick_params(bottom=False)
        lanes.set(ylim=(len(chart.lanes) + 0.1, 0), yticks=[])
        lanes.spines["left"].set_visible(False)
        for index, lane in enumerate(chart.lanes):
            bars = [(x.of(span.start_s), x.of(span.end_s - span.start_s)) for span in lane.spans]
            lanes.broken_barh([(0, end)], (index + 0.66, 0.26), color=_TRACK, linewidth=0.6)
            lanes.broken_barh(bars, (index + 0.66, 0.26), color=COLORS[lane.kind], linewidth=0.6)
            lanes.text(0, index + 0.56, _plain(lane.label), color=_QUIET, size=8, in_layout=False)


def _draw_moment(row: Any, chart: Chart) -> None:
    axes, left = row.subplots(), 0.0
    unit = byte_unit(sum(share.bytes for share in chart.at_peak))
    axes.set_title(_plain(f"{chart.title} at the peak"))
    for share in chart.at_peak:
        label = f"{share.label} {size(share.bytes)}"
        axes.barh(0, unit.of(share.bytes), left=left, color=share.color or _GRID, label=label)
        left += unit.of(share.bytes)
    axes.set(yticks=[], xlim=(0, left or 1))
    axes.xaxis.set_major_formatter(_in(unit))
    _legend(row, axes)


def _draw_heat(row: Any, heat: HeatMap, x: Unit) -> None:
    axes, (low, high) = row.subplots(), heat.color_range
    unit, count = byte_unit(high), len(heat.ranks)
    image = axes.imshow(
        unit.of(heat.levels),
        cmap=HEAT_COLORS,
        vmin=unit.of(low),
        vmax=unit.of(high),
        aspect="auto",
        interpolation="nearest",
        extent=(0, x.of(heat.edges_s[-1]), count - 0.5, -0.5),
    )
    ticked = range(0, count, -(-count // 12))
    axes.set_yticks(ticked, [f"rank {heat.ranks[index]}" for index in ticked])
    axes.set_title(heat.title)
    axes.xaxis.set_major_formatter(_in(x))
    row.colorbar(image, format=_in(unit), pad=0.01).outline.set_visible(False)
