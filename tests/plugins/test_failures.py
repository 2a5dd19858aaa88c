"""A plugin that fails is named and switched off, and the rest go on."""

import json
import threading
import time

import attrs
import pytest

import stormlog
from stormlog._analysis.report import build_report
from stormlog._model.events import PluginFault
from stormlog._plugins import discovery
from stormlog._sampling import sampler, slot
from stormlog.plugin import Collector, Event, Finding, Series, hookimpl
from stormlog.testing import RecordingBuilder, registered
from support import cli, run_job, wait_until

LEVEL = Series("level")


def collecting(*collectors):
    class Plugin:
        @hookimpl
        def stormlog_collectors(self):
            return collectors

    return registered(Plugin(), "shaky")


def faults(path):
    return [(fault.plugin, fault.reason) for fault in stormlog.load(path).events(PluginFault)]


@pytest.fixture
def hang():
    """Blocks until the test ends, or until `hang.release()`."""
    released = threading.Event()

    def hang(*arguments):
        assert released.wait(60)

    hang.release = released.set
    yield hang
    released.set()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sampler, "FLUSH_S", 0.1)
    monkeypatch.setattr(slot, "_FIRST_RETRY_S", 0.05)


@pytest.fixture
def assorted(install):
    install("crashes", "raise ImportError('no driver')")
    install("exits", "sys.exit(3)")
    install("misspelt", "@hookimpl\ndef stormlog_colectors(): ...")
    install("raises", "@hookimpl\ndef stormlog_collectors(): 1 / 0")
    install("wrong", "@hookimpl\ndef stormlog_collectors(): return [7]")
    install("resting", "@hookimpl\ndef stormlog_idle_reason(): return 'no [b]TPU[/b] here'")
    install("sound", "@hookimpl\ndef stormlog_analyze(): return []")


def test_plugins_says_what_each_provides_and_why_it_is_not_ready(assorted, tmp_path):
    result = cli("plugins", "--format", "json", cwd=tmp_path, env={"STORMLOG_DISABLE": "phases"})
    rows = {row["name"]: row for row in json.loads(result.stdout)}
    assert rows["sound"] == {
        "name": "sound",
        "distribution": "sound",
        "version": "1.2",
        "provides": ["analyzers"],
        "state": "ready",
        "reason": None,
    }
    assert (rows["host"]["state"], rows["host"]["provides"]) == ("ready", ["devices", "collectors"])
    for name, state, reason in [
        ("crashes", "failed", "ImportError: no driver"),
        ("exits", "failed", "SystemExit(3)"),
        ("misspelt", "failed", "stormlog_colectors"),
        ("raises", "failed", "ZeroDivisionError"),
        ("wrong", "failed", "not Collector"),
        ("resting", "idle", "no [b]TPU[/b] here"),
        ("phases", "idle", "switched off by STORMLOG_DISABLE"),
    ]:
        assert rows[name]["state"] == state
        assert reason in rows[name]["reason"]
    assert "no [b]TPU[/b] here" in cli("plugins", cwd=tmp_path).stdout


def test_a_run_names_its_broken_plugins_and_goes_on(assorted, install, tmp_path):
    install("hangs", "if 'run' in sys.argv: time.sleep(600)")
    run = run_job(tmp_path, "print('trained')")
    assert (run.process.stdout, run.report["status"]) == ("trained\n", "completed")
    assert run.process.stderr.startswith("\nStormlog: completed")
    named = {note.split()[1] for note in run.report["notes"] if "was switched off" in note}
    assert named == {"crashes", "exits", "misspelt", "raises", "wrong", "hangs"}
    assert run.recording.timeline("python_modules")


def test_a_second_plugin_of_the_same_name_is_set_aside(install, tmp_path):
    install("one", "", plugin="twin")
    install("two", "", plugin="twin")
    rows = json.loads(cli("plugins", "--format", "json", cwd=tmp_path).stdout)
    assert sorted(row["state"] for row in rows if row["name"] == "twin") == ["failed", "ready"]


def test_a_disabled_plugin_is_not_even_imported(install, tmp_path):
    install("noisy", "print('imported')")
    install("other", "print('imported')")
    run = cli("run", "--disable", "noisy,other", "-m", "platform", cwd=tmp_path)
    assert "imported" not in run.stdout
    assert "Stormlog: completed" in run.stderr


def test_a_collector_hears_of_imports_forks_and_errors_and_cannot_break_them(install, tmp_path):
    source = """
        def say(*words):
            print(*words, flush=True)
            raise SystemExit("a bug")

        class Listener(Collector):
            def start(self):
                self.sink.when_imported("colorsys", lambda m: say("imported", m.ONE_THIRD > 0))
            def forked(self):
                say("forked")
            def failed(self, error):
                say("failed", repr(error))

        @hookimpl
        def stormlog_collectors():
            return [Listener()]
    """
    install("listener", source)
    job = """
        import colorsys, os
        print(type(colorsys.__spec__).__name__, flush=True)
        os.wait() if os.fork() else os._exit(0)
        raise KeyError(1)
    """
    run = run_job(tmp_path, job, exit_code=1)
    assert run.process.stdout == "imported True\nModuleSpec\nforked\nfailed KeyError(1)\n"
    assert run.process.stderr.startswith("Traceback")
    assert "Plugin listener failed and was switched off: SystemExit: a bug" in run.report["notes"]


def test_a_collector_that_hangs_does_not_hold_up_a_fork_or_hide_the_error(install, tmp_path):
    source = """
        class Stuck(Collector):
            def forked(self):
                time.sleep(600)
            def failed(self, error):
                time.sleep(600)

        @hookimpl
        def stormlog_collectors():
            return [Stuck()]
    """
    install("stuck", source)
    job = "import os\nos.wait() if os.fork() else os._exit(0)\nraise MemoryError"
    assert run_job(tmp_path, job, exit_code=1).report["status"] == "oom"


@pytest.mark.parametrize("method", ["start", "sample"])
def test_a_failing_collector_is_retried_less_and_less_until_it_recovers(
    tmp_path, impatient, method
):
    calls = []

    def fail_four_times():
        calls.append(time.monotonic())
        if len(calls) <= 4:
            raise OSError("driver busy")
        return {LEVEL: 5}

    collector = Collector()
    collector.sample = lambda: {LEVEL: 5}
    setattr(collector, method, fail_four_times)
    with collecting(collector), stormlog.record(tmp_path, interval_s=0.01):
        wait_until(lambda: stormlog.load(tmp_path).timeline("level"))
    assert all(calls[n + 1] - calls[n] >= 0.05 * 2**n for n in range(4))
    assert faults(tmp_path) == [("shaky", "OSError: driver busy"), ("shaky", None)]
    note = "Plugin shaky failed and recovered: OSError: driver busy"
    assert note in stormlog.analyze(tmp_path).notes


def test_the_rest_go_on_while_a_collector_hangs_and_it_may_come_back(tmp_path, impatient, hang):
    stops = []

    class Stuck(Collector):
        def sample(self):
            hang()
            return {LEVEL: 5}

        def stop(self):
            stops.append(self)

    with collecting(Stuck()), stormlog.record(tmp_path):
        stormlog.step()
        wait_until(lambda: stormlog.load(tmp_path).timeline("steps"))
        assert faults(tmp_path) == [("shaky", "a collector hung")]
        hang.release()
        wait_until(lambda: stormlog.load(tmp_path).timeline("level"))
    assert faults(tmp_path)[-1] == ("shaky", None)
    assert len(stops) == 1


@pytest.mark.parametrize("method", ["start", "sample", "failed", "stop"])
def test_a_hung_collector_cannot_keep_the_job_or_its_recording(tmp_path, hang, method, monkeypatch):
    monkeypatch.setattr(discovery, "TIMEOUT_S", 1.0)
    stopped = []
    stuck, sound = Collector(), Collector()
    stuck.inline, sound.stop = True, lambda: stopped.append(True)
    setattr(stuck, method, hang)
    block = stormlog.record(tmp_path)
    with collecting(stuck, sound), pytest.raises(KeyError), block, stormlog.phase("work"):
        raise KeyError
    report = stormlog.analyze(tmp_path)
    assert (report.status, report.phases[0].count, stopped) == ("failed", 1, [True])
    assert {plugin for plugin, reason in faults(tmp_path) if reason} == {"shaky"}


@attrs.frozen
class Frozen(Collector):
    pass


def answering(answer):
    collector = Collector()
    collector.sample = lambda: answer
    return collector


@pytest.mark.parametrize(
    "collector", [answering(None), answering({"level": 1}), answering({LEVEL: "x"}), Frozen()]
)
def test_a_malformed_collector_is_named(tmp_path, collector):
    with collecting(collector), stormlog.record(tmp_path):
        stormlog.step()
    assert [plugin for plugin, _ in faults(tmp_path)] == ["shaky"]
    assert stormlog.analyze(tmp_path).steps == 1


@attrs.frozen(kw_only=True)
class Checkpoint(Event):
    kind = "checkpoint"

    number: int


def test_a_flood_of_events_is_bounded_and_what_is_dropped_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "FLUSH_S", 60)
    with collecting(collector := Collector()), stormlog.record(tmp_path):
        for number in range(12_000):
            collector.sink.emit(Checkpoint(number=number))
    recording = stormlog.load(tmp_path)
    report, kept = stormlog.analyze(recording), recording.events(Checkpoint)
    assert (report.status, kept[0].number, kept[0].plugin) == ("completed", 0, "shaky")
    (note,) = [note for note in report.notes if "could not be written" in note]
    assert int(note.split()[0].replace(",", "")) >= 12_000 - len(kept) > 0


@pytest.mark.parametrize(
    ("fault", "reason"), [("raises", "ValueError"), ("hangs", "no answer"), ("junk", "not Finding")]
)
def test_a_failing_analyzer_is_named_and_the_other_findings_are_kept(tmp_path, hang, fault, reason):
    class Shaky:
        @hookimpl
        def stormlog_analyze(self, recording):
            yield Finding(kind="half", severity="high", title="Half done")
            yield {"raises": lambda: int("x"), "hangs": hang, "junk": dict}[fault]()

    recording = RecordingBuilder(tmp_path).finish(signal=9)
    with registered(Shaky(), "shaky"):
        report = build_report(recording, discovery.discover(), timeout_s=1.0)
    assert [finding.kind for finding in report.findings] == ["killed"]
    assert any(note.startswith("Plugin shaky failed") and reason in note for note in report.notes)
