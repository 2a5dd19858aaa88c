"""Kills, failing disks and bad input."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
from commands import cli_here

import stormlog
from stormlog._capture.attached import find_process, watch_process
from stormlog._storage.rendezvous.folder import claim
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import MIB, STORMLOG, analysis, cli, run_job, wait_until, write_job

STEPPING = """
    import os, time, stormlog
    held = b"x" * (60 * 2**20)
    print(os.getpid(), flush=True)
    with stormlog.phase("train"):
        while not os.path.exists("stop"):
            stormlog.step()
            time.sleep(0.02)
    print("finished")
"""


def start_stepping(start, folder):
    write_job(folder, STEPPING)
    watcher = start(STORMLOG, "run", "-o", "recording", "job.py")
    pid = int(watcher.stdout.readline())

    def under_way():
        steps = stormlog.load(folder / "recording").timeline("steps")
        return steps and len(steps.values) > 8

    wait_until(under_way)
    return watcher, pid


@pytest.mark.parametrize(("victims", "status"), [("job", "killed"), ("all", "incomplete")])
def test_sigkill_loses_at_most_the_last_second(start, tmp_path, victims, status):
    watcher, pid = start_stepping(start, tmp_path)
    assert stormlog.analyze(tmp_path / "recording").status == "running"
    killed_unix_s = time.time()
    os.kill(pid if victims == "job" else -watcher.pid, signal.SIGKILL)
    watcher.communicate(timeout=60)

    recording, report = stormlog.load(tmp_path / "recording"), analysis(tmp_path / "recording")
    assert killed_unix_s - recording.started_unix_s - recording.timeline("steps").times_s[-1] < 1
    assert report["status"] == status
    assert report["exit_code"] == (137 if victims == "job" else None)
    assert report["peak_bytes"] > 60 * MIB
    assert [(phase["path"], phase["count"]) for phase in report["phases"]] == [(["train"], 0)]


@pytest.mark.parametrize("fault", ["folder gone", "all disks full", "the job's disk full"])
def test_a_failing_disk_gives_one_warning_and_the_job_goes_on(start, tmp_path, fault, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    watcher, pid = start_stepping(start, tmp_path)
    if fault == "folder gone":
        (tmp_path / "recording").rename(tmp_path / "moved")
    else:
        for limited in [pid, watcher.pid] if fault == "all disks full" else [pid]:
            resource.prlimit(limited, resource.RLIMIT_FSIZE, (1, 1))
    assert "recording stopped" in watcher.stderr.readline()
    (tmp_path / "stop").touch()
    assert watcher.wait(60) == 0
    assert watcher.stdout.read() == "finished\n"
    rest = watcher.stderr.read()
    assert "recording stopped" not in rest
    assert "Traceback" not in rest
    kept = tmp_path / ("moved" if fault == "folder gone" else "recording")
    assert stormlog.analyze(kept).peak_bytes > 60 * MIB


def test_running_out_of_descriptors_for_a_while_loses_nothing(tmp_path):
    source = """
        import resource, time, stormlog
        from stormlog._capture.recorder import active
        limits, turns = resource.getrlimit(resource.RLIMIT_NOFILE), set()
        stormlog.step()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        sampler = active[0].sampler
        sampler.observers.append(lambda *sample: turns.add("sampled"))
        sampler.chores.append(lambda: turns and turns.add(time.monotonic()))
        # A sample, and then two flushes, of which the first has ended.
        while len(turns) < 3:
            time.sleep(0.05)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        stormlog.step()
    """
    run = run_job(tmp_path, source)
    assert set(run.recording.timeline("steps").values) == {1, 2}
    assert "recording stopped" not in run.process.stderr
    assert run.recording.skipped_records == 0


@pytest.fixture
def inputs(tmp_path):
    write_job(tmp_path, "open('ran', 'w')")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("precious")
    for name in ("earlier", "newer"):
        RecordingBuilder(tmp_path / name).samples(Series("rss_bytes"), [1]).finish()
    header = {"run_id": "x", "format_version": 99, "stormlog_version": "9.0"}
    (tmp_path / "newer" / "stormlog-run.json").write_text(json.dumps(header))
    return tmp_path


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run -o notes job.py", "notes holds other files"),
        ("run -o earlier job.py", "earlier holds another run's recording"),
        ("run -o job.py job.py", "job.py is already in use"),
        ("run -o job.py/inner job.py", "Cannot record in job.py/inner"),
        ("run absent.py", "The script absent.py does not exist"),
        ("run -- absent-command", "absent-command was not found"),
        ("run -- ./job.py", "job.py is not executable"),
        ("run --interval nan job.py", "The interval must be at least"),
        ("run --disable nothing job.py", "Cannot disable 'nothing'"),
        ("watch 99999999", "No process with id 99999999"),
        ("analyze absent", "Cannot read absent"),
        ("analyze job.py", "job.py is not a recording"),
        ("analyze .", "Did you mean newer?"),
        ("analyze newer", "uses format 99"),
    ],
)
def test_bad_input_names_its_cause_and_touches_nothing(inputs, command, message):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in inputs.rglob("*")}

    before = contents()
    result = cli_here(*command.split(), cwd=inputs)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert contents() == before


def test_bad_input_exits_2_with_one_line(inputs):
    result = cli("run", "-o", "notes", "job.py", cwd=inputs)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "notes holds other files" in result.stderr


def test_a_python_without_stormlog_is_watched_from_outside(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    job = "held = b'x' * (80 * 2**20); print('done')"
    result = cli("run", "-o", "recording", "--", "bare/bin/python", "-c", job, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert result.stderr.startswith("\nStormlog: completed")
    assert "Watched from outside only" in result.stderr
    assert 80 * MIB < stormlog.analyze(tmp_path / "recording").peak_bytes < 100 * MIB


def test_a_recorder_that_cannot_start_spares_the_job_and_the_summary_says_why(tmp_path):
    # Installed as by `pip install --target`, beside a dependency that does not work.
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "stormlog").symlink_to(os.path.dirname(stormlog.__file__))
    write_job(tmp_path / "old", "raise ImportError('too old')", "cattrs.py")
    job = 'PYTHONPATH="$PYTHONPATH:old" "$0" -c "print(1)"'
    result = cli("run", "--", "sh", "-c", job, sys.executable, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "1\n")
    assert result.stderr.startswith("\nStormlog: completed")
    assert "it could not start inside the job's Python (ImportError: too old)" in result.stderr


def test_watch_follows_a_running_process_to_its_end(start, tmp_path):
    job = "print(flush=True); input(); held = b'x' * (80 * 2**20); input(); raise SystemExit(3)"
    target = start(sys.executable, "-c", job)
    target.stdout.readline()
    watcher = start(STORMLOG, "watch", "-o", "recording", target.pid)
    watcher.stderr.readline()
    print(file=target.stdin, flush=True)
    wait_until(lambda: (stormlog.analyze(tmp_path / "recording").peak_bytes or 0) > 80 * MIB)
    print(file=target.stdin, flush=True)
    assert watcher.wait(60) == 0
    report = stormlog.analyze(tmp_path / "recording")
    assert (report.status, report.exit_code) == ("failed", 3)


def test_watch_records_the_end_of_a_process_that_ends_as_it_begins(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as target:
        process = find_process(target.pid)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        outcome = watch_process(process, claim(tmp_path, "cat"), 0.1, [])
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert outcome.ended.exit_code is None
    assert stormlog.analyze(tmp_path).status == "incomplete"


def test_a_secret_that_is_a_common_word_does_not_damage_the_recording(tmp_path):
    words = {"SORT_KEY": "series", "A_KEY": "recorder", "B_KEY": "_bytes", "C_KEY": "process"}
    run = run_job(tmp_path, "pass", env=words)
    assert run.recording.timeline("rss_bytes")
    assert run.recording.skipped_records == 0


def test_a_python_without_ctypes_still_runs_its_job(tmp_path):
    (tmp_path / "site").mkdir()
    write_job(tmp_path / "site", "raise ImportError('built without libffi')", "_ctypes.py")
    write_job(tmp_path, "raise SystemExit(3)")
    result = cli("run", "job.py", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert result.returncode == 3
    assert "Stormlog: failed" in result.stderr


def test_an_analyzer_with_a_thread_of_its_own_works_for_a_short_job(tmp_path, install):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()

        @hookimpl
        def stormlog_analyze(recording):
            return [pool.submit(Finding, kind="x", severity="high", title="From the pool").result()]
    """
    install("pooled", source)
    assert "From the pool" in run_job(tmp_path, "pass").process.stderr
