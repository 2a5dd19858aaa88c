"""Bring an event of any version, or of none, to version 4."""

import math
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from stormlog._base.text import MIB
from stormlog._profilers.formats.events import (
    COUNTERS,
    FIELDS,
    AnyEvent,
    TelemetryEventV4,
    capabilities_of,
    validate_telemetry_record,
)
from stormlog._profilers.formats.identity import IDENTITY, resolve_distributed_identity

UNKNOWN_COLLECTOR = "legacy.unknown"

# What a tracker's own events call each counter.
_UNVERSIONED_NAMES = {
    "allocator_allocated_bytes": ("memory_allocated", "allocated_memory"),
    "allocator_reserved_bytes": ("memory_reserved", "reserved_memory"),
    "allocator_active_bytes": ("active_memory",),
    "allocator_inactive_bytes": ("inactive_memory",),
    "allocator_change_bytes": ("memory_change",),
    "device_used_bytes": ("device_used",),
    "device_free_bytes": ("device_free",),
    "device_total_bytes": ("device_total", "total_memory"),
}
_ALL = set(FIELDS)
_BACKEND = re.compile(r"(?<![a-z])(cpu|cuda|rocm|mps|tensorflow|jax)(?![a-z])")


def telemetry_event_from_record(
    record: Mapping[str, Any],
    permissive_legacy: bool = True,
    default_collector: str = UNKNOWN_COLLECTOR,
    default_sampling_interval_ms: int = 0,
    default_session_id: str | None = None,
) -> TelemetryEventV4:
    """Make a version 4 event of a record, or raise ValueError.

    A record with no `schema_version` is taken only with `permissive_legacy`.
    """
    if isinstance(record, Mapping) and "schema_version" not in record:
        if not permissive_legacy:
            raise ValueError("Legacy record conversion is disabled: it has no schema_version")
        fields = _unversioned(record, default_collector, default_sampling_interval_ms)
    elif isinstance(record, Mapping) and record["schema_version"] == 4 and record.keys() == _ALL:
        # The constructor validates it, and a long file is spared a second time.
        event = TelemetryEventV4(**record)
        event.metadata = dict(event.metadata)
        return event
    else:
        validate_telemetry_record(record)
        fields = dict(record)
    metadata = dict(fields["metadata"])
    if "memory_capabilities" not in metadata:
        named = _BACKEND.search(str(fields["collector"]))
        backend = metadata.get("backend") or record.get("backend") or (named and named[1])
        metadata["memory_capabilities"] = capabilities_of(fields, str(backend or "unknown"))
    session_id = fields.get("session_id") or default_session_id
    fields["session_id"] = session_id or legacy_session_id(
        fields["host"], fields["pid"], fields.get("job_id"), fields.get("rank", 0)
    )
    return TelemetryEventV4(**{**fields, "schema_version": 4, "metadata": metadata})


def as_events(events: Iterable[AnyEvent]) -> list[TelemetryEventV4]:
    """Version 4 events of whatever a caller has: any version, dicts or a tracker's own events."""
    return [
        event
        if isinstance(event, TelemetryEventV4)
        else telemetry_event_from_record(_fields_of(event))
        for event in events
    ]


def _fields_of(event: Any) -> Any:
    return event if isinstance(event, Mapping) else getattr(event, "__dict__", event)


def as_tracking_record(event: TelemetryEventV4) -> dict[str, Any]:
    """The other way: the fields of a tracker's own event, as an OOM bundle holds them."""
    shared = ("event_type", "session_id", "device_id", "context", *IDENTITY, "metadata")
    return {
        "timestamp": event.timestamp_ns / 1e9,
        **{name: getattr(event, name) for name in shared},
        **{others[0]: getattr(event, name) for name, others in _UNVERSIONED_NAMES.items()},
    }


def legacy_session_id(*origin: object) -> str:
    return f"legacy-{uuid.uuid5(uuid.NAMESPACE_URL, ascii(origin))}"


def _unversioned(record: Mapping[str, Any], collector: str, interval_ms: int) -> dict[str, Any]:
    timestamp_ns = scaled(record, "timestamp_ns")
    if timestamp_ns is None and (timestamp_ns := scaled(record, "timestamp", 10**9)) is None:
        raise ValueError("Legacy record is missing a valid timestamp")
    if not isinstance(nested := record.get("metadata") or {}, Mapping):
        raise ValueError("metadata must be an object")
    flat = {key[9:]: value for key, value in record.items() if str(key).startswith("metadata_")}
    metadata = {**flat, **nested}
    device_id = _device_id(record)
    return {
        "session_id": record.get("session_id"),
        "timestamp_ns": timestamp_ns,
        "event_type": record.get("event_type") or record.get("type") or "sample",
        "collector": record.get("collector") or _collector(record, metadata, collector),
        "sampling_interval_ms": record.get("sampling_interval_ms", interval_ms),
        "pid": record.get("pid", metadata.get("pid", -1)),
        "host": record.get("host") or metadata.get("host") or "unknown",
        **resolve_distributed_identity(
            **{name: record.get(name) for name in IDENTITY}, metadata=metadata, env={}
        ),
        "device_id": device_id,
        **_counters({**metadata, **record}),
        "context": record.get("context", record.get("message")),
        "metadata": metadata,
    }


def scaled(record: Mapping[str, Any], name: str, scale: int = 1) -> int | None:
    value = record.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{name} must be a number, not {value!r:.40}")
    if isinstance(value, float) and not math.isfinite(value * scale):
        raise ValueError(f"{name} must be finite, not {value}")
    return int(value * scale)


def _counters(record: Mapping[str, Any]) -> dict[str, int | None]:
    counters = dict.fromkeys(COUNTERS)
    for name, others in _UNVERSIONED_NAMES.items():
        values = (scaled(record, other) for other in (name, *others))
        counters[name] = next((value for value in values if value is not None), None)
    if counters["allocator_allocated_bytes"] is None:
        counters["allocator_allocated_bytes"] = scaled(record, "memory_mb", MIB)
    # A record that states its collector's abilities has left out what it means to.
    if "memory_capabilities" in record:
        return counters
    allocated, total = counters["allocator_allocated_bytes"], counters["device_total_bytes"]
    defaults = {
        "allocator_reserved_bytes": allocated,
        "allocator_change_bytes": None if allocated is None else 0,
        "device_used_bytes": allocated,
    }
    for name, value in defaults.items():
        if not record.keys() & {name, *_UNVERSIONED_NAMES[name]}:
            counters[name] = value
    used = counters["device_used_bytes"]
    if counters["device_free_bytes"] is None and total is not None and used is not None:
        counters["device_free_bytes"] = max(total - used, 0)
    return counters


def _device_id(record: Mapping[str, Any]) -> int:
    if (number := scaled(record, "device_id")) is not None:
        return number
    device = str(record.get("device", "cpu")).lower()
    index = device.rpartition(":")[2]
    return -1 if "cpu" in device else int(index) if index.isdecimal() else 0


def _collector(record: Mapping[str, Any], metadata: Mapping[str, Any], default: str) -> str:
    backend = record.get("backend") or metadata.get("backend")
    if backend in ("cpu", "cuda", "rocm", "mps"):
        return f"stormlog.{backend}_tracker"
    if default != UNKNOWN_COLLECTOR:
        return default
    if "memory_mb" in record:
        return "stormlog.tensorflow.memory_tracker"
    if "memory_allocated" in record:
        return f"stormlog.{'cpu' if _device_id(record) < 0 else 'cuda'}_tracker"
    return default
