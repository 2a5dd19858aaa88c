"""A recording stays under its cap, and keeps what matters."""

import gc
import importlib.util
import random
import shutil
import sys
import time

import attrs
import numpy as np
import pytest

import stormlog
from stormlog._model.events import Compilation, Ended, Failure, ProcessSeen, Raised
from stormlog._model.format import Closed, Manifest
from stormlog._model.observations import Census, DeviceContents, Forecast, Search
from stormlog._model.records import Series
from stormlog._storage.read.part import read_part
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.retention import files
from stormlog._storage.retention.cap import Capped
from stormlog._storage.write.writer import Writer
from stormlog.testing import RecordingBuilder
from support import MIB, ROOT, cli, run_job, write_job

spec = importlib.util.spec_from_file_location("long_runs", ROOT / "benchmarks/long_runs.py")
long_runs = importlib.util.module_from_spec(spec)
spec.loader.exec_module(long_runs)

# No live process has an id as high as this.
ENDED_PID = 2**23

NOISE = """
import glob, random, time
from stormlog._capture.recorder import active
from stormlog.plugin import Collector, Series

class Noisy(Collector):
    series = [Series(f"noise_{n}") for n in range(100)]
    rows = 0
    def sample(self):
        Noisy.rows += len(self.series)
        return {series: random.getrandbits(60) for series in self.series}

def make_noise():
    active[0].sampler.add("noisy", Noisy())
    while Noisy.rows < 45_000:
        time.sleep(0.1)
"""


def new_enforcer(path, kind="block"):
    folder = claim(path, "made-up")
    manifest = Manifest(
        run_id=folder.run_id,
        writer=kind,
        host="made-up",
        pid=1,
        interval_s=1.0,
        started_unix_s=time.time(),
        started_monotonic_s=0.0,
    )
    return Capped(Writer(folder.path, manifest), MIB)


def finish(enforcer, time_s):
    for event in (Ended(exit_code=0), Closed()):
        enforcer.add_event(time_s, None, event)
        enforcer.flush(time_s)
    return stormlog.load(enforcer.folder.parent)


def test_a_month_stays_under_the_cap_with_its_true_peak_and_its_slow_leak(tmp_path):
    month = long_runs.simulate(tmp_path, days=30, interval_s=288, cap=MIB)
    report, kept = month.report, month.report.retention
    assert month.most_disk_bytes <= MIB
    assert report.peak_bytes == month.true_peak_bytes
    assert kept.readings_kept + kept.readings_rolled_up == month.readings
    (leak,) = [finding for finding in report.findings if finding.kind == "leak"]
    assert leak.evidence["bytes_per_s"] * 86400 == pytest.approx(long_runs.LEAK_PER_DAY, rel=0.1)
    assert [phase.count for phase in report.phases] == [30 * 300]
    assert any("under 1.0 MiB" in note for note in report.notes)


def test_rolling_up_makes_no_leak_of_a_sawtooth(tmp_path):
    month = long_runs.simulate(tmp_path, days=30, interval_s=480, cap=MIB, leak_per_day=0)
    assert month.report.retention.readings_rolled_up
    assert [finding for finding in month.report.findings if finding.kind == "leak"] == []


@pytest.fixture(scope="module")
def rolled(tmp_path_factory):
    enforcer, noise = new_enforcer(tmp_path_factory.mktemp("rolled")), random.Random(1)
    truth = np.array([[noise.getrandbits(40) for _ in "ab"] for _ in range(40_000)])
    for time_s, (a, b) in enumerate(truth.tolist()):
        enforcer.add_samples(time_s, None, {Series("a"): a, Series("b"): b})
        if time_s % 200 == 0:
            enforcer.flush(time_s)
    return finish(enforcer, time_s), truth


def test_each_window_keeps_its_low_and_peak_and_nothing_is_made_up(rolled):
    recording, truth = rolled
    width = int(stormlog.analyze(recording).retention.window_s)
    timeline = recording.timeline("a")
    assert len(timeline.values) < len(truth) / 2
    assert (truth[timeline.times_s.astype(int), 0] == timeline.values).all()
    for start in range(0, len(truth), width):
        kept = timeline.values[(timeline.times_s >= start) & (timeline.times_s < start + width)]
        window = truth[start : start + width, 0]
        assert (kept.min(), kept.max()) == (window.min(), window.max())
    assert timeline.values[-2000:].tolist() == truth[-2000:, 0].tolist()


def test_the_other_figures_at_a_peak_are_those_of_that_moment(rolled):
    recording, truth = rolled
    for name, column in (("b", 0), ("a", 1)):
        moment = truth[:, column].argmax()
        assert recording.timeline(name).at(moment) == truth[moment, 1 - column]


@pytest.mark.parametrize("take_turns", [True, False])
def test_a_roll_up_adds_only_what_processes_held_on_a_gpu_together(tmp_path, take_turns):
    enforcer, noise = new_enforcer(tmp_path), random.Random(1)
    first, second = (Series("allocated_bytes", "cuda:0", pid=ENDED_PID + n) for n in (0, 1))
    for pid in (first.pid, second.pid):
        enforcer.add_event(0, None, ProcessSeen(pid=pid, parent_pid=1, command="worker"))
    true_peak = 0
    for time_s in range(40_000):
        is_busy = [time_s % 2 == n for n in (0, 1)] if take_turns else [True, time_s < 5000]
        levels = [(1000 * busy + noise.randrange(10)) * MIB for busy in is_busy]
        true_peak = max(true_peak, sum(levels))
        enforcer.add_samples(time_s, None, dict(zip((first, second), levels, strict=True)))
        if time_s % 200 == 0:
            enforcer.flush(time_s)
    report = stormlog.analyze(finish(enforcer, time_s))
    assert report.retention.rolled_up_until_s > 5000
    assert 0.99 * true_peak <= report.peak_bytes <= true_peak
    assert any("joint peak is a lower bound" in note for note in report.notes)


def test_a_kill_during_a_roll_up_counts_nothing_twice(rolled, tmp_path):
    recording, _ = rolled
    copy = shutil.copytree(recording.path, tmp_path / "copy")
    (folder,) = copy.glob("block-*")
    (folder / "samples-000001.csv").write_text("time_s,series,value\n0.5,1,7\n")
    (folder / "samples-000009-rollup.csv.part").write_text("time_s,series,value\n0.6,1,")
    again = stormlog.load(copy)
    assert again.timeline("a").values.tolist() == recording.timeline("a").values.tolist()
    assert again.skipped_records == 0


def test_a_worker_that_is_pooled_while_the_recording_is_read_is_left_out(tmp_path, monkeypatch):
    RecordingBuilder(tmp_path).samples(Series("rss_bytes"), [1, 2]).finish()
    (own,) = tmp_path.glob("block-*")
    worker = shutil.copytree(own, tmp_path / "recorder-node-7-0a1b2c")

    def read_too_late(folder, manifest):
        if folder == worker:
            files.remove_writer(worker)
        return read_part(folder, manifest)

    monkeypatch.setattr("stormlog._storage.read.gather.read_part", read_too_late)
    assert stormlog.load(tmp_path).timeline("rss_bytes").values.tolist() == [1, 2]
    assert not worker.exists()


def test_a_flood_of_events_does_not_wash_out_the_evidence(tmp_path):
    enforcer = new_enforcer(tmp_path)
    evidence = {
        3000: Search(device="host"),
        3001: Forecast(device="host", limit="RAM", free_bytes=1, bytes_per_s=1, full_in_s=1),
        3002: Failure(chain=(Raised(type="ValueError", message="kept"),)),
    }
    for time_s in range(8000):
        used = 10**9 if time_s == 2500 else time_s
        contents = DeviceContents(device="host", used_bytes=used, roles={}, holders=())
        enforcer.add_event(time_s, "p", Census(devices=(contents,)))
        enforcer.add_event(time_s, "p", evidence.get(time_s) or Compilation(subject="step"))
        if time_s % 100 == 0:
            enforcer.flush(time_s)
    recording = finish(enforcer, time_s)
    assert long_runs.disk_use(tmp_path)[0] <= MIB
    for time_s, event in evidence.items():
        assert [kept.time_s for kept in recording.events(type(event))] == [time_s]
    report = stormlog.analyze(recording)
    assert report.at_peak[0].contents.used_bytes == 10**9
    dropped = report.retention.events_rolled_up
    assert dropped["compilation"] + len(recording.events(Compilation)) == 8000 - len(evidence)
    assert dropped["census"] + len(recording.events(Census)) == 8000


def test_other_jobs_processes_do_not_pile_up(tmp_path):
    enforcer = new_enforcer(tmp_path)
    for number in range(5000):
        neighbour = Series("neighbour_bytes", "gpu:0", scope="device", pid=number)
        enforcer.add_samples(number * 60, "p", {neighbour: 10**9 + number})
        if number % 20 == 0:
            enforcer.flush(number * 60)
    recording = finish(enforcer, number * 60)
    assert long_runs.disk_use(tmp_path)[0] <= MIB
    assert recording.skipped_records == 0


def test_thousands_of_workers_become_a_count_but_the_largest_and_the_failed_stay(tmp_path):
    enforcer = new_enforcer(tmp_path)
    enforcer.flush(0)
    blocks = []
    largest, failed = ENDED_PID + 500, ENDED_PID + 700
    for time_s, pid in enumerate(range(ENDED_PID, ENDED_PID + 2000)):
        manifest = attrs.evolve(
            enforcer.manifest, writer="recorder", pid=pid, parent_pid=1, started_monotonic_s=time_s
        )
        level = 900 * MIB if pid == largest else 50 * MIB
        enforcer.add_event(time_s, None, ProcessSeen(pid=pid, parent_pid=1, command="worker"))
        enforcer.add_samples(time_s, "host", {Series("rss_bytes", pid=pid): level})
        # Half have no recorder, like the tools that a job calls.
        if pid % 2 == 0:
            worker = Capped(Writer(tmp_path, manifest), enforcer.cap)
            worker.add_samples(0, "host", {Series("rss_bytes"): level})
            if pid == failed:
                worker.add_event(0, None, Failure(chain=(Raised(type="KeyError", message=""),)))
            worker.flush(0)
        if time_s % 16 == 0:
            enforcer.flush(time_s)
        if time_s in (960, 1920):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    # To remember anything of each worker would take a block each.
    assert blocks[1] - blocks[0] < 960 / 2, blocks
    recording = finish(enforcer, time_s)
    used, files = long_runs.disk_use(tmp_path)
    assert used <= MIB and files < 200
    assert recording.skipped_records == 0
    assert [event.process.pid for event in recording.events(Failure)] == [failed]
    report = stormlog.analyze(recording)
    (pool,) = report.pools
    assert (pool.workers, pool.peak_bytes, report.peak_bytes) == (2000, 900 * MIB, 900 * MIB)
    assert len(recording.processes) < 40


@pytest.mark.parametrize("ids", [7, 50])
def test_a_worker_that_is_given_the_id_of_a_pooled_one_keeps_its_readings(tmp_path, ids):
    enforcer = new_enforcer(tmp_path)
    for time_s in range(0, 400, 2):
        pid = ENDED_PID + time_s // 2 % ids
        enforcer.add_event(time_s, None, ProcessSeen(pid=pid, parent_pid=1, command="worker"))
        enforcer.add_samples(time_s, "host", {Series("rss_bytes", pid=pid): MIB + time_s})
        enforcer.flush(time_s)
    recording = finish(enforcer, time_s)
    assert recording.skipped_records == 0
    (pool,) = stormlog.analyze(recording).pools
    assert pool.pooled > 150
    assert (pool.workers, pool.peak_bytes) == (200, MIB + time_s)


@pytest.mark.parametrize("late_s", [0.001, 0.9, 5])
@pytest.mark.parametrize("first", ["sighting", "recorder"])
def test_a_worker_heard_of_again_after_its_end_counts_once(tmp_path, first, late_s):
    """An enforcer has the time at which its flush began, and a sighting is stamped later."""
    enforcer = new_enforcer(tmp_path)
    enforcer.flush(0)
    for number in range(30):
        ids = {"pid": ENDED_PID + number, "parent_pid": 1, "birth": 100 + number}

        def sighting(time_s, ids=ids):
            enforcer.add_event(time_s, None, ProcessSeen(**ids, command="worker"))
            enforcer.add_samples(time_s, "host", {Series("rss_bytes", pid=ids["pid"]): MIB})

        def recorder(time_s, ids=ids):
            own = attrs.evolve(
                enforcer.manifest, **ids, writer="recorder", started_monotonic_s=time_s
            )
            Capped(Writer(tmp_path, own), enforcer.cap).flush(0)

        early, late = (sighting, recorder) if first == "sighting" else (recorder, sighting)
        time_s = 10 + 10 * number
        early(time_s)
        enforcer.flush(time_s)
        late(time_s + late_s)
    (pool,) = stormlog.analyze(finish(enforcer, time_s + 10)).pools
    assert pool.pooled > 20
    assert pool.workers == 30


def test_a_worker_whose_note_comes_as_the_enforcer_closes_counts_once(tmp_path, monkeypatch):
    enforcer = new_enforcer(tmp_path)
    enforcer.flush(0)
    for pid in range(ENDED_PID, ENDED_PID + 30):
        enforcer.add_event(1, None, ProcessSeen(pid=pid, parent_pid=1, command="worker", birth=pid))

    def write_and_end(pid):
        ids = {"pid": pid, "parent_pid": 1, "birth": pid}
        own = attrs.evolve(enforcer.manifest, **ids, writer="recorder", started_monotonic_s=1)
        Capped(Writer(tmp_path, own), enforcer.cap).flush(0)
        return False

    monkeypatch.setattr("stormlog._storage.retention.enforcer.exists", write_and_end)
    enforcer.add_event(1, None, Closed())
    enforcer.flush(1)
    (pool,) = stormlog.analyze(tmp_path).pools
    assert pool.pooled > 20
    assert pool.workers == 30


def test_ranks_are_never_pooled(tmp_path):
    enforcer = new_enforcer(tmp_path, "watcher")
    enforcer.flush(0)
    for rank in range(40):
        manifest = attrs.evolve(
            enforcer.manifest,
            writer="recorder",
            pid=ENDED_PID + rank,
            rank=rank,
            started_monotonic_s=1000.0,
        )
        writer = Capped(Writer(tmp_path, manifest), enforcer.cap)
        writer.add_samples(0, "host", {Series("rss_bytes"): MIB})
        writer.flush(0)
    assert sorted(process.rank for process in finish(enforcer, 1001).processes) == list(range(40))


def test_real_forked_and_spawned_workers_are_one_pool(tmp_path):
    run = run_job(
        tmp_path,
        """
        import multiprocessing, stormlog

        def work(number):
            with stormlog.phase("load"):
                block = bytearray(b"x") * (200 * 2**20 if number == 5 else 1)

        if __name__ == "__main__":
            for epoch in range(10):
                context = multiprocessing.get_context("spawn" if epoch == 3 else "fork")
                count = 2 if epoch == 3 else 8
                numbers = range(8 * epoch, 8 * epoch + count)
                workers = [context.Process(target=work, args=(n,)) for n in numbers]
                for worker in workers:
                    worker.start()
                for worker in workers:
                    worker.join()
        """,
        "--max-disk=1MB",
    )
    (pool,) = run.report["pools"]
    # Spawning also starts a resource tracker.
    assert pool["workers"] == 9 * 8 + 2 + 1
    assert pool["pooled"] > 30
    assert len(list(run.folder.iterdir())) < 45
    assert pool["peak_bytes"] > 200 * MIB and run.report["peak_bytes"] >= pool["peak_bytes"]
    assert [phase["count"] for phase in run.report["phases"]] == [9 * 8 + 2]
    assert "75 child processes in one pool" in cli("analyze", run.folder, cwd=tmp_path).stdout


def test_the_watcher_keeps_a_real_job_under_the_cap_in_the_environment(tmp_path):
    source = f"{NOISE}\nmake_noise()"
    run = run_job(tmp_path, source, "--interval=0.005", env={"STORMLOG_MAX_DISK": "1MB"})
    assert long_runs.disk_use(run.folder)[0] <= 10**6
    assert run.report["retention"]["readings_rolled_up"] > 10_000
    assert run.report["health"] == []
    assert "To keep the recording under" in run.process.stderr


@pytest.mark.parametrize(
    "source",
    [
        "import stormlog\nwith stormlog.record('own', max_disk=10**6, interval_s=0.005):\n"
        "    active.reverse(); make_noise(); active.reverse()",
        "import os\nos.kill(os.getppid(), 9)\nmake_noise()",
    ],
    ids=["block", "killed watcher"],
)
def test_with_no_watcher_the_job_keeps_to_the_cap_itself(tmp_path, source):
    write_job(tmp_path, f"{NOISE}\n{source}")
    cli("run", "-o", "run", "--interval=0.005", "--max-disk=1MB", "job.py", cwd=tmp_path)
    folder = tmp_path / ("own" if "record" in source else "run")
    assert long_runs.disk_use(folder)[0] <= 10**6
    assert stormlog.analyze(folder).retention.readings_rolled_up > 10_000


@pytest.mark.parametrize(("cap", "words"), [("lots", "not a size"), ("10kB", "at least 1 MB")])
def test_a_bad_cap_is_refused(tmp_path, cap, words):
    result = cli("run", "--max-disk", cap, "--", "true", cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert words in result.stderr
    with pytest.raises(stormlog.StormlogError, match=words):
        stormlog.record(max_disk=cap)
