"""`record`, `phase` and `step`, and the peak of each phase."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stormlog
from stormlog._model.events import Failure
from stormlog.plugin import Collector, Series, hookimpl
from stormlog.testing import FakeDevice, registered
from support import MIB, run_job, wait_until, write_job


def runs(path):
    phases = stormlog.analyze(path).phases
    return {"/".join(use.path): use.count for use in phases if use.device == "host"}


def peaks(path):
    phases = stormlog.analyze(path).phases
    return {"/".join(u.path): (u.peak_bytes, u.exact) for u in phases if u.device == "fake:0"}


@pytest.fixture
def device():
    with registered(fake := FakeDevice()):
        yield fake


def spike(device, size):
    device.allocate(size)
    device.free(size)


def test_phases_nest_and_steps_are_counted(tmp_path):
    @stormlog.phase("forward")
    def forward(value):
        return value * 2

    with stormlog.record(tmp_path) as recording, stormlog.phase("train"):
        for number in range(5):
            assert forward(number) == number * 2
            stormlog.step()
    report = stormlog.analyze(recording.path)
    assert (report.status, report.exit_code, report.steps) == ("completed", 0, 5)
    assert runs(recording) == {"train": 1, "train/forward": 5}


def test_phase_and_step_are_harmless_without_a_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyError), stormlog.phase("alone"):
        stormlog.step()
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_a_decorated_function_gets_a_recording_for_each_outermost_call(tmp_path):
    @stormlog.record(tmp_path / "run")
    def count(down):
        """Counts."""
        stormlog.step()
        return down and count(down - 1) + 1

    assert (count(2), count(1), count.__doc__) == (2, 1, "Counts.")
    steps = {path.name: stormlog.analyze(path).steps for path in tmp_path.iterdir()}
    assert steps == {"run": 3, "run-2": 2}


def test_threads_that_call_a_recorded_function_together_leave_no_recorder_behind(tmp_path):
    barrier = threading.Barrier(4)
    meet = stormlog.record(tmp_path / "run")(barrier.wait)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (barrier.wait(60), meet(60)), range(4)))
    assert [stormlog.analyze(path).status for path in tmp_path.iterdir()] == ["completed"]


def test_threads_and_tasks_nest_their_phases_separately(tmp_path):
    barrier = threading.Barrier(2)

    def in_thread(name):
        with stormlog.phase(name):
            barrier.wait(60)
            with stormlog.phase("inner"):
                barrier.wait(60)

    @stormlog.phase("task")
    async def task():
        await asyncio.sleep(0)
        with stormlog.phase("inner"):
            await asyncio.sleep(0)

    async def tasks():
        await asyncio.gather(task(), task())

    with stormlog.record(tmp_path), ThreadPoolExecutor(2) as pool:
        list(pool.map(in_thread, "ab"))
        asyncio.run(tasks())
    expected = {"a": 1, "a/inner": 1, "b": 1, "b/inner": 1, "task": 2, "task/inner": 2}
    assert runs(tmp_path) == expected


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (ValueError("no"), "failed", 1),
        (MemoryError(), "oom", 1),
        (KeyboardInterrupt(), "interrupted", 130),
        (SystemExit(), "completed", 0),
        (SystemExit(4), "failed", 4),
    ],
    ids=repr,
)
def test_an_exception_leaves_the_block_unchanged_and_is_its_ending(tmp_path, error, status, code):
    with pytest.raises(type(error)) as caught, stormlog.record(tmp_path):
        raise error
    assert caught.value is error
    report = stormlog.analyze(tmp_path)
    assert (report.status, report.exit_code) == (status, code)


def test_an_error_that_a_notebook_has_shown_is_recorded_once(tmp_path, monkeypatch):
    with pytest.raises(KeyError), stormlog.record(tmp_path):
        monkeypatch.setattr(sys, "last_value", KeyError(), raising=False)
        wait_until(lambda: any('"failure"' in f.read_text() for f in tmp_path.glob("*/events-*")))
        raise sys.last_value
    assert len(stormlog.load(tmp_path).events(Failure)) == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: stormlog.record(print), "with the parentheses"),
        (lambda: stormlog.phase(print), "Give the phase a name"),
        (lambda: stormlog.record(interval_s=0), "interval must be at least"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(stormlog.StormlogError, match=message):
        misuse()


@pytest.mark.parametrize("interval_s", [0.001, 1e300])
def test_any_interval_gives_a_last_sample(tmp_path, interval_s):
    with stormlog.record(tmp_path, interval_s=interval_s):
        wait_until(lambda: stormlog.load(tmp_path).timeline("rss_bytes"))
        stormlog.step()
    assert stormlog.analyze(tmp_path).steps == 1


def test_a_phases_peak_is_exact_only_when_it_sets_a_new_high(tmp_path, device):
    with stormlog.record(tmp_path):
        with stormlog.phase("outer"), stormlog.phase("spike"):
            spike(device, 900)
        with stormlog.phase("lower"):
            device.allocate(300)
    expected = {"outer": (900, True), "outer/spike": (900, True), "lower": (300, False)}
    assert peaks(tmp_path) == expected
    (finding,) = [f for f in stormlog.analyze(tmp_path).findings if f.kind == "phase_peak"]
    assert (finding.subject, finding.bytes, finding.severity) == ("outer > spike", 900, "info")


def test_a_repeated_phase_is_not_exact_if_a_later_run_could_hide_a_higher_peak(tmp_path, device):
    with stormlog.record(tmp_path):
        for _ in range(2):
            with stormlog.phase("small"):
                spike(device, 100)
            with stormlog.phase("large"):
                spike(device, 900)
    assert peaks(tmp_path) == {"small": (100, False), "large": (900, True)}


def test_a_block_is_not_charged_with_a_peak_from_before_it(tmp_path, device):
    spike(device, 900)
    with stormlog.record(tmp_path / "below"):
        with stormlog.phase("brief"):
            device.allocate(300)
        device.free(200)
    with stormlog.record(tmp_path / "above"):
        spike(device, 1000)
    below, above = (stormlog.analyze(tmp_path / name) for name in ("below", "above"))
    assert (below.peak_bytes, above.peak_bytes) == (300, 1100)
    caveat = "the exact peak on fake:0"
    assert [caveat in " ".join(report.notes) for report in (below, above)] == [True, False]


def test_a_phase_takes_a_collectors_quick_sample_and_the_recording_its_full_one(tmp_path):
    allocated = Series("allocated_bytes", "fake:0")

    class TwoWays(Collector):
        inline = True

        def sample(self):
            return {allocated: 100}

        def quick_sample(self):
            return {allocated: 300}

        @hookimpl
        def stormlog_collectors(self):
            return [self]

    with registered(TwoWays()), stormlog.record(tmp_path), stormlog.phase("work"):
        pass
    assert peaks(tmp_path) == {"work": (300, False)}
    assert stormlog.load(tmp_path).timeline("allocated_bytes", device="fake:0").peak == 100


def test_a_blocks_host_peaks_are_its_own(tmp_path):
    source = """
        import json, stormlog
        b"x" * (150 * 2**20)
        with stormlog.record("below"):
            pass
        with stormlog.record("above"), stormlog.phase("spike"):
            b"x" * (200 * 2**20)
        print(json.dumps([stormlog.analyze(path).to_dict() for path in ("below", "above")]))
    """
    output = subprocess.check_output([sys.executable, write_job(tmp_path, source)], cwd=tmp_path)
    below, above = json.loads(output)
    assert below["peak_bytes"] < 100 * MIB
    assert above["peak_bytes"] - below["peak_bytes"] == pytest.approx(200 * MIB, abs=10 * MIB)
    (phase,) = above["phases"]
    assert phase["exact"]
    assert phase["peak_bytes"] == pytest.approx(above["peak_bytes"], rel=0.01)


def test_a_block_under_run_is_in_both_recordings(tmp_path):
    source = """
        import stormlog
        stormlog.step()
        with stormlog.record("block"), stormlog.phase("work"):
            stormlog.step()
    """
    run = run_job(tmp_path, source)
    assert (run.report["steps"], stormlog.analyze(tmp_path / "block").steps) == (2, 1)
    assert runs(run.folder) == runs(tmp_path / "block") == {"work": 1}


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, SystemExit])
def test_what_the_jobs_signal_handler_raises_is_not_taken_for_our_error(tmp_path, kind):
    job_thread, armed = threading.get_ident(), False

    def interrupt():
        if armed and threading.get_ident() == job_thread:
            signal.raise_signal(signal.SIGUSR1)
        return {}

    def give_up(*arguments):
        raise kind

    class Interrupted(Collector):
        inline, sample = True, staticmethod(interrupt)

        @hookimpl
        def stormlog_collectors(self):
            return [self]

    previous = signal.signal(signal.SIGUSR1, give_up)
    try:
        with registered(collector := Interrupted()), stormlog.record(tmp_path):
            armed = True
            with pytest.raises(kind), stormlog.phase("work"):
                pass
            with pytest.raises(kind):
                collector.sink.guard(interrupt)()
    finally:
        signal.signal(signal.SIGUSR1, previous)
