"""What is kept on disk while a tracker runs."""

import json
from pathlib import Path

import pytest
from profilers.files.made import GIB, event, record

import stormlog
from stormlog._profilers.formats.sessions import new_session
from stormlog._profilers.formats.sink import AppendOnlyTelemetrySink
from stormlog.telemetry import load_telemetry_sessions
from stormlog.telemetry_sink import TelemetrySinkConfig


def opened(folder, count, **settings):
    sink, session = (
        AppendOnlyTelemetrySink(TelemetrySinkConfig(folder, **settings)),
        new_session("t"),
    )
    sink.start_session(session)
    for tick in range(count):
        sink.append(record(session_id=session.session_id, timestamp_ns=tick))
    sink.flush()
    return sink


def test_segments_roll_over_and_the_oldest_are_pruned(tmp_path):
    (sink := opened(tmp_path, 10, rollover_max_events=3, retention_max_files=2)).close()
    counts, kept = sink.get_diagnostics(), sum(p.stat().st_size for p in tmp_path.glob("*.jsonl"))
    assert (counts["rollover_count"], counts["pruned_segment_count"]) == (3, 2)
    assert (counts["final_retained_files"], counts["final_retained_bytes"]) == (2, kept)
    assert counts["pruned_bytes"] == kept * 6 // 4
    segments = json.loads((tmp_path / "manifest.json").read_text())["segments"]
    assert [(s["filename"], s["event_count"], s["closed"]) for s in segments] == [
        ("segment-000003.jsonl", 3, True),
        ("segment-000004.jsonl", 1, True),
    ]
    assert [e.timestamp_ns for e in stormlog.load_telemetry_events(tmp_path)] == [6, 7, 8, 9]
    (rollup,) = json.loads((tmp_path / "rollups.json").read_text())["sessions"]
    assert rollup["sample_count"] == 4
    assert rollup["counters"]["allocator_allocated_bytes"]["value"] == GIB


def test_an_abandoned_session_is_interrupted_and_keeps_its_whole_lines(tmp_path):
    opened(tmp_path, 2)
    with (tmp_path / "segment-000001.jsonl").open("a") as file:
        file.write('{"schema_version": 4, "sess')
    opened(tmp_path, 1).close()
    newer, older = load_telemetry_sessions(tmp_path / "manifest.json")
    assert (newer.summary.status, len(newer.events), newer.warnings) == ("completed", 1, [])
    assert (older.summary.status, len(older.events)) == ("interrupted", 2)
    assert "cut short" in older.warnings[0]
    assert (
        stormlog.load_telemetry_events(tmp_path, session_id=older.summary.session_id)
        == older.events
    )
    with pytest.raises(ValueError, match=newer.summary.session_id):
        stormlog.load_telemetry_events(tmp_path, session_id="another")


def test_two_writers_share_a_folder(tmp_path):
    for sink in [opened(tmp_path, 2), opened(tmp_path, 3)]:
        sink.close()
    found = [(one.summary.status, len(one.events)) for one in load_telemetry_sessions(tmp_path)]
    assert found == [("completed", 3), ("completed", 2)]


def test_a_failed_write_leaves_the_session_incomplete_and_raises_nothing(tmp_path):
    sink = opened(tmp_path / "sink", 1, flush_every_events=1)
    (tmp_path / "sink").rename(tmp_path / "away")
    sink.append(record())
    (tmp_path / "away").rename(tmp_path / "sink")
    assert sink.close().status == "incomplete"
    assert load_telemetry_sessions(tmp_path / "sink")[0].summary.status == "incomplete"


def test_a_folder_with_another_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(OSError, match="something else"):
        opened(tmp_path, 1)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "my app"}'


@pytest.mark.parametrize(
    ("error", "is_oom"),
    [
        (MemoryError(), True),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (
            RuntimeError(
                "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."
            ),
            True,
        ),
        (ValueError("the shapes do not match"), False),
    ],
)
def test_out_of_memory_errors_are_told_from_others(error, is_oom):
    classified = stormlog.classify_oom_exception(error)
    assert (classified.is_oom, bool(classified.reason)) == (is_oom, is_oom)


def test_the_flight_recorder_keeps_its_last_events_and_newest_bundles(tmp_path):
    config = stormlog.OOMFlightRecorderConfig(True, str(tmp_path), buffer_size=2, max_dumps=2)
    recorder = stormlog.OOMFlightRecorder(config)
    for tick in (9, 1, 2):
        recorder.record_event(vars(event(tick, tick * GIB // 8)))
    error = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    details = {"reason": "test", "exception": error, "context": None, "backend": "cuda"}
    paths = [Path(recorder.dump(**details, metadata={"odd": object()})) for _ in range(3)]
    assert set(tmp_path.iterdir()) == set(paths[1:])
    for path in (tmp_path, paths[2], paths[2] / "events.json"):
        report = stormlog.analyze(path)
        assert (report.status, report.peak_bytes) == ("oom", GIB // 4)
        assert report.findings[0].evidence["requested_bytes"] == 2 * GIB
    assert stormlog.OOMFlightRecorder(stormlog.OOMFlightRecorderConfig()).dump(**details) is None
