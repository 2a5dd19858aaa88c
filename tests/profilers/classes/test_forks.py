"""A fork can use what it inherits, whatever its parent's other threads were doing."""

import subprocess
import sys

import pytest

from support import write_job

# A child that hangs is ended by its alarm.
FORK = """
import os, signal, threading, warnings
import stormlog
from stormlog.telemetry_sink import TelemetrySinkConfig

warnings.simplefilter("ignore", DeprecationWarning)

def in_a_fork(work):
    if not (child := os.fork()):
        signal.alarm(20)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
STORM = """
sink = TelemetrySinkConfig("sink", flush_every_events=1)
with stormlog.CPUMemoryTracker(sampling_interval=0.001, telemetry_sink_config=sink) as tracker:

    def work():
        with tracker.phase("load"):
            assert tracker.get_statistics()["total_events"]
        tracker.stop_tracking()

    for _ in range(100):
        in_a_fork(work)
"""
HELD = """
from stormlog._capture import api

def record():
    with stormlog.record("recording"):
        pass

is_held = threading.Event()

def hold():
    with api._entering:
        is_held.set()
        threading.Event().wait()

threading.Thread(target=hold, daemon=True).start()
is_held.wait()
in_a_fork(record)
"""
OWN = """
from stormlog._process.threads import fork_safe_lock

lock = fork_safe_lock()
with lock:
    in_a_fork(lock.release)
"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(STORM, id="a tracker is writing"),
        pytest.param(HELD, id="another thread is entering a recording"),
        pytest.param(OWN, id="the forking thread keeps what it holds"),
    ],
)
def test_a_fork_while(tmp_path, source):
    script = write_job(tmp_path, FORK + source)
    job = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, timeout=300, check=False
    )
    assert (job.returncode, job.stderr) == (0, b"")
