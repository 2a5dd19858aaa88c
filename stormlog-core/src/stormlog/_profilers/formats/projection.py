"""An event as an immutable record that does not depend on the backend."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from stormlog._profilers.formats.events import COUNTERS, AnyEvent, telemetry_event_to_dict
from stormlog._profilers.formats.files import plain
from stormlog._profilers.formats.identity import IDENTITY
from stormlog._profilers.formats.phases import scope_of
from stormlog._profilers.formats.upgrade import as_events

_INFO = ("start", "stop", "sample", "phase_enter", "phase_exit", "collector_recovered")
_SEVERITY_OF = {
    **dict.fromkeys(_INFO, "info"),
    **{name: name for name in ("warning", "critical", "error")},
    "collector_degraded": "warning",
}


@dataclass(frozen=True)
class ProjectedTelemetryRecord:
    """`record_id` is a hash of the event. The three maps cannot be changed, at any depth."""

    schema_version: int
    record_id: str
    timestamp_ns: int
    observed_timestamp_ns: int
    session_id: str
    source_kind: str
    event_type: str
    stage: str | None
    severity: str | None
    severity_text: str | None
    body: str | None
    resource: Mapping[str, Any] = field(default_factory=dict, hash=False)
    attributes: Mapping[str, Any] = field(default_factory=dict, hash=False)
    correlation: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("resource", "attributes", "correlation"):
            object.__setattr__(self, name, _frozen(getattr(self, name)))


def _frozen(data: Any) -> Any:
    if isinstance(data, Mapping):
        return MappingProxyType({key: _frozen(value) for key, value in data.items()})
    return tuple(map(_frozen, data)) if isinstance(data, list | tuple) else data


def projected_record_to_dict(record: ProjectedTelemetryRecord) -> dict[str, Any]:
    """A copy that can be changed, and written as JSON."""
    return {name: plain(value) for name, value in vars(record).items()}


def project_telemetry_event(event: AnyEvent) -> ProjectedTelemetryRecord:
    """Project an event of any version, or its dict."""
    (upgraded,) = as_events([event])
    record, scope = telemetry_event_to_dict(upgraded), scope_of(upgraded)
    metadata, identity = upgraded.metadata, {name: record[name] for name in IDENTITY}
    backend = metadata.get("backend") or metadata["memory_capabilities"]["backend"]
    stated = metadata.get("severity") if isinstance(metadata.get("severity"), str) else None
    content = json.dumps(plain(record), sort_keys=True, separators=(",", ":"))
    origin = {name: record[name] for name in ("collector", "host", "pid", "device_id")}
    return ProjectedTelemetryRecord(
        schema_version=1,
        record_id=f"telemetry-{hashlib.sha256(content.encode()).hexdigest()[:32]}",
        timestamp_ns=upgraded.timestamp_ns,
        observed_timestamp_ns=upgraded.timestamp_ns,
        session_id=upgraded.session_id,
        source_kind=backend,
        event_type=upgraded.event_type,
        stage=scope.get("name"),
        severity=stated.lower() if stated else _SEVERITY_OF.get(upgraded.event_type),
        severity_text=stated,
        body=upgraded.context,
        resource={"source_kind": backend, **origin, **identity},
        attributes={
            **metadata,
            "sampling.interval_ms": upgraded.sampling_interval_ms,
            **{f"memory.{name.replace('_', '.', 1)}": record[name] for name in COUNTERS},
        },
        correlation={
            "session_id": upgraded.session_id,
            **identity,
            **{
                f"phase.{name}": scope[name]
                for name in ("scope_id", "parent_scope_id", "sequence")
                if scope.get(name) is not None
            },
        },
    )


def project_telemetry_events(events: Iterable[AnyEvent]) -> list[ProjectedTelemetryRecord]:
    """Project each event, in the order given."""
    return [project_telemetry_event(event) for event in events]
