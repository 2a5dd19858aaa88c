"""`stormlog report` and the pictures, on real jobs and on other tools' files."""

import csv
import json
import pickle
import sys
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import pytest
from commands import cli_here
from reports.recordings import GIB, HOSTILE_SHOWN, JOB, MESSAGE, cluster

import stormlog
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import cli, write_job


def svg_texts(path):
    return [node.text for node in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_the_summarys_last_line_makes_the_report_of_a_killed_job(tmp_path):
    source = """
        import os, time, stormlog
        from pathlib import Path
        with stormlog.phase("never ends"):
            while not any(b"never ends" in f.read_bytes() for f in Path().rglob("*.jsonl")):
                time.sleep(0.1)
            os.kill(os.getpid(), 9)
    """
    write_job(tmp_path, source)
    last = cli("run", "job.py", cwd=tmp_path).stderr.splitlines()[-1].split()
    assert last[:3] == ["Next:", "stormlog", "report"]
    result = cli_here(*last[2:], cwd=tmp_path)
    (page,) = tmp_path.glob("*.html")
    assert (result.returncode, result.stderr) == (0, f"stormlog: wrote {page.name}\n")
    assert "<h1>Killed after" in page.read_text()
    assert '"label":"never ends"' in page.read_text()


def test_a_log_on_standard_input_gives_a_page_without_scripts(tmp_path):
    log = f"torch.OutOfMemoryError: {MESSAGE}\n"
    result = cli("report", "-", "-o", "-", "--accept", "oom", cwd=tmp_path, input=log)
    assert result.stdout.startswith("<!doctype html>")
    assert "ACCEPTED</span> Out of memory on cuda:0" in result.stdout
    assert "<script" not in result.stdout


def test_export_names_its_file_after_the_recording(oom, tmp_path):
    result = cli_here("export", oom.path, "--to", "perfetto", cwd=tmp_path)
    assert result.stderr == "stormlog: wrote recording.perfetto.json\n"
    assert json.loads((tmp_path / "recording.perfetto.json").read_text())["traceEvents"]


def test_the_csv_tells_other_jobs_processes_apart(tmp_path):
    builder = RecordingBuilder(tmp_path / "run")
    for pid in (7, 8):
        builder.samples(Series("neighbour_bytes", "cuda:0", scope="device", pid=pid), [GIB])
    stormlog.export(builder.finish(), tmp_path / "run.csv", to="csv")
    rows = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert {(row["pid"], row["role"]) for row in rows} == {("7", ""), ("8", "")}


def test_the_report_never_replaces_the_file_that_it_reads(tmp_path):
    (tmp_path / "train.log").write_text(MESSAGE)
    result = cli_here("report", "train.log", "-o", "train.log", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "train.log").read_text()) == (2, MESSAGE)
    assert "is the file that is being read" in result.stderr


@pytest.mark.parametrize(
    ("packages", "to"),
    [("plotly", "html"), ("jinja2", "html"), ("plotly jinja2", "html"), ("matplotlib", "png")],
)
def test_a_missing_extra_gets_its_install_command(oom, tmp_path, monkeypatch, packages, to):
    for package in packages.split():
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(stormlog.StormlogError, match=rf"`pip install {packages}`.*\[viz\]"):
        stormlog.export(oom, tmp_path / "out", to=to)


def snapshot(path):
    frame = {"filename": "/w/model.py", "line": 41, "name": "forward"}
    block = {"size": GIB, "requested_size": GIB, "state": "active_allocated", "frames": [frame]}
    segment = {"device": 0, "address": 0, "total_size": 2 * GIB, "allocated_size": GIB}
    blocks = [block, {"size": GIB, "requested_size": 0, "state": "inactive", "frames": []}]
    path.write_bytes(pickle.dumps({"segments": [segment | {"blocks": blocks}]}))


def smi_log(path):
    rows = (f"2026/01/01 10:00:0{n}.000, {n}000 MiB, 16384 MiB\n" for n in range(1, 5))
    path.write_text("timestamp, memory.used [MiB], memory.total [MiB]\n" + "".join(rows))


def unfinished(path):
    RecordingBuilder(path).samples(JOB, [GIB])


@pytest.mark.parametrize(
    ("make", "in_page", "in_picture"),
    [
        (snapshot, "model.py:41 in forward", "cached, unused 1.0 GiB"),
        (smi_log, "the job or other processes", "nvml:0: peak 3.9 GiB, limit 16.0 GiB"),
        (unfinished, "host at the peak: 1.0 GiB", "the job 1.0 GiB"),
        (lambda path: cluster(path, 3, odd=1, seconds=2), "Each rank&#39;s host", "rank 2"),
        (
            lambda path: RecordingBuilder(path).finish(),
            "no readings over time",
            "There are no readings to draw.",
        ),
    ],
    ids=["snapshot", "nvidia-smi", "unfinished", "ranks", "empty"],
)
def test_each_kind_of_input_has_every_view(tmp_path, make, in_page, in_picture):
    make(tmp_path / "input")
    for to in ("html", "svg", "perfetto"):
        stormlog.export(tmp_path / "input", tmp_path / to, to=to)
    assert in_page in (tmp_path / "html").read_text()
    assert in_picture in svg_texts(tmp_path / "svg")
    assert json.loads((tmp_path / "perfetto").read_text())["traceEvents"]


def test_a_log_with_no_total_gets_a_verdict_and_its_use_is_not_called_free(tmp_path):
    rows = (f"2026/01/01 10:00:0{n}.000, 1000 MiB\n" for n in range(5))
    (tmp_path / "log").write_text("timestamp, memory.used [MiB]\n" + "".join(rows))
    for to in ("perfetto", "html"):
        stormlog.export(tmp_path / "log", tmp_path / to, to=to)
        assert '"the job or other processes' in (tmp_path / to).read_text()
    assert "No memory problem found." in (tmp_path / "html").read_text()


@pytest.mark.filterwarnings("error")
def test_the_svg_keeps_the_users_text_whatever_their_settings(hostile, tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        stormlog.export(hostile, tmp_path / "plot", to="svg")
        assert matplotlib.rcParams["text.usetex"]
    texts = set(svg_texts(tmp_path / "plot"))
    assert {HOSTILE_SHOWN, "out of memory", "limit 16.0 GiB"} <= texts
    assert {"CRITICAL", f"held by {HOSTILE_SHOWN}"} <= texts


def test_the_png_is_filled_with_the_live_memory(oom, tmp_path):
    stormlog.export(oom, tmp_path / "plot", to="png")
    pixels = (matplotlib.image.imread(tmp_path / "plot", "png")[..., :3] * 255).round()
    assert (pixels == (0x3B, 0x7D, 0xDD)).all(axis=-1).mean() > 0.1
