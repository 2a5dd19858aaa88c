"""What keeps Stormlog cheap. The figures themselves are the benchmarks' to show."""

import gc
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import stormlog
from stormlog._model.events import Compilation, Joined, PhaseRuns
from stormlog._model.observations import Search
from stormlog._process.threads import own_threads
from stormlog._sampling.pace import Pace
from stormlog._sampling.sampler import _next_beat
from stormlog.plugin import Series
from support import MIB, run_job, wait_until

ANONYMOUS = Series("anonymous_bytes")


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    source = """
        import json, os, sys, time
        at_start = sorted(sys.modules)
        import stormlog

        def work(seconds):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                stormlog.step()
                time.sleep(0.01)

        work(17)
        kept = bytes(range(256)) * 2**18
        work(3)
        watcher = os.getppid()
        children = open(f"/proc/{watcher}/task/{watcher}/children").read().split()
        maps = open(f"/proc/{watcher}/maps").read()
        print(json.dumps({"modules": at_start, "children": len(children), "maps": maps}))
    """
    return run_job(tmp_path_factory.mktemp("long"), source)


def test_a_recorder_slows_down_while_memory_is_level_and_wakes_at_a_rise(long_job):
    times_s = long_job.recording.timeline("steps").times_s
    memory = long_job.recording.timeline("anonymous_bytes")
    rise_s = memory.times_s[np.argmax(memory.values > memory.peak - 32 * MIB)]

    def usual_gap_s(start_s, end_s):
        return np.median(np.diff(times_s[(times_s > start_s) & (times_s < end_s)]))

    assert usual_gap_s(2, 8) == pytest.approx(0.1, abs=0.05)
    assert usual_gap_s(rise_s - 4, rise_s) == pytest.approx(0.5, abs=0.05)
    assert usual_gap_s(rise_s + 1, rise_s + 3) == pytest.approx(0.1, abs=0.05)


def test_a_long_jobs_watcher_does_without_numpy_and_still_sums_up(long_job):
    seen = json.loads(long_job.process.stdout)
    assert "numpy" not in seen["maps"]
    # The job, and the shell that listens for signals.
    assert seen["children"] == 2
    assert "Stormlog: completed" in long_job.process.stderr


def test_a_job_is_spared_the_imports_that_it_has_no_use_for(long_job):
    unwanted = {"importlib.metadata", "tempfile", "psutil", "numpy", "typer", "rich"}
    assert not unwanted & set(json.loads(long_job.process.stdout)["modules"])


@pytest.mark.parametrize(
    ("series", "calm"),
    [
        (Series("heap_used_bytes"), True),
        (Series("allocated_bytes", "cuda:0"), False),
        (Series("a_plugins_queue_bytes"), False),
    ],
)
def test_figures_that_only_the_recorder_reads_keep_it_at_full_rate(series, calm):
    pace = Pace(may_rest=True)
    pace.see_readings(60.0, {ANONYMOUS: MIB, series: 1})
    assert pace.is_calm(61.0) is calm


@pytest.mark.parametrize(
    ("event", "calm_soon", "calm_later"),
    [
        (PhaseRuns(path=("train",), count=1, duration_s=0.1, peaks=()), True, True),
        (Compilation(subject="step"), False, True),
        (Joined(rank=0, world_size=2), False, False),
    ],
)
def test_news_wakes_a_recorder_and_a_rank_never_rests(event, calm_soon, calm_later):
    pace = Pace(may_rest=True)
    pace.see_event(60.0, event)
    assert (pace.is_calm(61.0), pace.is_calm(600.0)) == (calm_soon, calm_later)


def test_freezegun_loads_nothing_through_a_library_that_embeds_us():
    sweep = "[getattr(module, name) for name in dir(module)]"
    source = f"""if True:
        import sys, stormlog
        exec({sweep!r}, {{"__name__": "freezegun.api", "module": stormlog}})
        print("attrs" in sys.modules, "record" in dir(stormlog))
    """
    assert subprocess.check_output([sys.executable, "-c", source]).split() == [b"False", b"True"]


def test_a_spike_between_two_calm_samples_wakes_the_recorder():
    pace, mark = Pace(may_rest=True), Series("rss_peak_bytes", kind="peak")
    pace.see_readings(1.0, {ANONYMOUS: 20 * MIB, mark: 30 * MIB})
    pace.see_readings(60.0, {ANONYMOUS: 20 * MIB, mark: 30 * MIB})
    assert pace.is_calm(60.0)
    pace.see_readings(61.0, {ANONYMOUS: 20 * MIB, mark: 100 * MIB})
    assert not pace.is_calm(62.0)


@pytest.mark.parametrize(
    ("now_s", "period_s", "due_s"),
    [
        (0.52, 0.5, 1.0),
        (0.9, 0.5, 1.0),
        (0.499, 0.5, 1.0),
        (0.011, 0.01, 0.02),
        (0.019, 0.01, 0.03),
    ],
)
def test_a_late_beat_skips_the_next_only_if_that_is_at_hand(now_s, period_s, due_s):
    assert _next_beat(now_s, period_s) == pytest.approx(due_s)


def test_a_recorded_block_keeps_nothing_for_good(tmp_path):
    earlier = set(own_threads)

    def blocks(names):
        for name in names:
            with stormlog.record(tmp_path / name), stormlog.phase("work"):
                pass
        wait_until(lambda: own_threads.keys() <= earlier)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    blocks("a")
    tracemalloc.start()
    try:
        before, after = blocks("bc"), blocks("defghijk")
    finally:
        tracemalloc.stop()
    assert (after - before) / 8 < 16 * 1024


@pytest.mark.parametrize(
    ("explained_mib", "jump_mib", "is_calm"), [(2, 0, True), (0, 0, False), (2, 40, False)]
)
def test_only_the_rise_of_an_explained_leak_leaves_a_recorder_calm(
    explained_mib, jump_mib, is_calm
):
    pace = Pace(may_rest=True)
    pace.explained_per_s = explained_mib * 2**20
    for second in range(60):
        level = (500 + 2 * second + jump_mib * (second > 55)) * 2**20
        pace.see_readings(second, {Series("rss_bytes"): level})
        if explained_mib:
            pace.see_event(second, Search(device="host"))
    assert pace.is_calm(60) == is_calm
