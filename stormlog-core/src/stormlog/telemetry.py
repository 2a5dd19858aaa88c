"""Telemetry events, as in Stormlog 0.4."""

from stormlog._profilers.formats.events import (
    TelemetryEvent,
    TelemetryEventV2,
    TelemetryEventV3,
    TelemetryEventV4,
    telemetry_event_to_dict,
    validate_telemetry_record,
)
from stormlog._profilers.formats.identity import resolve_distributed_identity
from stormlog._profilers.formats.loading import load_telemetry_events, load_telemetry_sessions
from stormlog._profilers.formats.projection import (
    ProjectedTelemetryRecord,
    project_telemetry_event,
    project_telemetry_events,
)
from stormlog._profilers.formats.sessions import LoadedTelemetrySession, SessionSummary
from stormlog._profilers.formats.upgrade import telemetry_event_from_record

__all__ = [
    "LoadedTelemetrySession",
    "ProjectedTelemetryRecord",
    "SessionSummary",
    "TelemetryEvent",
    "TelemetryEventV2",
    "TelemetryEventV3",
    "TelemetryEventV4",
    "load_telemetry_events",
    "load_telemetry_sessions",
    "project_telemetry_event",
    "project_telemetry_events",
    "resolve_distributed_identity",
    "telemetry_event_from_record",
    "telemetry_event_to_dict",
    "validate_telemetry_record",
]
