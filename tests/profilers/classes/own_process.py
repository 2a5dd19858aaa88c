"""Checks of a command that samples its own process, for wherever its framework is loaded."""

import io
import json
import os
import threading
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

import stormlog
from stormlog.telemetry import load_telemetry_sessions
from support import MIB, wait_until

FLAGS = "--interval 0.05 --output t.json --telemetry-sink-dir sink --telemetry-flush-seconds 0.01"


def output_of(main, line, code=0):
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        found = main(line.split())
    assert found == code, output.getvalue()
    return output.getvalue()


def has_samples(sink):
    return any('"sample"' in path.read_text() for path in Path(sink).glob("*.jsonl"))


def results_of_tracking_until(stop, main, line):
    """The command says that it watches nothing, and the signal `stop` saves its results."""

    def send():
        wait_until(lambda: has_samples("sink"), 180)
        os.kill(os.getpid(), stop)

    threading.Thread(target=send, daemon=True).start()
    assert "watches nothing" in output_of(main, f"{line} {FLAGS}")
    check_files(os.getpid())
    return json.loads(Path("t.json").read_text())


def check_files(pid, least_bytes=50 * MIB):
    for path in ("t.json", "sink"):
        (session,) = load_telemetry_sessions(path)
        assert (session.summary.status, session.summary.pid) == ("completed", pid)
        report = stormlog.analyze(path)
        assert report.devices[0].name == "host" and report.peak_bytes > least_bytes


def check_series(results, unit):
    peak = stormlog.analyze("sink").peak_bytes
    assert max(results["memory_usage"]) * unit == pytest.approx(peak, rel=0.1)
    assert results["alerts"] and results["session_status"] == "completed"
    assert results["gap_analysis"] == results["collective_attribution"] == []
    assert results["collector_failure_event_count"] == results["history_dropped_events"] == 0
