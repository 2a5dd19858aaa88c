"""Load the sessions in a file of events, or in a sink."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stormlog._profilers.formats.documents import read_document
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.files import StrPath
from stormlog._profilers.formats.identity import IDENTITY
from stormlog._profilers.formats.sessions import (
    STATUSES,
    LoadedTelemetrySession,
    SessionSummary,
    session_from,
)
from stormlog._profilers.formats.sink import FORMAT, MANIFEST, segments_in
from stormlog._profilers.formats.upgrade import legacy_session_id, telemetry_event_from_record

_EVENT_KEYS = ("events", "telemetry_events")


def load_telemetry_events(
    path: StrPath,
    permissive_legacy: bool = True,
    events_key: str | None = None,
    session_id: str | None = None,
) -> list[TelemetryEventV4]:
    """The events of one session, in time order: `session_id`, or else the best and newest."""
    session = choose(load_telemetry_sessions(path, permissive_legacy, events_key), session_id)
    return session.events if session else []


def load_telemetry_sessions(
    path: StrPath, permissive_legacy: bool = True, events_key: str | None = None
) -> list[LoadedTelemetrySession]:
    """Every session in a JSON, JSON Lines or CSV file, a sink's folder or its manifest.

    Completed sessions come first, then the newest. Raises ValueError for a damaged or foreign file.
    """
    path = Path(path)
    if path.is_dir():
        return sink_sessions(path, permissive_legacy)
    warnings: list[str] = []
    return sessions_of(read_document(path, warnings), path, warnings, permissive_legacy, events_key)


def choose(
    sessions: list[LoadedTelemetrySession], session_id: str | None
) -> LoadedTelemetrySession | None:
    if session_id is None:
        return next((one for one in sessions if one.events), sessions[0] if sessions else None)
    for session in sessions:
        if session.summary.session_id == session_id:
            return session
    known = ", ".join(session.summary.session_id for session in sessions) or "none"
    raise ValueError(f"Requested session_id not found: {session_id}. There are: {known}.")


def sessions_of(
    data: Any, path: Path, warnings: list[str], permissive: bool = True, key: str | None = None
) -> list[LoadedTelemetrySession]:
    """The sessions in what was parsed from `path`."""
    if isinstance(data, dict) and data.get("format") == FORMAT:
        return sink_sessions(path.parent, permissive)
    stated = [data.get("session")] if isinstance(data, dict) else _manifest_sessions(path)
    return _grouped({path: (_events(data, path, permissive, key), warnings)}, stated)


def sessions_of_events(events: list[TelemetryEventV4], path: Path) -> list[LoadedTelemetrySession]:
    return _grouped({path: (events, [])}, [])


def sink_sessions(folder: Path, permissive: bool = True) -> list[LoadedTelemetrySession]:
    segments, stated = segments_in(folder).values(), _manifest_sessions(folder / "*.jsonl")
    if not (segments or stated):
        raise ValueError(f"Cannot read {folder}: it has no segments and no sessions of a sink.")
    files = {}
    for path in segments:
        warnings: list[str] = []
        # A live writer may have just made it, or just pruned it.
        with suppress(FileNotFoundError):
            if path.stat().st_size:
                files[path] = _events(read_document(path, warnings), path, permissive), warnings
    sessions = _grouped(files, stated)
    seen = {session.summary.session_id for session in sessions}
    empty = [s for s in map(session_from, stated) if s and s.session_id not in seen]
    return _best_first([*sessions, *(LoadedTelemetrySession(summary, []) for summary in empty)])


def _manifest_sessions(segment: Path) -> list[Any]:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if segment.suffix == ".jsonl":
            return list(json.loads((segment.parent / MANIFEST).read_bytes())["sessions"])
    return []


def _events(
    data: Any, path: Path, permissive: bool, key: str | None = None
) -> list[TelemetryEventV4]:
    if isinstance(data, dict):
        lists = [data[name] for name in ([key] if key else _EVENT_KEYS) if name in data]
        single = not key and data.keys() & {"timestamp", "timestamp_ns"}
        data = lists[0] if lists else [data] if single else None
    if not isinstance(data, list):
        wanted = f"list named {key}" if key else "telemetry events"
        raise ValueError(f"Cannot read {path}: it holds no {wanted}.")
    events = []
    # The segments of a sink are one source, and so one session if they name none.
    session_id = legacy_session_id(path.resolve().parent if path.suffix == ".jsonl" else data[:1])
    for number, record in enumerate(data, 1):
        try:
            events.append(
                telemetry_event_from_record(record, permissive, default_session_id=session_id)
            )
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: record {number}: {error}.") from None
    return events


def _grouped(
    files: dict[Path, tuple[list[TelemetryEventV4], list[str]]], stated: list[Any]
) -> list[LoadedTelemetrySession]:
    known = {summary.session_id: summary for summary in map(session_from, stated) if summary}
    events: dict[str, list[TelemetryEventV4]] = defaultdict(list)
    sources: dict[str, dict[Path, list[str]]] = defaultdict(dict)
    for path, (found, warnings) in files.items():
        for event in found:
            events[event.session_id].append(event)
            sources[event.session_id][path] = warnings
    sessions = []
    for session_id, own in events.items():
        own.sort(key=lambda event: event.timestamp_ns)
        paths = sources[session_id]
        summary = known.get(session_id) or _inferred(own, next(iter(paths)))
        warnings = [warning for each in paths.values() for warning in each]
        sessions.append(LoadedTelemetrySession(summary, own, list(map(str, paths)), warnings))
    return _best_first(sessions)


def _inferred(events: list[TelemetryEventV4], path: Path) -> SessionSummary:
    stops = [event.timestamp_ns for event in events if event.event_type == "stop"]
    return SessionSummary(
        status="completed" if stops else "incomplete",
        started_at_ns=events[0].timestamp_ns,
        ended_at_ns=max(stops, default=None),
        source=f"artifact:{path.name}",
        **{name: getattr(events[0], name) for name in ("session_id", "host", "pid", *IDENTITY)},
    )


def _best_first(sessions: Iterable[LoadedTelemetrySession]) -> list[LoadedTelemetrySession]:
    return sorted(
        sessions, key=lambda one: (STATUSES.index(one.summary.status), -one.summary.started_at_ns)
    )
