"""What all trackers share, through a collector of the user's."""

import json
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from profilers.classes.apart import python

import stormlog
from stormlog.telemetry import load_telemetry_sessions
from support import MIB, wait_until

FULL = stormlog.DeviceMemorySample(*(mb * MIB for mb in (100, 400, 500, 500, 1000, 100, 0)), 3)


class Card(stormlog.DeviceMemoryCollector):
    def __init__(self, supports=(True,) * 7):
        self.answer = lambda: FULL
        self._supports = supports

    def name(self):
        return "card"

    def is_available(self):
        return bool(self._supports)

    def capabilities(self):
        return stormlog.DeviceMemoryCapabilities(
            "card", "my.card", "test", *self._supports, supports_fragmentation_analysis=True
        )

    def sample(self):
        return self.answer()


def tracking(card, **options):
    return stormlog.MemoryTracker(sampling_interval=0.005, collector=card, **options)


def change(tracker, **counters):
    sample = replace(FULL, **counters)
    tracker.collector.answer = lambda: sample
    with tracker._lock:
        count = len(tracker.get_events("sample"))
    wait_until(lambda: len(tracker.get_events("sample")) > count + 1)


def exported(tracker, folder):
    tracker.export_events(folder / "events.json", "json")
    return stormlog.load_telemetry_events(folder / "events.json")


def test_a_failing_collector_records_no_figure_and_is_retried(tmp_path):
    with tracking(Card()) as tracker:
        change(tracker)
        tracker.collector.answer = lambda: 1 / 0
        (degraded,) = wait_until(lambda: tracker.get_events("collector_degraded"))
        statistics = tracker.get_statistics()
        change(tracker)
    assert (degraded.memory_allocated, statistics["current_memory_allocated"]) == (None, None)
    assert statistics["collector_health_status"] == "unhealthy"
    assert statistics["collector_last_error"] == "division by zero"
    kinds = [event.event_type for event in exported(tracker, tmp_path)]
    assert kinds[kinds.index("collector_degraded") + 1] == "collector_recovered"
    statistics = tracker.get_statistics()
    assert (statistics["telemetry_partial"], statistics["collector_failure_event_count"]) == (0, 1)


def test_the_program_is_told_a_collectors_whole_error_and_no_file_is(tmp_path):
    def fail():
        raise OSError("no card at Zq8vLm2xTr")

    card = Card()
    card.answer = fail
    with tracking(card, enable_oom_flight_recorder=True, oom_dump_dir=str(tmp_path)) as tracker:
        assert tracker.handle_exception(MemoryError("out of memory"))
    assert tracker.get_statistics()["collector_last_error"] == "no card at Zq8vLm2xTr"
    tracker.export_events(tmp_path / "events.json", "json")
    assert not [path for path in tmp_path.rglob("*.*") if "Zq8vLm2xTr" in path.read_text()]


def test_a_hung_collector_holds_up_neither_the_job_nor_the_stop():
    release, card = threading.Event(), Card()
    card.answer = release.wait
    with tracking(card) as tracker, tracker.phase("work"):
        wait_until(lambda: tracker.get_events("collector_degraded"))
        assert tracker.get_statistics()["collector_last_error"] == "a collector hung"
    assert tracker.get_statistics()["current_device_used"] is None
    release.set()
    assert tracker.get_events()[-1].event_type == "stop"


@pytest.mark.parametrize(
    ("counters", "complaint"),
    [
        ({"allocated_bytes": -1}, "allocator_allocated_bytes must be"),
        ({"free_bytes": 0.5}, "device_free_bytes must be"),
        ({"used_bytes": 2000 * MIB}, "cannot exceed"),
    ],
)
def test_an_impossible_sample_is_a_failure(counters, complaint):
    card = Card()
    card.answer = lambda: replace(FULL, **counters)
    with tracking(card) as tracker:
        pass
    statistics = tracker.get_statistics()
    assert complaint in statistics["collector_last_error"]
    assert statistics["peak_memory"] is statistics["peak_device_used"] is None
    assert tracker.get_events("sample") == []


def test_a_missing_counter_degrades_but_the_rest_is_kept(tmp_path):
    with tracking(Card()) as tracker:
        change(tracker, free_bytes=None, allocated_bytes=np.int64(7))
    statistics = tracker.get_statistics()
    assert statistics["collector_health_status"] == "degraded"
    assert statistics["collector_partial_fields"] == ["device_free_bytes"]
    last = exported(tracker, tmp_path)[-1]
    assert (last.allocator_allocated_bytes, last.device_free_bytes, last.device_id) == (7, None, 3)


def test_a_collector_of_the_device_alone_alerts_on_what_is_used(tmp_path):
    with tracking(Card([False] * 4 + [True] * 3)) as tracker:
        change(tracker, used_bytes=900 * MIB)
    assert {alert.context for alert in tracker.get_alerts()} == {"WARNING: Memory usage at 90.0%"}
    statistics = tracker.get_statistics()
    assert (statistics["peak_memory"], statistics["peak_device_used"]) == (None, 900 * MIB)
    assert {event.allocator_allocated_bytes for event in exported(tracker, tmp_path)} == {None}


@pytest.mark.parametrize("enabled", [True, False])
def test_a_jump_and_fragmentation_alert_even_if_a_callback_fails(enabled):
    heard = []
    with tracking(Card(), enable_alerts=enabled) as tracker:
        tracker.add_alert_callback(lambda alert: 1 / 0)
        tracker.add_alert_callback(heard.append)
        change(tracker)
        change(tracker, allocated_bytes=201 * MIB, inactive_bytes=160 * MIB)
    expected = {"Large allocation detected: 101.00 MB", "High fragmentation: 40.0%"}
    assert {alert.context for alert in heard} == (expected if enabled else set())
    assert heard == tracker.get_alerts()
    assert tracker.get_statistics()["alert_count"] == len(heard)


def test_the_statistics_count_what_was_allocated_and_freed():
    with tracking(Card()) as tracker:
        for mb in (100, 110, 140, 100):
            change(tracker, allocated_bytes=mb * MIB)
    found = tracker.get_statistics()
    assert (found["total_allocations"], found["total_allocation_bytes"]) == (2, 40 * MIB)
    assert (found["total_deallocations"], found["total_deallocation_bytes"]) == (1, 40 * MIB)
    seconds = found["tracking_duration_seconds"]
    assert found["average_allocation_size"] == 20 * MIB
    assert found["average_deallocation_size"] == 40 * MIB
    assert found["allocations_per_second"] == 2 / seconds
    assert found["bytes_allocated_per_second"] == 40 * MIB / seconds
    assert (found["events_last_hour"], found["rollover_count"]) == (found["total_events"], 0)
    assert (list(tracker.events), tracker.stats.keys()) == (tracker.get_events(), found.keys())


def test_the_history_is_bounded_and_a_restart_is_a_new_session():
    with tracking(Card(), max_events=4) as tracker:
        wait_until(lambda: tracker.get_statistics()["history_dropped_events"] > 2)
    first, events = tracker.get_statistics(), tracker.get_events()
    assert (first["history_retained_events"], first["peak_memory"]) == (4, 100 * MIB)
    assert tracker.get_events(last_n=2) == tracker.get_events(since=events[2].timestamp)
    with tracker:
        pass
    assert {event.session_id for event in tracker.get_events()}.isdisjoint([first["session_id"]])


def test_each_thread_nests_its_own_phases_and_a_late_close_is_dropped(tmp_path):
    with tracking(Card()) as tracker:
        outer = tracker.enter_phase("outer", metadata={"rate": np.float32(0.5), "where": tmp_path})
        (thread := threading.Thread(target=lambda: tracker.enter_phase("other").close())).start()
        thread.join()
        with pytest.raises(KeyError), tracker.phase("inner") as inner:
            raise KeyError
        inner.close()
    outer.close()
    scopes = [e.metadata.get("phase_scope") for e in exported(tracker, tmp_path)]
    assert [(scope["action"], *scope["path"]) for scope in scopes if scope] == [
        ("enter", "outer"),
        *((action, "other") for action in ("enter", "exit")),
        *((action, "outer", "inner") for action in ("enter", "exit")),
    ]


def test_a_real_memory_error_leaves_a_bundle(tmp_path):
    tracker = tracking(Card(), enable_oom_flight_recorder=True, oom_dump_dir=tmp_path / "dumps")
    with pytest.raises(MemoryError), tracker, tracker.capture_oom():
        np.ones(2**55)
    events = json.loads(Path(tracker.last_oom_dump_path, "events.json").read_text())
    errors = [event for event in events if event["event_type"] == "error"]
    assert [error["memory_allocated"] for error in errors] == [100 * MIB]


def test_a_bundle_that_cannot_be_written_does_not_replace_the_error(tmp_path, caplog):
    tracker = tracking(Card(), enable_oom_flight_recorder=True, oom_dump_dir=tmp_path / "dumps")
    (tmp_path / "dumps").touch()
    with pytest.raises(MemoryError), tracker.capture_oom():
        raise MemoryError
    assert "Cannot write the out-of-memory bundle" in caplog.text
    with pytest.raises(OSError, match="not a writable folder"):
        tracking(Card(), enable_oom_flight_recorder=True, oom_dump_dir=tmp_path / "dumps" / "in")


def test_a_tracker_that_is_never_stopped_still_writes_its_sink(tmp_path):
    program = """if True:
        from stormlog import CPUMemoryTracker, telemetry_sink
        sink = telemetry_sink.TelemetrySinkConfig("sink", flush_every_seconds=600)
        CPUMemoryTracker(telemetry_sink_config=sink).start_tracking()
    """
    python("-c", program, cwd=tmp_path)
    (session,) = load_telemetry_sessions(tmp_path / "sink")
    assert session.summary.status == "interrupted"
    assert "sample" in {event.event_type for event in session.events}


@pytest.mark.parametrize(
    "options",
    [
        {"sampling_interval": 0},
        {"sampling_interval": float("nan")},
        {"max_events": -1},
        {"oom_max_dumps": 0},
        {"rank": 2, "world_size": 2},
    ],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stormlog.MemoryTracker(collector=Card(), **options)


def test_an_unavailable_collector_is_refused():
    with pytest.raises(RuntimeError, match="'card' is not available"):
        tracking(Card(supports=()))


def test_a_program_can_hold_on_to_the_events():
    tracker = tracking(Card())
    events = tracker.events
    with tracker:
        assert tracker.events is events and events[0].event_type == "start"
    tracker.clear_events()
    assert tracker.events is events and not events
    assert tracker.get_statistics()["history_dropped_events"] == 0
