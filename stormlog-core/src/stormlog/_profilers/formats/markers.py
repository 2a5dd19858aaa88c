"""The moments and spans that are worth marking on a timeline."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from stormlog._profilers.formats.events import AnyEvent, TelemetryEventV4
from stormlog._profilers.formats.files import plain
from stormlog._profilers.formats.phases import Span, scope_of, spans_of
from stormlog._profilers.formats.sessions import LoadedTelemetrySession
from stormlog._profilers.formats.upgrade import as_events

# An event type's kind of marker, its severity, and its label if the event has no context.
_MARKED = {
    "start": ("lifecycle", "info", "Tracking started"),
    "stop": ("lifecycle", "info", "Tracking stopped"),
    "warning": ("alert", "warning", "Warning"),
    "critical": ("alert", "critical", "Critical alert"),
    "error": ("alert", "critical", "Error"),
    "collector_degraded": ("collector", "warning", "Collector degraded"),
    "collector_recovered": ("collector", "info", "Collector recovered"),
}


@dataclass(frozen=True)
class TimelineMarker:
    """`kind` is alert, collector, lifecycle, oom or phase. Only a phase has an `end_ns`."""

    session_id: str
    start_ns: int
    end_ns: int | None
    kind: str
    source: str
    severity: str
    label: str
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    event_type: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)


def derive_timeline_markers(
    events: Iterable[AnyEvent], *, include_phase_markers: bool = True
) -> list[TimelineMarker]:
    """The markers of some events, in time order."""
    upgraded = as_events(events)
    markers = [_marker(e, *_MARKED[e.event_type]) for e in upgraded if e.event_type in _MARKED]
    if include_phase_markers:
        markers += map(_phase_marker, spans_of(upgraded))
    return sorted(markers, key=lambda marker: marker.start_ns)


def derive_session_timeline_markers(
    session: LoadedTelemetrySession, *, include_phase_markers: bool = True
) -> list[TimelineMarker]:
    """The markers of a session from `load_telemetry_sessions`."""
    return derive_timeline_markers(session.events, include_phase_markers=include_phase_markers)


def timeline_marker_to_dict(marker: TimelineMarker) -> dict[str, Any]:
    """The marker's fields, ready for JSON."""
    return {name: plain(value) for name, value in vars(marker).items()}


def is_oom(event: TelemetryEventV4) -> bool:
    return event.event_type == "error" and bool(
        event.metadata.keys() & {"oom_reason", "oom_dump_path"}
    )


def _marker(event: TelemetryEventV4, kind: str, severity: str, label: str) -> TimelineMarker:
    return TimelineMarker(
        session_id=event.session_id,
        start_ns=event.timestamp_ns,
        end_ns=None,
        kind="oom" if is_oom(event) else kind,
        source="telemetry_event",
        severity=severity,
        label=event.context or label,
        rank=event.rank,
        local_rank=event.local_rank,
        world_size=event.world_size,
        event_type=event.event_type,
        metadata=dict(event.metadata),
    )


def _phase_marker(span: Span) -> TimelineMarker:
    scope = scope_of(span.entered)
    origin = {key: scope.get(key) for key in ("scope_id", "thread_id", "thread_name", "sequence")}
    return replace(
        _marker(span.entered, "phase", "info", ""),
        end_ns=span.end_ns,
        source="phase_replay",
        label=f"Phase: {span.label}",
        event_type="phase",
        metadata={"phase_path": list(span.path), **origin, "synthetic_end": not span.left},
    )
