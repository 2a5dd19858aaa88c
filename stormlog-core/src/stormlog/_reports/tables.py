"""A recording's samples as one table: CSV, JSON or Parquet."""

import csv
import json
from pathlib import Path
from typing import Any

from stormlog._base.lazy import require
from stormlog._base.text import printable
from stormlog._model.format import FORMAT_VERSION
from stormlog._model.recording import Recording, Timeline

# Each with pyarrow's name for its type. The times and the value follow.
_LABELS = {
    "run_id": "string",
    "run": "string",
    "command": "string",
    "host": "string",
    "pid": "int64",
    "reuse": "int32",
    "role": "string",
    "rank": "int32",
    "restart": "int32",
    "device": "string",
    "series": "string",
    "unit": "string",
    "kind": "string",
    "plugin": "string",
}
# Those of CSV and JSON.
_SHORT_LABELS = ("host", "pid", "role", "rank", "device", "series", "unit", "kind", "plugin")
_ROWS_IN_GROUP = 250_000


def _write_parquet(recording: Recording, path: Path) -> None:
    arrow, parquet = require("pyarrow"), require("pyarrow.parquet")
    figures = {"time": arrow.timestamp("ms", "UTC"), "time_s": "float64", "value": "float64"}
    schema = arrow.schema((_LABELS | figures).items(), {"stormlog_format": str(FORMAT_VERSION)})
    # Given a file and not its name, pyarrow leaves the errors to Python and takes it for no URL.
    with open(path, "wb") as file, parquet.ParquetWriter(file, schema, compression="zstd") as out:
        group: list[Any] = []
        rows = 0
        # In this order, a query for one series skips most row groups.
        for timeline in sorted(recording.timelines(), key=lambda timeline: timeline.series.name):
            labels, count = _labels(recording, timeline), len(timeline.values)
            columns = [
                arrow.repeat(arrow.scalar(_valid(labels[name]), schema.field(name).type), count)
                for name in _LABELS
            ]
            unix_ms = ((timeline.times_s + recording.started_unix_s) * 1000).round().astype("int64")
            # Another tool's file may have no dates.
            dates = unix_ms if recording.started_unix_s else arrow.nulls(count, figures["time"])
            columns += [dates, timeline.times_s.round(3), timeline.values]
            group.append(arrow.record_batch(columns, schema=schema))
            if (rows := rows + count) >= _ROWS_IN_GROUP:
                out.write_table(arrow.Table.from_batches(group))
                group, rows = [], 0
        if group:
            out.write_table(arrow.Table.from_batches(group))


def _labels(recording: Recording, timeline: Timeline) -> dict[str, object]:
    series, process = timeline.series, timeline.process
    who = ("pid", "reuse", "role", "rank", "restart")
    return {
        "run_id": recording._sources[0].manifest.run_id or None,
        "run": recording.path.absolute().name,
        "command": recording.command,
        "host": timeline.host,
        # A device's figure with a pid is that of another job's process.
        **({name: getattr(process, name) for name in who} if process else dict.fromkeys(who)),
        **({} if process else {"pid": series.pid}),
        "device": series.device,
        "series": series.name,
        "unit": series.unit,
        "kind": series.kind,
        "plugin": timeline.plugin,
    }


def _valid(label: object) -> object:
    """Parquet's text is UTF-8, which a file's name need not be."""
    return label.encode(errors="backslashreplace").decode() if isinstance(label, str) else label


def _short_labels(recording: Recording, timeline: Timeline) -> dict[str, object]:
    labels = _labels(recording, timeline)
    return {name: labels[name] for name in _SHORT_LABELS}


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
        table.writerow(["time_s", *_SHORT_LABELS, "value"])
        for timeline in recording.timelines():
            labels = [_as_text(label) for label in _short_labels(recording, timeline).values()]
            rows = zip(*_columns(timeline), strict=True)
            table.writerows((time_s, *labels, value) for time_s, value in rows)


def _write_json(recording: Recording, path: Path) -> None:
    document = {
        "command": recording.command,
        "started_unix_s": recording.started_unix_s,
        "duration_s": round(recording.duration_s, 3),
        "timelines": [
            _short_labels(recording, timeline)
            | dict(zip(("times_s", "values"), _columns(timeline), strict=True))
            for timeline in recording.timelines()
        ],
        "events": [
            {"host": source.manifest.host, "pid": source.process and source.process.pid, **fields}
            for fields, source in recording._events
        ],
    }
    with open(path, "w", encoding="utf-8") as file:
        json.dump(document, file)


WRITERS = {"csv": _write_csv, "json": _write_json, "parquet": _write_parquet}
