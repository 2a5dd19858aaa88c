"""Projected telemetry records, as in Stormlog 0.4."""

from stormlog._profilers.formats.projection import (
    ProjectedTelemetryRecord,
    project_telemetry_event,
    project_telemetry_events,
    projected_record_to_dict,
)

__all__ = [
    "ProjectedTelemetryRecord",
    "project_telemetry_event",
    "project_telemetry_events",
    "projected_record_to_dict",
]
