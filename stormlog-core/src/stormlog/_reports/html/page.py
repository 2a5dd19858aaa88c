"""The report as one HTML file."""

import base64
import hashlib
import math
import re
from datetime import datetime, timezone
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from stormlog._analysis.report import Report
from stormlog._base.text import counted, duration, printable, shortened, size
from stormlog._base.version import __version__
from stormlog._model.peak_blocks import is_notable
from stormlog._model.recording import Recording
from stormlog._model.records import Location
from stormlog._reports import peaks, words
from stormlog._reports.charts import Chart, Charts, Lane, charts_of
from stormlog._reports.heat_map import HeatMap, heat_maps
from stormlog._reports.html.flame import ROLE_COLORS, flame_graphs
from stormlog._reports.layout import whole_peak
from stormlog._reports.scales import COLORS, HEAT_COLORS, Unit, byte_unit, time_unit

_LONGEST_TEXT = 4_000
_LONGEST_LABEL = 200
_MOST_PHASES = 200
# Significant digits. They are enough to zoom in on a thousandth of the run.
_TIME_DIGITS, _BYTE_DIGITS = 7, 5
# The end of Plotly's bundle, where it loads its fifty kinds of chart, with a call for each.
_ALL_KINDS = re.compile(r"\.register\(\[((?:[\w$]+\([^(),]*\),?){30,})\]\)")


def write_page(recording: Recording, report: Report, path: Path) -> None:
    charts, maps = charts_of(recording, report), list(heat_maps(recording))
    timelines = [chart for chart in charts.shown if chart.has_timeline]
    headline = words.headline(report)
    report, shown = peaks.without_repeats(report)
    shown = list(filter(is_notable, shown))
    scripts = [_text_of("flame.js")] if shown else []
    scripts += _chart_scripts() if timelines or maps else []

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"size": size, "duration": duration, "counted": counted}
    environment.tests["location"] = lambda value: isinstance(value, Location)
    highest = sorted(enumerate(report.phases), key=lambda each: -each[1].peak_bytes)[:_MOST_PHASES]
    page = environment.get_template("page.html").render(
        report=report,
        words=words,
        started=_started(recording),
        charts=charts,
        timelines=timelines,
        maps=maps,
        data=_data(charts, timelines, maps),
        headline=headline,
        peaks=[(list(whole_peak(peak, report)), flame_graphs(peak)) for peak in shown],
        peak_leads=peaks.explains_the_end(report),
        role_colors=ROLE_COLORS,
        phases=[words.phase_row(use) for _, use in sorted(highest)],
        version=__version__,
        scripts=scripts,
        hashes=list(map(_hash, scripts)),
    )
    path.write_text(page.lstrip(), encoding="utf-8", newline="\n")


def _text_of(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _chart_scripts() -> list[str]:
    """Loading Plotly's maps and 3D charts would take most of the page's time, so page.js chooses.

    A bundle that ends in another way is left as it is, and draws the same.
    """

    def on_request(kinds: re.Match[str]) -> str:
        return f".loaders=[{','.join(f'()=>{call}' for call in kinds[1].split(','))}]"

    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    return [_ALL_KINDS.sub(on_request, plotly), _text_of("page.js")]


def _as_text(value: Any) -> Any:
    """The template escapes markup. This deals with control codes and endless strings."""
    if hasattr(value, "__html__"):
        return value
    return printable(shortened(str(value), _LONGEST_TEXT))


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _started(recording: Recording) -> str | None:
    # Another tool's file may have no clock, or one that counts in other units.
    if not 1e9 < recording.started_unix_s < 1e10:
        return None
    return f"{datetime.fromtimestamp(recording.started_unix_s, timezone.utc):%Y-%m-%d %H:%M} UTC"


class _Axis:
    """Turns figures into a unit, with no more digits than can be seen."""

    def __init__(self, unit: Unit, highest: float, digits: int) -> None:
        self.unit = unit
        self._decimals = digits - math.ceil(math.log10(unit.of(highest) or 1))

    def __call__(self, values: Any) -> Any:
        return np.round(self.unit.of(np.asarray(values, float)), self._decimals).tolist()


def _data(charts: Charts, timelines: list[Chart], maps: list[HeatMap]) -> dict[str, Any]:
    """What page.js draws, in the units of its axes."""
    x = _Axis(time_unit(charts.end_s), charts.end_s, _TIME_DIGITS)
    return {
        "timeUnit": x.unit.name,
        "end": x(charts.end_s),
        "colors": COLORS,
        "heatColors": HEAT_COLORS.title(),
        "charts": [_chart_data(chart, x) for chart in timelines],
        "maps": [_map_data(each, x) for each in maps],
    }


def _chart_data(chart: Chart, x: _Axis) -> dict[str, Any]:
    y = _Axis(byte_unit(chart.ceiling_bytes), chart.ceiling_bytes, _BYTE_DIGITS)

    def points(*some: Any) -> dict[str, Any]:
        return {"x": x([p.time_s for p in some]), "y": y([p.bytes for p in some])}

    def lane(each: Lane) -> dict[str, Any]:
        label = printable(shortened(each.label, _LONGEST_LABEL))
        spans = x([(span.start_s, span.end_s) for span in each.spans])
        return {"kind": each.kind, "label": label, "spans": spans}

    return {
        "unit": y.unit.name,
        "ceiling": y(chart.ceiling_bytes),
        "times": x(chart.times_s),
        "layers": [
            {"label": p.label, "color": p.color, "y": y(p.values), "isOffScale": p.is_off_scale}
            for p in chart.layers
        ],
        "peak": points(chart.peak) | {"label": f"peak {size(chart.peak.bytes)}"},
        "spikes": points(*chart.spikes),
        "limits": [{"label": mark.label, "at": y(mark.at)} for mark in chart.limits],
        "failures": [{"label": mark.label, "at": x(mark.at)} for mark in chart.failures],
        "forecast": chart.forecast and points(chart.forecast.start, chart.forecast.end),
        "lanes": list(map(lane, chart.lanes)),
    }


def _map_data(heat: HeatMap, x: _Axis) -> dict[str, Any]:
    low, high = heat.color_range
    z = _Axis(byte_unit(high), high, _BYTE_DIGITS - 1)
    return {
        "unit": z.unit.name,
        "ranks": heat.ranks,
        "labels": heat.labels,
        "edges": x(heat.edges_s),
        "range": z([low, high]),
        "levels": [
            [None if math.isnan(level) else level for level in row] for row in z(heat.levels)
        ],
    }
