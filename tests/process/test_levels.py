"""The quick reading at a phase's ends says what the kernel's full one would."""

import json
import subprocess
import sys
import threading

import pytest

from stormlog._process.threads import on_waking
from stormlog._sampling import phases
from stormlog.plugin import Series
from support import MIB, wait_until, write_job

JOB = """
import json, mmap, os, sys
from stormlog._process.host.levels import OwnLevels
from stormlog._process.host.process import read_memory

def block(mib):
    held = mmap.mmap(-1, mib * 2**20, mmap.MAP_PRIVATE)
    held[::4096] = bytes(mib * 256)
    return held

if sys.argv[1] != "0":
    parents = block(int(sys.argv[1]))
    os.execv(sys.executable, [sys.executable, __file__, "0"])

levels, seen = OwnLevels(), {}

def look(name):
    quick, full = levels.read(), read_memory(os.getpid())
    seen[name] = [quick, (full.rss_bytes, full.peak_bytes, full.virtual_bytes)]

look("start")
block(40).close()
look("after a spike")
held = block(20)
look("below the high")
held.close()
look("after a release")
held = block(60)
look("at a new high")
held.close()
look("down from it")
with open("/proc/self/clear_refs", "w") as file:
    file.write("5")
block(10).close()
look("after the job reset the mark")
calls = []
sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
for _ in range(100):
    levels.read()
print(json.dumps([seen, calls.count(read_memory.__code__)]))
"""


@pytest.mark.parametrize("parent_mib", [0, 200])
def test_quick_readings_agree_with_full_ones_whatever_the_parents_peak(tmp_path, parent_mib):
    write_job(tmp_path, JOB)
    # A shell forks, so that this process's own peak is not inherited.
    command = ["sh", "-c", f'"$0" job.py {parent_mib}; true', sys.executable]
    seen, full_readings = json.loads(subprocess.check_output(command, cwd=tmp_path))

    for name, (quick, full) in seen.items():
        assert quick == pytest.approx(full, abs=MIB), name
    assert seen["after a spike"][0][1] - seen["start"][0][0] > 35 * MIB
    assert full_readings < 10


PASSING = """
import json, mmap, threading
from stormlog._builtin.host.collectors import OwnMemory
from stormlog._sampling.phases import Phases
from stormlog._process.threads import Flag, on_waking, within

def block(mib):
    held = mmap.mmap(-1, mib * 2**20, mmap.MAP_PRIVATE)
    held[::4096] = bytes(mib * 256)
    return held

def read():
    # The phase's own thread never gets its turn.
    if threading.get_ident() != threading.main_thread().ident:
        is_parked.set()
        may_go_on.wait()
    return OwnMemory().sample()

block(100).close()
is_parked, may_go_on = threading.Event(), threading.Event()
phases = Phases(read, lambda event: None)
phase = phases.enter(())
is_parked.wait()
start, _ = phase.peaks["host"]
with block(50):
    within(60, lambda: Flag().wait(0))
phases.exit(phase)
peak, exact = phase.peaks["host"]
may_go_on.set()
phases.close()
while on_waking:
    Flag().wait(0.01)
print(json.dumps([peak - start, exact]))
"""


def test_a_phase_is_read_by_whichever_of_our_threads_gets_the_gil(tmp_path):
    write_job(tmp_path, PASSING)
    printed = subprocess.check_output([sys.executable, "job.py"], cwd=tmp_path, timeout=60)
    assert json.loads(printed) == [pytest.approx(50 * MIB, abs=3 * MIB), False]


def test_a_phase_that_gets_no_thread_leaves_nothing_behind(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("there is no memory for a thread")

    monkeypatch.setattr(phases, "spawn", refuse)
    threadless = phases.Phases(dict, lambda event: None)
    threadless.exit(threadless.enter(()))
    assert threadless not in [call.__self__ for call in on_waking.copy()]


def test_a_phase_that_opens_as_the_fast_thread_leaves_is_still_sampled():
    is_leaving, may_leave, level = threading.Event(), threading.Event(), [1]

    class SlowToLeave(phases.Phases):
        def _look_often(self):
            super()._look_often()
            is_leaving.set()
            may_leave.wait(60)

    slow = SlowToLeave(lambda: {Series("allocated_bytes", "gpu:0"): level[0]}, lambda event: None)
    slow.exit(slow.enter(()))
    assert is_leaving.wait(60)
    phase = slow.enter(())
    level[0] = 2
    may_leave.set()
    try:
        wait_until(lambda: phase.peaks["gpu:0"] == (2, False))
    finally:
        slow.close()
