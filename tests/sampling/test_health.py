"""A stalled disk or a failing collector is written down, and never holds the job up."""

import os
import shutil

import stormlog
from stormlog._capture import claiming
from stormlog.plugin import Collector, Series, hookimpl
from stormlog.testing import registered
from support import cli, run_job, wait_until, write_job

# A FIFO that nobody reads blocks `open`, as a dead file server does.
STALL = """
import glob, os, time
import stormlog
from stormlog._capture.recorder import active
from stormlog.plugin import Collector, Series

def stall(writer):
    while not (found := glob.glob(f"recording/{writer}-*/samples-*")):
        time.sleep(0.05)
    os.mkfifo("fifo")
    os.link(found[0], writer)
    os.replace("fifo", found[0])
    return found[0]
"""


def test_a_stall_drops_and_counts_what_does_not_fit_and_then_recovers(tmp_path):
    source = """
class Flood(Collector):
    series = [Series(f"flood_{n}") for n in range(1000)]
    samples = 0
    def sample(self):
        Flood.samples += 1
        return dict.fromkeys(self.series, Flood.samples) if Flood.samples <= 70 else {}

path = stall("recorder")
sampler = active[0].sampler
# Until a write has been stuck for a while. A step gives it something to write.
while sampler._samples_taken - (sampler._write_began or sampler._samples_taken) < 20:
    stormlog.step()
    time.sleep(0.05)
sampler.add("flood", Flood())
while Flood.samples <= 70:
    time.sleep(0.05)
reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
os.replace("recorder", path)
while not any('"reason":null' in open(p).read() for p in glob.glob("recording/rec*/events-*")):
    time.sleep(0.05)
"""
    run = run_job(tmp_path, STALL + source, "--interval=0.05")
    health = [(change["collector"], change["state"]) for change in run.report["health"]]
    assert health == [("disk", "degraded"), ("disk", "recovered")]
    kept = sum(len(t.values) for t in run.recording.timelines() if t.plugin == "flood")
    dropped = run.report["retention"]["records_dropped"]
    assert 40_000 < kept <= 50_000
    assert 70_000 <= kept + dropped < 71_000
    assert "For a time, the file system stalled." in run.report["notes"]


def test_a_stall_that_never_ends_lets_the_job_and_the_command_finish(tmp_path):
    ending = "stall('recorder'), stall('watcher'), time.sleep(4), print('done'), exit(7)"
    write_job(tmp_path, STALL + ending)
    result = cli("run", "-o", "recording", "job.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "done\n")
    assert "Traceback" not in result.stderr


def test_a_folder_that_does_not_answer_does_not_keep_a_job_from_starting(tmp_path, monkeypatch):
    # One job's commands read each other's header.
    os.mkfifo(header := tmp_path / "stormlog-run.json")
    monkeypatch.setenv("STORMLOG_JOB", "stalled")
    monkeypatch.setattr(claiming, "TIMEOUT_S", 0.2)
    with stormlog.record(tmp_path) as recording:
        pass
    reader = os.open(header, os.O_RDWR)
    header.unlink()
    os.close(reader)
    assert stormlog.analyze(recording).status == "completed"
    assert recording.path != tmp_path
    shutil.rmtree(recording.path)


class Flaky(Collector):
    calls = 0

    def sample(self):
        self.calls += 1
        if self.calls == 2:
            raise OSError("the driver is busy")
        return {Series("flaky"): self.calls}


class Broken(Collector):
    def sample(self):
        raise OSError("the driver is gone")


def test_each_collector_has_its_own_health(tmp_path):
    flaky = Flaky()

    class Plugin:
        @hookimpl
        def stormlog_collectors(self):
            return [flaky, Broken()]

    with registered(Plugin(), "two"), stormlog.record(tmp_path):
        wait_until(lambda: flaky.calls > 3)
    report = stormlog.analyze(tmp_path)
    assert [(change.collector, change.state) for change in report.health] == [
        ("Broken", "degraded"),
        ("Flaky", "degraded"),
        ("Flaky", "recovered"),
    ]
    assert "Plugin two failed and was switched off: OSError: the driver is gone" in report.notes
