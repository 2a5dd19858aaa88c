"""Jobs that are hard on a guest give the same output and exit code as they do alone.

Each job in guests/ is given a number of seconds to keep it up for. STORMLOG_LONG_TESTS=1 makes that
a minute.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import stormlog
from support import LONG, STORMLOG, wait_until

GUESTS = Path(__file__).with_name("guests")
SECONDS = 60 if LONG else 1.2
# These race with the recorder, which at this interval is nearly always in the middle of something.
RACING = {"closes_descriptors", "forks_in_a_storm", "finalizes_on_its_own_thread"}


def run(launcher, name, folder, env=None):
    folder.mkdir()
    return subprocess.Popen(
        [*launcher, GUESTS / f"{name}.py", str(SECONDS)],
        cwd=folder,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def ending(process):
    try:
        output, errors = process.communicate(timeout=120 + 3 * SECONDS)
    finally:
        process.kill()
    code = process.returncode
    return output, errors.partition("\nStormlog: ")[0], 128 - code if code < 0 else code


def same_as_alone(name, tmp_path, python=(sys.executable,), env=None):
    options = ["--interval", "0.002"] if name in RACING else []
    launcher = [STORMLOG, "run", "-o", tmp_path / "recording", *options, "--", *python]
    alone = run([sys.executable], name, tmp_path / "alone", env)
    recorded = run(launcher, name, tmp_path / "recorded", env)
    expected = ending(alone)
    assert expected[0].endswith("done\n"), expected
    assert ending(recorded) == expected
    return stormlog.load(tmp_path / "recording")


def assert_sound(recording):
    report = stormlog.analyze(recording)
    assert recording.timeline("python_modules") is not None, "no recorder ran"
    assert report.health == []
    return report


SPECIAL = {"daemonises", "runs_through_a_jump_in_time", "is_plain"}


@pytest.mark.parametrize("name", sorted({path.stem for path in GUESTS.glob("*.py")} - SPECIAL))
def test_a_job_that(name, tmp_path):
    recording = same_as_alone(name, tmp_path)
    assert_sound(recording)
    # A fork that leaves in the middle of a write tears that record.
    assert recording.skipped_records == 0 or name.startswith("forks")
    assert recording.duration_s < 120 + 3 * SECONDS


def test_a_daemon_finishes_its_work_and_is_still_recorded(tmp_path):
    same_as_alone("daemonises", tmp_path)
    for folder in ("alone", "recorded"):
        wait_until((tmp_path / folder / "result").exists, 120 + SECONDS)
    pid, result = (tmp_path / "recorded" / "result").read_text().split()
    assert result == "finished"
    assert int(pid) in [process.pid for process in stormlog.load(tmp_path / "recording").processes]


def test_stormlog_inside_stormlog(tmp_path):
    inner = (STORMLOG, "run", "-o", tmp_path / "inner")
    outer = same_as_alone("is_plain", tmp_path, python=inner)
    for recording in (outer, stormlog.load(tmp_path / "inner")):
        assert assert_sound(recording).peak_bytes > 200 * 2**20


def test_a_job_under_coverage(tmp_path):
    covered = (sys.executable, "-m", "coverage", "run", f"--source={GUESTS}")
    assert_sound(same_as_alone("is_plain", tmp_path, python=covered))
    report = subprocess.check_output(
        [sys.executable, "-m", "coverage", "report", "--include=*/is_plain.py", "--format=total"],
        cwd=tmp_path / "recorded",
    )
    assert int(report) == 100


@pytest.mark.skipif(not shutil.which("gcc"), reason="the clock's stand-in needs gcc")
@pytest.mark.skipif(
    not sysconfig.get_config_var("HAVE_SEM_CLOCKWAIT"),
    reason="this build times its locks by the wall clock, and the stand-in cannot fool the kernel",
)
def test_a_wall_clock_that_jumps_by_years(tmp_path):
    clock = tmp_path / "clock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", clock, GUESTS / "clock.c"], check=True)
    recording = same_as_alone(
        "runs_through_a_jump_in_time", tmp_path, env={"LD_PRELOAD": str(clock)}
    )
    assert assert_sound(recording).status == "completed"
    assert SECONDS < recording.duration_s < 120 + SECONDS
