"""Events, their upgrade, their projection and their markers."""

import dataclasses
import re

import pytest
from profilers.files.made import GIB, event, phase, record

import stormlog
from stormlog import telemetry
from support import MIB

CLASSES = {2: stormlog.TelemetryEventV2, 3: stormlog.TelemetryEventV3, 4: stormlog.TelemetryEventV4}


@pytest.mark.parametrize("version", CLASSES)
def test_each_version_round_trips_upgrades_and_projects(version):
    given = record(version)
    built = CLASSES[version](**given)
    assert CLASSES[version](*(given[f.name] for f in dataclasses.fields(built))) == built
    assert stormlog.telemetry_event_to_dict(built) == given

    upgraded = stormlog.telemetry_event_from_record(given)
    stated = upgraded.metadata["memory_capabilities"]
    assert (upgraded.schema_version, len(stated)) == (4, 14)
    assert stated["supports_device_total"] and not stated["supports_allocator_active"]
    assert upgraded.session_id.startswith("legacy-" if version == 2 else "one")
    assert stormlog.project_telemetry_event(built) == stormlog.project_telemetry_event(given)


@pytest.mark.parametrize(
    ("version", "change", "named"),
    [
        (4, {"colour": 1}, "colour"),
        (4, {"schema_version": 5}, "schema_version"),
        (4, {"allocator_reserved_bytes": -1}, "allocator_reserved_bytes"),
        (4, {"device_used_bytes": 17 * GIB}, "device_used_bytes"),
        (4, {"allocator_active_bytes": 1}, "supports_allocator_active"),
        (4, {"metadata": {}}, "memory_capabilities"),
        (4, {"pid": True}, "pid"),
        (4, {"rank": 1}, "world_size"),
        (3, {"allocator_allocated_bytes": None}, "allocator_allocated_bytes"),
        (2, {"session_id": "one"}, "session_id"),
    ],
)
def test_an_invalid_record_is_refused_by_its_field(version, change, named):
    for check in (stormlog.validate_telemetry_record, stormlog.telemetry_event_from_record):
        with pytest.raises(ValueError, match=named):
            check(record(version, **change))


def test_a_record_with_no_version_is_filled_in():
    old = {"timestamp": 1.5, "memory_mb": 3, "device": "/GPU:1", "message": "hi", "metadata_a": 1}
    new = stormlog.telemetry_event_from_record(old)
    assert (new.timestamp_ns, new.device_id, new.context) == (1_500_000_000, 1, "hi")
    assert new.allocator_allocated_bytes == new.device_used_bytes == 3 * MIB
    assert (new.pid, new.host, new.event_type, new.metadata["a"]) == (-1, "unknown", "sample", 1)
    assert stormlog.telemetry_event_from_record({"timestamp": 1}).allocator_allocated_bytes is None
    with pytest.raises(ValueError, match="disabled"):
        stormlog.telemetry_event_from_record(old, permissive_legacy=False)


def test_a_projection_is_immutable_and_named_for_its_content():
    first, same, other = telemetry.project_telemetry_events(
        [phase(0, "enter", "train"), phase(0, "enter", "train"), event(0, kind="warning")]
    )
    assert re.fullmatch("telemetry-[0-9a-f]{32}", first.record_id)
    assert first.record_id == same.record_id != other.record_id
    assert (first.stage, first.source_kind, other.severity) == ("train", "cuda", "warning")
    assert first.attributes["memory.allocator.allocated_bytes"] == GIB
    with pytest.raises(TypeError):
        first.attributes["phase_scope"]["name"] = "test"


def test_identity_comes_from_arguments_then_the_first_launcher():
    slurm = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "j"}

    def identity(**given):
        return tuple(stormlog.resolve_distributed_identity(**given).values())

    assert identity(env={}) == (None, 0, 0, 1)
    assert identity(env=slurm) == ("j", 5, 1, 8)
    assert identity(env={**slurm, "RANK": "2", "WORLD_SIZE": "4"}) == ("j", 2, 2, 4)
    assert identity(env=slurm, rank=3, job_id="k") == ("k", 3, 1, 8)
    with pytest.raises(ValueError, match="world_size"):
        identity(env={}, rank=2, world_size=2)


def test_markers_show_alerts_and_phases_even_one_that_never_ended():
    events = [
        event(0, kind="start"),
        phase(1, "enter", "train"),
        phase(2, "enter", "train", "step"),
        phase(3, "exit", "train", "step"),
        event(4),
        event(5, kind="error", context="full", metadata={"oom_reason": "MemoryError"}),
    ]
    markers = stormlog.derive_timeline_markers(events)
    assert [(marker.kind, marker.label, marker.end_ns) for marker in markers] == [
        ("lifecycle", "Tracking started", None),
        ("phase", "Phase: train", events[5].timestamp_ns),
        ("phase", "Phase: train / step", events[3].timestamp_ns),
        ("oom", "full", None),
    ]
    assert len(stormlog.derive_timeline_markers(events, include_phase_markers=False)) == 2
