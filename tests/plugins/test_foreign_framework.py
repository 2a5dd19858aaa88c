"""A framework that Stormlog has never heard of gets all that our own do."""

import re

import numpy as np
import pytest

import stormlog
from stormlog._analysis.advice import Advisor
from stormlog.plugin import Advice, Buffer, Contents, Inspector, Unmeasured, hookimpl
from stormlog.testing import RecordingBuilder, registered
from support import MIB, analysis, run_job, write_job

pytestmark = pytest.mark.usefixtures("without_the_other_tests")


class Block:
    pass


class Blocks(Inspector):
    def reader(self, cls):
        return self.read if cls is Block else None

    def read(self, block):
        return Contents(buffers=[Buffer(device="acme:0", address=id(block), size_bytes=2**30)])

    @hookimpl
    def stormlog_inspectors(self):
        return [self]


FAULTS = {
    "reader raises": ("reader", lambda cls: 1 / 0),
    "reader exits": ("reader", lambda cls: exit(3)),
    "reader gives no function": ("reader", lambda cls: cls is Block or None),
    "role raises": ("role", lambda cls: 1 / 0),
    "no tables": ("attribute_tables", None),
    "read gives a number": ("read", lambda block: 5),
    "no size": (
        "read",
        lambda _: Contents(buffers=[Buffer(device="", address=1, size_bytes=None)]),
    ),
    "parts raise": ("read", lambda block: Contents(parts=(1 / 0 for _ in "a"))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_inspector_costs_no_other_plugin_its_holder(fault):
    broken, things = Blocks(), [Block(), np.ones(64 * MIB, "u1")]
    setattr(broken, *FAULTS[fault])
    with registered(broken, "acme"):
        inventory = stormlog.inspect()
    assert "Plugin acme failed on some objects" in inventory.notes[0]
    (host,) = (contents for contents in inventory.devices if contents.device == "host")
    (holder,) = (holder for holder in host.holders if (holder.name or "").startswith("things"))
    assert holder.array_bytes == things[1].nbytes


ACME = """
    class PoolExhausted(Exception):
        pass

    class Refused(Exception):
        pass
"""
WATCHING = """
    class Pool(Collector):
        def start(self):
            self.sink.when_imported("acme", self.attach)

        def attach(self, acme):
            self.sink.watch_errors(acme.PoolExhausted)
            self.sink.watch_errors(ValueError)
            self.sink.declare(DeviceSeen(device=Device(name="acme:0", capacity_bytes=100 << 20)))

        def sample(self):
            return {Series("allocated_bytes", "acme:0"): 90 << 20}

    @hookimpl
    def stormlog_collectors():
        return [Pool()]

    @hookimpl
    def stormlog_advice():
        return [
            Advice(packages=("acme",), cause="live_tensors", text="Call acme.spill()."),
            Advice(packages=("acme",), cause="live_tensors", text="No.", unless=("acme",)),
            Advice(packages=("acme",), cause="fragmentation", text="No."),
            Advice(packages=("never_imported",), cause="view", text="No."),
        ]
"""
DESCRIBING = """
    @hookimpl
    def stormlog_out_of_memory(error):
        if type(error).__name__ in ("PoolExhausted", "Refused") and error.args[0] > 0:
            return FailedRequest(device="acme:0", requested_bytes=error.args[0], free_bytes=0)
"""
SAMPLED = """
    import acme, stormlog, sys, time
    while not stormlog.load("recording").timelines("allocated_bytes"):
        time.sleep(0.05)
"""


@pytest.fixture
def run_acme(tmp_path, install, monkeypatch):
    def run(plugin, job, exit_code=1):
        install("acme_plugin", plugin)
        write_job(tmp_path, ACME, "acme.py")
        ran = run_job(tmp_path, SAMPLED + job, exit_code=exit_code)
        # Analysis needs no plugin.
        monkeypatch.delenv("PYTHONPATH")
        assert analysis(ran.folder)["findings"] == ran.report["findings"]
        return ran

    return run


def test_an_error_of_a_watched_class_ends_the_run_as_oom_whatever_it_says(run_acme):
    run = run_acme(WATCHING, "    raise acme.PoolExhausted('no slab left')")
    (oom,) = run.alarms
    assert (run.report["status"], oom["kind"], oom["device"]) == ("oom", "oom", "acme:0")
    assert oom["location"]["line"] == run.line_of("raise")
    assert oom["evidence"]["allocated_bytes"] == 90 * MIB


def test_a_class_of_pythons_own_proves_nothing(run_acme):
    assert run_acme(WATCHING, "    raise ValueError('no slab left')").report["status"] == "failed"


def test_the_hook_gives_the_figures_and_the_advice_is_stored(run_acme):
    run = run_acme(WATCHING + DESCRIBING, "    raise acme.Refused(20 << 20)")
    (oom,) = run.alarms
    assert (oom["cause"], oom["evidence"]["requested_bytes"]) == ("live_tensors", 20 * MIB)
    assert oom["advice"].endswith("sharding. Call acme.spill().")
    assert ("never_imported",) not in [advice.packages for advice in run.recording.events(Advice)]


def test_the_hook_decides_for_a_watched_class_also_when_the_job_catches_it(run_acme):
    job = """
    try:
        raise acme.PoolExhausted(20 << 20)
    except Exception:
        pass
    raise acme.PoolExhausted(-1)
    """
    run = run_acme(WATCHING + DESCRIBING, job)
    (caught,) = (finding for finding in run.report["findings"] if finding["kind"] == "oom")
    assert (run.report["status"], caught["evidence"]["caught"]) == ("failed", True)
    assert caught["location"]["line"] == run.line_of("20 << 20")


def test_a_hook_that_raises_is_named_and_hides_no_other_failure(run_acme):
    run = run_acme(WATCHING + DESCRIBING, "    raise MemoryError from acme.Refused('text')")
    assert run.report["status"] == "oom"
    assert any("acme_plugin failed" in note and "TypeError" in note for note in run.report["notes"])


def test_a_hook_that_raises_keeps_nothing_of_the_jobs_alive(run_acme):
    job = """
    import gc, weakref
    gc.disable()
    def fail(thing):
        raise acme.PoolExhausted("text")
    kept = weakref.ref(thing := acme.Refused())
    try:
        fail(thing)
    except Exception:
        del thing
    sys.exit(kept() is not None)
    """
    run = run_acme(WATCHING + DESCRIBING, job, exit_code=0)
    assert any("acme_plugin failed" in note for note in run.report["notes"])


def test_a_hook_that_hangs_costs_neither_the_job_nor_its_verdict(run_acme):
    hanging = """
    @hookimpl
    def stormlog_out_of_memory(error):
        time.sleep(3600)
    """
    job = """
    import numpy
    try:
        numpy.empty(2**60, "u1")
    except MemoryError:
        pass
    raise MemoryError
    """
    run = run_acme(hanging + WATCHING, job)
    assert run.report["status"] == "oom"
    assert any("acme_plugin failed" in note and "no answer" in note for note in run.report["notes"])


def test_a_recording_with_no_advice_gets_that_of_the_installed_plugins_that_the_job_used(tmp_path):
    old = RecordingBuilder(tmp_path).event(Unmeasured(what="its memory", reason="unknown")).finish()
    for path in tmp_path.rglob("events-*"):
        path.write_text(re.sub(r'"plugin": ?[^,]+', '"plugin":"torch"', path.read_text()))
    advisor = Advisor.of(stormlog.load(old.path))
    assert advisor.of_all_frameworks("view") == ["Use .clone()."]
    assert "CUPY_GPU_MEMORY_LIMIT" in advisor.on("process_cap", "cupy")[0]


def test_advice_takes_one_name_or_a_list():
    advice = Advice(packages="acme", cause="view", text="Copy it.", unless=["mps"])
    assert (advice.packages, advice.unless) == (("acme",), ("mps",))
