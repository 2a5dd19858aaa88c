"""The built-in `exporters` plugin. docs/recording.md and docs/report.md describe its formats."""

import csv
import json
from functools import partial
from pathlib import Path
from typing import Any

from stormlog._base.text import printable
from stormlog._model.interfaces import Exporter
from stormlog._model.recording import Recording, Timeline
from stormlog._plugins.hookspecs import hookimpl
from stormlog._reports.tables import write_parquet

_LABELS = ("host", "pid", "role", "rank", "device", "series", "unit", "kind", "plugin")
_VIEWS = ("html", "perfetto", "png", "svg")


@hookimpl
def stormlog_exporters() -> list[Exporter]:
    return [
        Exporter(name="csv", write=_write_csv),
        Exporter(name="json", write=_write_json),
        Exporter(name="parquet", write=write_parquet),
        *(Exporter(name=name, write=partial(_write_view, name)) for name in _VIEWS),
    ]


def _write_view(name: str, recording: Recording, path: Path) -> None:
    from stormlog._reports.formats import write_view

    write_view(name, recording, path)


def _labels(timeline: Timeline) -> dict[str, Any]:
    series, process = timeline.series, timeline.process
    who = (process.pid, process.role, process.rank) if process else (None, None, None)
    what = (series.device, series.name, series.unit, series.kind, timeline.plugin)
    return dict(zip(_LABELS, (timeline.host, *who, *what), strict=True))


def _columns(timeline: Timeline) -> tuple[list[float], list[float]]:
    values = [int(value) if value.is_integer() else value for value in timeline.values.tolist()]
    return timeline.times_s.round(3).tolist(), values


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_csv(recording: Recording, path: Path) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["time_s", *_LABELS, "value"])
        for timeline in recording.timelines():
            labels = [_as_text(label) for label in _labels(timeline).values()]
            rows = zip(*_columns(timeline), strict=True)
            table.writerows((time_s, *labels, value) for time_s, value in rows)


def _write_json(recording: Recording, path: Path) -> None:
    document = {
        "command": recording.command,
        "started_unix_s": recording.started_unix_s,
        "duration_s": round(recording.duration_s, 3),
        "timelines": [
            _labels(timeline) | dict(zip(("times_s", "values"), _columns(timeline), strict=True))
            for timeline in recording.timelines()
        ],
        "events": [
            {"host": source.manifest.host, "pid": source.process and source.process.pid, **fields}
            for fields, source in recording._events
        ],
    }
    with open(path, "w", encoding="utf-8") as file:
        json.dump(document, file)
