"""STORMLOG_RECORD records a Python whose command line cannot be changed."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import stormlog
from support import STORMLOG, wait_until, write_job


def python(folder, *arguments, program=sys.executable, **variables):
    return subprocess.run(
        [program, *arguments],
        cwd=folder,
        env={**os.environ, "STORMLOG_RECORD": "1", **variables},
        input="typed",
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_the_job_runs_as_it_would_and_has_one_whole_recording(tmp_path):
    (tmp_path / "csv.py").write_text("OWN = True")
    source = """
        import csv, subprocess, sys
        print(sys.argv, __name__, sys.flags.optimize, input(), csv.OWN, sys.path[0])
        subprocess.run([sys.executable, "-c", "import time; time.sleep(0.7)"])
        sys.exit(3)
    """
    write_job(tmp_path, source)
    arguments = ("-O", "job.py", "two words", "-m", "")
    bare = python(tmp_path, *arguments, STORMLOG_RECORD="0")
    recorded = python(tmp_path, *arguments, STORMLOG_RECORD="kept/here")
    assert (recorded.returncode, recorded.stdout) == (3, bare.stdout)
    assert (bare.stderr, (tmp_path / "stormlog-runs").exists()) == ("", False)
    (folder,) = (tmp_path / "kept/here").iterdir()
    report = stormlog.analyze(folder)
    assert (report.status, report.exit_code, report.pools[0].workers) == ("failed", 3, 1)
    assert stormlog.load(folder).timelines("python_modules")


def test_a_python_without_it_imports_nothing_of_ours(tmp_path):
    code = "import sys; print([name for name in sys.modules if 'stormlog' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"[]\n"


def test_the_caller_sees_the_signal_that_ended_the_job(tmp_path):
    result = python(tmp_path, "-c", "import os; os.kill(os.getpid(), 9)")
    assert result.returncode == -signal.SIGKILL
    assert stormlog.analyze(next(tmp_path.glob("stormlog-runs/*"))).status == "killed"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_killing_the_process_that_was_started_kills_the_job(tmp_path):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(90)"
    env = {**os.environ, "STORMLOG_RECORD": "1"}
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as started:
        job = psutil.Process(int(started.stdout.readline()))
        started.kill()
    wait_until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)


def test_a_bad_setting_never_stops_the_job(tmp_path):
    result = python(tmp_path, "-c", "print(input())", STORMLOG_MAX_DISK="lots")
    assert (result.returncode, result.stdout) == (0, "typed\n")
    assert result.stderr.startswith("Stormlog: not recording. 'lots' is not a size")


def test_stormlog_and_pip_are_no_jobs(tmp_path):
    assert python(tmp_path, "runs", program=STORMLOG).stderr == ""
    assert python(tmp_path, "-m", "stormlog", "--version").stderr == ""
    assert python(tmp_path, "-Bmpip", "--version").stderr == ""
    assert list(tmp_path.iterdir()) == []


def test_a_program_that_reads_the_pth_files_later_does_not_begin_again(tmp_path):
    code = "import site; print('once', flush=True); site.main()"
    result = python(tmp_path, "-S", "-c", code)
    assert (result.stdout, result.stderr, list(tmp_path.iterdir())) == ("once\n", "", [])


def test_a_python_without_ctypes_runs_its_job(tmp_path):
    (tmp_path / "_ctypes.py").write_text("raise ImportError")
    result = python(tmp_path, "-c", "print(input())", PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (0, "typed\n")
