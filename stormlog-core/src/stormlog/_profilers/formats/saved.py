"""Open any file or folder of 0.4 as sessions of events, whichever shape it was saved in."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stormlog._base.text import MIB, counted, size
from stormlog._model.events import Raised
from stormlog._profilers.formats.documents import parse_document, read_document
from stormlog._profilers.formats.loading import sessions_of, sink_sessions
from stormlog._profilers.formats.recognition import PARTS, bundles_in, folder_kind
from stormlog._profilers.formats.samples import UNNAMED
from stormlog._profilers.formats.sessions import LoadedTelemetrySession, session_from
from stormlog._profilers.formats.sink import MANIFEST
from stormlog._profilers.formats.upgrade import scaled
from stormlog._storage.foreign.input import Input

Record = dict[str, Any]

_SNAPSHOT_KEYS = {"allocated_memory", "cpu_memory_mb", "cpu_memory_bytes", "rss"}


@dataclass
class Saved:
    kind: str
    sessions: list[LoadedTelemetrySession]
    # The file's own top-level figures, such as its history counts.
    stated: Record = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failure: Raised | None = None


def open_saved(source: Input) -> Saved:
    """Raises ValueError or OSError, naming the file."""
    path = source.path
    try:
        if path.is_dir():
            return _folder(path)
        if path.name in PARTS and folder_kind(path.parent):
            return _folder(path.parent)
        warnings: list[str] = []
        return _file(parse_document(source, warnings), path, warnings)
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        if str(error).startswith("Cannot read"):
            raise
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"Cannot read {source.name}: not as 0.4 wrote it ({problem}).") from None


def stated_in(saved: Saved, sessions: list[LoadedTelemetrySession]) -> Record:
    """What the file says of the session as a whole. A file of events says it with the last."""
    stops = [e for session in sessions[:1] for e in session.events if e.event_type == "stop"]
    return {**(stops[-1].metadata if stops else {}), **saved.stated}


def _folder(folder: Path) -> Saved:
    kind = folder_kind(folder)
    if kind == "sink":
        return Saved(kind, sink_sessions(folder))
    if kind:
        saved = (_oom_bundle if kind == "OOM bundle" else _diagnose_bundle)(folder)
        summary = session_from(read_document(folder / MANIFEST, []).get("session"))
        if summary and saved.sessions:
            saved.sessions[0].summary = summary
        return saved
    if not (bundles := bundles_in(folder)):
        raise ValueError(f"Cannot read {folder}: it is neither a sink nor a bundle.")
    saved = _folder(bundles[-1])
    if len(bundles) > 1:
        saved.notes.append(f"This is {bundles[-1].name}, the newest of {len(bundles)} bundles.")
    return saved


def _oom_bundle(folder: Path) -> Saved:
    about, path = read_document(folder / "metadata.json", []), folder / "events.json"
    # A flight recorder keeps whatever dicts it was given.
    records = [r for r in read_document(path, []) if r.keys() & {"timestamp", "timestamp_ns"}]
    raised = Raised(type=str(about["exception_type"]), message=str(about["exception_message"]))
    return Saved("OOM bundle", sessions_of(records, path, []), failure=raised)


def _diagnose_bundle(folder: Path) -> Saved:
    summary = read_document(folder / "diagnostic_summary.json", [])
    path = folder / "telemetry_timeline.json"
    timeline = read_document(path, [])
    on_host = summary["backend"] == "cpu" or summary.get("memory_source") == "process_rss"
    shared = {
        "backend": "cpu" if on_host else summary["backend"],
        "device_id": -1 if on_host else 0,
        "device_total": summary.get("total_bytes") or None,
    }
    records = [{**record, **shared} for record in _timeline(timeline, path)]
    moment = {"timestamp": records[-1]["timestamp"] if records else 0, **shared}
    if summary.get("allocated_bytes") and not records:
        levels = summary["allocated_bytes"], summary.get("reserved_bytes")
        records.append({**moment, "memory_allocated": levels[0], "memory_reserved": levels[1]})
    if summary.get("peak_bytes"):
        records.append({**moment, "type": "peak", "memory_allocated": summary["peak_bytes"]})
    notes = list(_notes(timeline))
    if risks := [name for name, raised in summary.get("risk_flags", {}).items() if raised]:
        notes.append(f"The bundle flags these risks: {', '.join(risks)}.")
    return Saved("diagnose bundle", _whole(records, path), summary, notes)


def _file(data: Any, path: Path, warnings: list[str]) -> Saved:
    keys = data.keys() if isinstance(data, dict) else set()
    if "memory_usage" in keys:
        return _results(data, path)
    if keys >= {"timestamps", "allocated"}:
        return Saved("timeline", _whole(_timeline(data, path), path), notes=list(_notes(data)))
    if "snapshots" in keys:
        moments = ("memory_before", "memory_peak", "memory_after")
        inner = [r[key] for r in data.get("results", ()) for key in moments if r.get(key)]
        return Saved("snapshots", _whole(_snapshots([*data["snapshots"], *inner]), path))
    if keys >= {"optimization_score", "summary"}:
        said = [f"The report says: {gap['description']}" for gap in data.get("gap_analysis", ())]
        return Saved(
            "report", [], notes=["This file is a report. It has no samples to analyse.", *said]
        )
    first = data[0] if isinstance(data, list) and data else None
    if isinstance(first, dict) and first.keys() & _SNAPSHOT_KEYS:
        return Saved("snapshots", _whole(_snapshots(data), path))
    sessions = sessions_of(data, path, warnings)
    if not sessions:
        raise ValueError(f"Cannot read {path}: it holds no events.")
    return Saved("telemetry", sessions)


def _results(data: Record, path: Path) -> Saved:
    """What `tfmemprof` and `jaxmemprof` write. The first counts in MB, the second in bytes."""
    usage, peak = data["memory_usage"], scaled(data, "peak_memory", MIB)
    notes = list(_notes(data))
    if data.get("events") and (sessions := sessions_of(data, path, [])):
        sampled = [e for one in sessions for e in one.events if e.event_type == "sample"]
        if sampled or not usage:
            # A bounded history may have dropped the highest sample.
            if sampled and data.get("history_dropped_samples"):
                top = replace(sampled[-1], event_type="peak", allocator_allocated_bytes=peak or 0)
                sessions[0].events.append(top)
            return Saved("track results", sessions, data, notes)
    times = data.get("timestamps") or []
    if usage and not times:
        notes.append("The file has no timestamps, so its samples are taken as evenly spaced.")
        times = [n * (data.get("duration") or len(usage)) / len(usage) for n in range(len(usage))]
    for level in usage:
        scaled({"memory": level}, "memory")  # raises unless it is a number
    highest = max(filter(None, usage), default=0)
    in_bytes = highest > peak / 1024 if peak else isinstance(data.get("alerts"), int)
    on_host = data.get("memory_source") == "process_rss"
    shared = {"backend": "cpu"} if on_host else {"collector": UNNAMED, "device_id": 0}
    column = "memory_allocated" if in_bytes else "memory_mb"
    records = _zipped({"timestamp": times, column: usage}, path) if highest else []
    if records and peak:
        records.append({"timestamp": times[-1], "type": "peak", "allocator_allocated_bytes": peak})
    sessions = _whole([{**record, **shared} for record in records], path)
    for session in sessions:
        session.summary = session_from(data.get("session")) or session.summary
    return Saved("monitor results", sessions, data, notes)


def _notes(data: Record) -> Iterator[str]:
    if reason := data.get("device_memory_unavailable_reason"):
        yield f"Not measured: device memory ({reason})."
    if data.get("process_memory_bytes") and not (data.get("memory_usage") or data.get("allocated")):
        yield f"At the end the process held {size(data['process_memory_bytes'])} of host memory."
    if dropped := data.get("history_dropped_samples"):
        yield f"The history was full, so it lacks the oldest {counted(dropped, 'sample')}."


def _timeline(data: Record, path: Path) -> list[Record]:
    columns = {"timestamp": data["timestamps"], "memory_allocated": data["allocated"]}
    if data.get("reserved"):
        columns["memory_reserved"] = data["reserved"]
    return _zipped(columns, path)


def _zipped(columns: dict[str, list[Any]], path: Path) -> list[Record]:
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise ValueError(f"Cannot read {path}: its lists differ in length: {sorted(lengths)}.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _snapshots(snapshots: list[Record]) -> list[Record]:
    """A profiler's snapshots: those of its device, or of the host if the device's are all zero."""
    levels = [_level(one, "allocated_memory", "device_memory", "gpu_memory") for one in snapshots]
    if not any(levels):
        return [
            {"timestamp": one["timestamp"], "memory_allocated": _level(one, "rss", "cpu_memory")}
            for one in snapshots
        ]
    records = []
    for one, level in zip(snapshots, levels, strict=True):
        moment = {"timestamp": one["timestamp"], "device_id": one.get("device_id") or 0}
        if "allocated_memory" not in one:
            moment["collector"] = UNNAMED
        others = {name: one.get(name) for name in ("reserved_memory", "inactive_memory")}
        records.append({**moment, **others, "memory_allocated": level})
        if mark := one.get("max_memory_allocated"):
            records.append({**moment, "type": "peak", "memory_allocated": mark})
    return records


def _level(snapshot: Record, *names: str) -> float | None:
    units = ("", 1), ("_bytes", 1), ("_mb", MIB)
    levels = (scaled(snapshot, name + suffix, unit) for name in names for suffix, unit in units)
    return next((float(level) for level in levels if level is not None), None)


def _whole(records: list[Record], path: Path) -> list[LoadedTelemetrySession]:
    """These files are written in one go when sampling is over, so they need no stop event."""
    sessions = sessions_of(records, path, [])
    for session in sessions:
        session.summary = replace(session.summary, status="completed")
    return sessions
