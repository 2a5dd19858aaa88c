"""SIGKILL at a random moment. STORMLOG_LONG_TESTS=1 makes it 200 times."""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

import stormlog
from support import LONG, STORMLOG, wait_until, write_job

JOB = """
    import itertools, mmap, os, time
    import stormlog

    os.symlink(f"{os.getpid()} {time.time()}", "started")
    for pages in itertools.cycle(range(100, 800, 100)):
        with stormlog.phase("step"), mmap.mmap(-1, pages * 4096, mmap.MAP_PRIVATE) as block:
            block.write(bytes(len(block)))
            time.sleep(0.03)
        stormlog.step()
"""
VICTIMS = ("job", "watcher", "both")


def lost_s(recording, series, started_s, killed_s):
    """How long before the kill the series ends, counting from the job's first line at most."""
    timeline = recording.timeline(series)
    last_s = recording.started_unix_s + timeline.times_s[-1] if timeline else 0
    return killed_s - max(last_s, started_s)


@pytest.mark.parametrize("seed", range(200 if LONG else 2 * len(VICTIMS)))
def test_the_recording_opens_and_lacks_at_most_a_second(tmp_path, seed, record_property):
    victims, chance = VICTIMS[seed % 3], random.Random(seed)
    # One in ten is late enough for the recorder to have slowed down.
    delay_s = chance.uniform(0, 2.5) + (11 if seed % 10 == 9 else 0)
    folder, started = tmp_path / "recording", tmp_path / "started"
    command = [STORMLOG, "run", "-o", folder, write_job(tmp_path, JOB)]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.DEVNULL, start_new_session=True
    ) as watcher:
        try:
            wait_until(started.is_symlink)
            pid, started_s = map(float, os.readlink(started).split())
            time.sleep(delay_s)
            killed_s = job_killed_s = time.time()
            if victims == "job":
                os.kill(int(pid), signal.SIGKILL)
                assert watcher.wait(60) == 137
            elif victims == "watcher":
                watcher.kill()
                time.sleep(1.5)
                os.kill(int(pid), 0)
                job_killed_s = time.time()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(watcher.pid, signal.SIGKILL)

    recording = stormlog.load(folder)
    lost = (
        lost_s(recording, "job_bytes", started_s, killed_s),
        lost_s(recording, "steps", started_s, job_killed_s),
    )
    record_property("lost_s", float(max(lost)))
    assert max(lost) <= 1
    expected = "killed" if victims == "job" else "incomplete"
    wait_until(lambda: stormlog.analyze(folder).status == expected)


@pytest.mark.parametrize("seed", range(50 if LONG else 3))
def test_a_kill_before_the_jobs_first_line_leaves_a_recording_that_opens(tmp_path, seed):
    folder = tmp_path / "recording"
    command = [STORMLOG, "run", "-o", folder, write_job(tmp_path, JOB)]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as watcher:
        while not (folder / "stormlog-run.json").exists():
            assert watcher.poll() is None
            time.sleep(0.0005)
        time.sleep(random.Random(seed).uniform(0, 0.6) ** 3 * bool(seed))
        os.killpg(watcher.pid, signal.SIGKILL)
    wait_until(lambda: stormlog.analyze(folder).status == "incomplete")
