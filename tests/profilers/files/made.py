"""Small inputs in 0.4's shapes."""

import json

import stormlog.cli
import stormlog.jax.cli
import stormlog.tensorflow.cli
from stormlog.telemetry import telemetry_event_from_record, telemetry_event_to_dict
from support import MIB

GIB = 1024 * MIB
START_S = 1_700_000_000
COMMANDS = {
    "gpumemprof": stormlog.cli,
    "jaxmemprof": stormlog.jax.cli,
    "tfmemprof": stormlog.tensorflow.cli,
}


def run(tool, arguments):
    return COMMANDS[tool].main(arguments)


def event(tick, allocated=GIB, *, reserved=2 * GIB, gap=0, kind="sample", **fields):
    """A reading of a 16 GiB device, a tenth of a second after the one before."""
    record = {
        "session_id": "one",
        "timestamp_ns": START_S * 10**9 + round(tick * 10**8),
        "type": kind,
        "device_id": 0,
        "memory_allocated": allocated,
        "memory_reserved": reserved,
        "device_used": reserved + gap,
        "total_memory": 16 * GIB,
    }
    return telemetry_event_from_record(record | fields)


def phase(tick, action, *path, **fields):
    scope = {"action": action, "name": path[-1], "path": list(path), "scope_id": "/".join(path)}
    return event(tick, kind=f"phase_{action}", metadata={"phase_scope": scope}, **fields)


def record(version=4, **fields):
    made = telemetry_event_to_dict(event(0)) | {"schema_version": version}
    if version < 4:
        made["metadata"] = {}
    if version == 2:
        del made["session_id"]
    return made | fields


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data, default=telemetry_event_to_dict, indent=1))
    return path


def monitored(usage, *, alerts, scale=1):
    """A `tfmemprof monitor` file, or with a count of alerts and a scale, one of `jaxmemprof`."""
    return {
        "peak_memory": max(usage, default=0.0),
        "average_memory": sum(usage) / (len(usage) or 1),
        "duration": len(usage) / 4,
        "memory_usage": [level * scale for level in usage],
        "timestamps": [START_S + tick / 4 for tick in range(len(usage))],
        "alerts": alerts,
    }
