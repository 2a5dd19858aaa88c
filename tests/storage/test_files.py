"""The recording's files, and what is made of damaged ones."""

import csv
import errno
import json
import shutil
from types import SimpleNamespace

import pytest

import stormlog
from stormlog._storage.write import atomic, writer
from stormlog.plugin import Series, Unmeasured, write_atomically
from stormlog.testing import RecordingBuilder
from support import cli, run_job

RSS = Series("rss_bytes")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = """
        import stormlog
        with stormlog.phase("work"):
            stormlog.step()
        raise ValueError("no")
    """
    return run_job(tmp_path_factory.mktemp("run"), source, exit_code=1)


def test_the_files_are_plain_csv_and_json_lines(run):
    (folder,) = run.folder.glob("recorder-*")
    events = [
        json.loads(line) for line in (folder / "events-000001.jsonl").read_text().splitlines()
    ]
    names = {str(e["id"]): e["series"]["name"] for e in events if e["kind"] == "series"}
    with open(folder / "samples-000001.csv") as file:
        last = {names[row["series"]]: row["value"] for row in csv.DictReader(file)}
    assert last["steps"] == "1"
    assert {"rss_bytes", "rss_peak_bytes", "anonymous_bytes"} <= set(last)
    assert events[-1]["kind"] == "closed"
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 1


def test_a_recording_opens_wherever_any_file_is_cut(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        for length in range(0, len(whole), len(whole) // 7):
            path.write_bytes(whole[:length])
            report = stormlog.analyze(folder)
            assert 0 < report.peak_bytes <= run.report["peak_bytes"]
            assert not [note for note in report.notes if note.startswith("Plugin")]
        path.write_bytes(whole)


@pytest.mark.parametrize("damage", [b"0.3,1,4", b"\0\0\0\0\n", b"0.3,1\n", b"0.3,9,4\n", b"\xff\n"])
def test_a_damaged_record_is_skipped_and_counted(tmp_path, damage):
    RecordingBuilder(tmp_path).samples(RSS, [100, 200, 300]).finish()
    for path in [*tmp_path.glob("*/samples*"), *tmp_path.glob("*/events*")]:
        path.write_bytes(path.read_bytes() + damage)
    recording = stormlog.load(tmp_path)
    assert recording.timeline("rss_bytes").values.tolist() == [100, 200, 300]
    assert recording.skipped_records == 2
    assert "Skipped 2 incomplete or damaged records." in stormlog.analyze(recording).notes


def test_a_run_killed_before_its_first_sample_has_unknown_figures(run, tmp_path):
    shutil.copy(run.folder / "stormlog-run.json", tmp_path)
    report = stormlog.analyze(tmp_path)
    assert (report.status, report.exit_code, report.peak_bytes) == ("incomplete", None, None)
    assert "how it ended is unknown" in cli("analyze", ".", cwd=tmp_path).stdout


def test_segments_are_read_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 100)
    builder = RecordingBuilder(tmp_path).samples(RSS, range(3000))
    for number in range(3):
        builder.event(Unmeasured(what=str(number), reason="", time_s=number))
    recording = builder.finish()
    assert len(list(tmp_path.glob("*/samples*"))) > 2
    assert recording.timeline("rss_bytes").values.tolist() == list(range(3000))
    assert [event.what for event in recording.events(Unmeasured)] == ["0", "1", "2"]


def test_what_was_not_measured_is_not_stored(tmp_path):
    values = [None, 1.5, float("nan"), float("inf"), 2**52 + 1]
    timeline = RecordingBuilder(tmp_path).samples(RSS, values).finish().timeline("rss_bytes")
    assert timeline.values.tolist() == [1.5, 2**52 + 1]
    assert [timeline.at(time_s) for time_s in (0, 0.1, 0.3)] == [None, 1.5, 1.5]


def test_runs_get_a_folder_each_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stormlog.record() as first, stormlog.record() as second:
        pass
    assert sorted((tmp_path / "stormlog-runs").iterdir()) == sorted([first.path, second.path])


def test_a_replacement_that_fails_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def full_disk(descriptor, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(atomic, "os", SimpleNamespace(**vars(atomic.os) | {"write": full_disk}))
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}
