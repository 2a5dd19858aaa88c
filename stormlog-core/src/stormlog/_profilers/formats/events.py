"""Telemetry events of versions 2, 3 and 4, and what makes one valid."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from stormlog._profilers.formats.identity import IDENTITY, check_identity, check_integer

# Each counter, and the capability without which it must be null.
COUNTERS = {
    "allocator_allocated_bytes": "supports_allocator_allocated",
    "allocator_reserved_bytes": "supports_allocator_reserved",
    "allocator_active_bytes": "supports_allocator_active",
    "allocator_inactive_bytes": "supports_allocator_inactive",
    "allocator_change_bytes": "supports_allocator_allocated",
    "device_used_bytes": "supports_device_used",
    "device_free_bytes": "supports_device_free",
    "device_total_bytes": "supports_device_total",
}
# In the order of a CSV file's columns.
FIELDS = (
    *("schema_version", "session_id", "timestamp_ns", "event_type", "collector"),
    *("sampling_interval_ms", "pid", "host", *IDENTITY, "device_id", *COUNTERS),
    *("context", "metadata"),
)
TEXTS = ("session_id", "event_type", "collector", "host")
_LEAST = {"timestamp_ns": 0, "sampling_interval_ms": 0, "pid": -1, "device_id": None}
_NEVER_NULL_BEFORE_V4 = (
    "allocator_allocated_bytes",
    "allocator_reserved_bytes",
    "allocator_change_bytes",
    "device_used_bytes",
)
_LABELS = ("backend", "telemetry_collector", "sampling_source")
_FLAGS = (
    *dict.fromkeys(COUNTERS.values()),
    "supports_native_allocator_history",
    "supports_fragmentation_analysis",
    "supports_allocator_attribution",
    "supports_bounded_profiling",
)


@dataclass
class _Versioned:
    _VERSION: ClassVar[int]

    schema_version: int

    def __post_init__(self) -> None:
        if self.schema_version != self._VERSION:
            raise ValueError(f"{type(self).__name__} needs schema_version={self._VERSION}")
        validate_telemetry_record(vars(self))


@dataclass
class _InSession(_Versioned):
    session_id: str


@dataclass
class _Reading(_Versioned):
    timestamp_ns: int
    event_type: str
    collector: str
    sampling_interval_ms: int
    pid: int
    host: str
    device_id: int
    allocator_allocated_bytes: int | None
    allocator_reserved_bytes: int | None
    allocator_active_bytes: int | None
    allocator_inactive_bytes: int | None
    allocator_change_bytes: int | None
    device_used_bytes: int | None
    device_free_bytes: int | None
    device_total_bytes: int | None
    context: str | None
    job_id: str | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class TelemetryEventV2(_Reading):
    """One reading of a tracker, with no session. An invalid field raises ValueError."""

    _VERSION = 2


# The order of the bases puts session_id second among the positional arguments.
@dataclass
class TelemetryEventV3(_Reading, _InSession):
    """As version 2, with a `session_id`."""

    _VERSION = 3


@dataclass
class TelemetryEventV4(_Reading, _InSession):
    """As version 3, where any counter may be None and `metadata` has `memory_capabilities`."""

    _VERSION = 4


TelemetryEvent = TelemetryEventV4
AnyEvent = TelemetryEventV2 | TelemetryEventV3 | TelemetryEventV4 | Mapping[str, Any]


def telemetry_event_to_dict(event: AnyEvent) -> dict[str, Any]:
    """The event as a record of its own version, ready for JSON."""
    fields = event if isinstance(event, Mapping) else vars(event)
    record = {name: fields[name] for name in FIELDS if name in fields}
    return {**record, "metadata": dict(record["metadata"])}


def capabilities_of(record: Mapping[str, Any], backend: str) -> dict[str, Any]:
    """The `memory_capabilities` that a record's counters show."""
    flags = dict.fromkeys(_FLAGS, False)
    flags |= {flag: True for name, flag in COUNTERS.items() if record.get(name) is not None}
    both = flags["supports_allocator_allocated"] and flags["supports_allocator_reserved"]
    flags["supports_fragmentation_analysis"] = flags["supports_allocator_attribution"] = both
    return dict(zip(_LABELS, (backend, record["collector"], "legacy"), strict=True)) | flags


def validate_telemetry_record(record: Mapping[str, Any]) -> None:
    """Raise ValueError, naming the field, unless this is a valid record of version 2, 3 or 4."""
    if not isinstance(record, Mapping):
        raise ValueError(f"A telemetry record must be a mapping, not {type(record).__name__}")
    version = record.get("schema_version")
    if not isinstance(version, int) or version not in (2, 3, 4):
        raise ValueError(f"Unsupported schema_version: {version!r:.40}; 2, 3 and 4 are known")
    known = set(FIELDS) - ({"session_id"} if version == 2 else set())
    if missing := known.difference(record, IDENTITY):
        raise ValueError(f"Missing required telemetry fields: {', '.join(sorted(missing))}")
    if unknown := record.keys() - known:
        raise ValueError(f"Unknown telemetry fields: {', '.join(sorted(map(str, unknown)))}")
    for name in known.intersection(TEXTS):
        _check_text(name, record[name])
    for name, least in _LEAST.items():
        check_integer(name, record[name], least)
    if not isinstance(record["context"], str | None):
        raise ValueError("context must be a string or null")
    if not isinstance(record["metadata"], Mapping):
        raise ValueError("metadata must be an object")
    check_identity(record)
    _check_counters(record)
    if version == 4:
        _check_capabilities(record)


def _check_text(name: str, value: object) -> None:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{name} must be a non-empty string")


def _check_counters(record: Mapping[str, Any]) -> None:
    required = _NEVER_NULL_BEFORE_V4 if record["schema_version"] < 4 else ()
    for name in COUNTERS:
        if record[name] is not None or name in required:
            check_integer(name, record[name], None if name == "allocator_change_bytes" else 0)
    total = record["device_total_bytes"]
    for name in ("device_used_bytes", "device_free_bytes"):
        if total is not None and (record[name] or 0) > total:
            raise ValueError(f"{name} cannot exceed device_total_bytes")


def _check_capabilities(record: Mapping[str, Any]) -> None:
    stated = record["metadata"].get("memory_capabilities")
    if not isinstance(stated, Mapping):
        raise ValueError("metadata.memory_capabilities is required, and must be an object")
    for name in _LABELS:
        _check_text(f"metadata.memory_capabilities.{name}", stated.get(name))
    for name in _FLAGS:
        if not isinstance(stated.get(name), bool):
            raise ValueError(f"metadata.memory_capabilities.{name} must be true or false")
    for name, flag in COUNTERS.items():
        if record[name] is not None and not stated[flag]:
            raise ValueError(f"{name} must be null, since {flag} is false")
