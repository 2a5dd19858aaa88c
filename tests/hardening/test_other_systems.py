"""Without /proc, the host is read through psutil. macOS and Windows are only simulated."""

import json
import os
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

import stormlog
from support import MIB, wait_until, write_job

LEAK = """
import sys, time, stormlog
from stormlog._capture.recorder import active
from stormlog._model.observations import Search

kept, emit, found = [], active[0].sampler.writer.add_event, []
active[0].sampler.writer.add_event = lambda *record: (
    emit(*record), isinstance(record[2], Search) and found.extend(record[2].gains)
)
while len(kept) < 220 or (len(kept) < 600 and not any(gain.location for gain in found)):
    with stormlog.phase("load"):
        kept.append(b"x" * 2**20)
    stormlog.step()
    time.sleep(0.02)
sys.exit(3)
"""
BLOCK = """
import subprocess, sys, time, stormlog
from stormlog._capture.recorder import active

child = subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE)
with stormlog.record("recording", interval_s=0.01):
    kept, samples = b"x" * 100 * 2**20, []
    active[0].sampler.observers.append(lambda time_s, readings: samples.append(time_s))
    while len(samples) < 10:
        time.sleep(0.01)
    print(stormlog.inspect())
child.communicate(b"\\n")
"""


@pytest.fixture(scope="module", params=["darwin", "win32"])
def python(request, tmp_path_factory):
    """An interpreter with this one's packages, that is in disguise before any of them runs."""
    folder = tmp_path_factory.mktemp(request.param)
    venv.create(folder, symlinks=True)
    lines = [
        str(Path(__file__).parent),
        f"import other_systems; other_systems.simulate({request.param!r})",
        *(f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()),
    ]
    packages = sysconfig.get_path("purelib", vars={"base": folder})
    Path(packages, "other_system.pth").write_text("\n".join(lines) + "\n")
    return folder / "bin" / "python"


def call(python, *arguments, cwd):
    environment = os.environ | {"TEMP": str(cwd)}
    return subprocess.run(
        [python, *arguments],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )


def faults_in(report):
    return [note for note in report["notes"] if "fail" in note or "could not" in note]


def test_run_finds_a_leak_and_its_line_with_resident_memory_alone(python, tmp_path):
    write_job(tmp_path, LEAK)
    ran = call(python, "-m", "stormlog", "run", "-o", "recording", "job.py", cwd=tmp_path)
    assert ran.returncode == 3, ran.stderr
    analyzed = call(
        python, "-m", "stormlog", "analyze", "recording", "--format", "json", cwd=tmp_path
    )
    report = json.loads(analyzed.stdout)
    assert (report["status"], report["exit_code"], faults_in(report)) == ("failed", 3, [])
    assert report["peak_bytes"] > 100 * MIB
    assert report["devices"][0]["capacity_bytes"] > report["peak_bytes"]
    (leak,) = (finding for finding in report["findings"] if finding["kind"] == "leak")
    assert (leak["holder"], leak["location"]["line"]) == ("kept", 11)
    timelines = stormlog.load(tmp_path / "recording").timelines()
    sizes = {timeline.series.name for timeline in timelines if timeline.series.unit == "bytes"}
    assert sizes == {"rss_bytes", "job_bytes", "free_bytes"}


def test_a_recorded_block_of_two_processes_has_a_peak_but_no_total(python, tmp_path):
    write_job(tmp_path, BLOCK)
    ran = call(python, "job.py", cwd=tmp_path)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "kept" in ran.stdout
    report = stormlog.analyze(stormlog.load(tmp_path / "recording")).to_dict()
    assert (report["status"], faults_in(report)) == ("completed", [])
    assert report["peak_bytes"] > 100 * MIB
    assert any("the total of the job's processes" in note for note in report["notes"])


def test_watch_follows_a_process_to_its_end_but_cannot_learn_its_exit_code(python, tmp_path):
    source = "kept = b'x' * 100 * 2**20; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python, "-S", "-c", source], **pipes) as job:
        job.stdout.readline()
        command = [python, "-m", "stormlog", "watch", str(job.pid), "-o", "recording"]
        with subprocess.Popen(command, cwd=tmp_path) as watcher:
            try:
                wait_until(
                    lambda: (
                        watcher.poll() is not None
                        or any(
                            file.stat().st_size for file in tmp_path.glob("recording/*/samples*")
                        )
                    )
                )
            finally:
                job.communicate(b"\n")
    assert watcher.returncode == 0
    report = stormlog.analyze(stormlog.load(tmp_path / "recording")).to_dict()
    assert (report["status"], report["exit_code"], faults_in(report)) == ("incomplete", None, [])
    assert report["peak_bytes"] > 100 * MIB
