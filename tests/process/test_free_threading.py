"""On a free-threaded build, memory is recorded and nothing that needs the GIL is done.

On any other build, the job only claims to be on one.
"""

import json
import subprocess
import sys

import pytest

import stormlog
from stormlog._process.free_threading import REASON
from support import write_job

JOB = """
    import gc, json, pathlib, sys, time

    sys.version += " free-threading build"
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
    had_gil, unsafe, told = has_gil(), [], {}
    EVENTS = {"sys._current_frames", "sys._current_exceptions", "gc.get_objects", "sys.settrace"}
    EVENTS |= {"gc.get_referents", "sys.monitoring.register_callback", "ctypes.string_at"}
    sys.addaudithook(lambda event, arguments: event in EVENTS and unsafe.append(event))
    # So low that each of our threads would raise it.
    gc.set_threshold(100)
    gc.set_threshold = gc.disable = sys.setswitchinterval = lambda *_: unsafe.append("a setting")

    import stormlog
    from stormlog._builtin.host.plugin import stormlog_limitations
    from stormlog.testing import assert_no_leak

    kept = []

    def step():
        kept.append(b"x" * 2**18)

    def has_searched():
        logs = pathlib.Path("recording").glob("*/events-*")
        return any('"stopped"' in log.read_text() for log in logs)

    with stormlog.record("recording"):
        while len(kept) < 1000 and not (len(kept) > 400 and has_searched()):
            for _ in range(20):
                step()
                time.sleep(0.02)
    told["unsafe"], told["gil_changed"] = unsafe.copy(), has_gil() != had_gil

    told["doctor"] = " ".join(stormlog_limitations())
    for name, call in [("inspect", stormlog.inspect), ("leak", lambda: assert_no_leak(step))]:
        try:
            call()
        except (stormlog.StormlogError, AssertionError) as error:
            told[name] = str(error)
    print(json.dumps(told))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("free_threaded")


@pytest.fixture(scope="module")
def told(folder):
    command = [sys.executable, write_job(folder, JOB)]
    job = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout)


def test_the_jobs_objects_frames_collector_and_gil_are_left_alone(told):
    assert (told["unsafe"], told["gil_changed"]) == ([], False)


def test_a_leak_is_found_and_the_report_says_why_it_has_no_holder(told, folder):
    report = stormlog.analyze(folder / "recording")
    (leak,) = [finding for finding in report.findings if finding.kind == "leak"]
    assert (leak.cause, leak.holder, report.health) == ("unknown", None, [])
    assert REASON in leak.why
    assert "stormlog inspect" not in leak.advice
    assert sum(REASON in note for note in report.notes) == 1


@pytest.mark.parametrize("asker", ["doctor", "inspect", "leak"])
def test_whoever_asks_for_a_holder_is_told_why_there_is_none(told, asker):
    assert REASON in told[asker]
