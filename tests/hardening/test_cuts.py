"""A recording opens wherever one of its files is cut, and keeps all that lies before the cut."""

import json
import random
import shutil
from pathlib import Path

import pytest

import stormlog
from stormlog.plugin import Series, Unmeasured
from stormlog.testing import RecordingBuilder
from support import LONG

KEPT = Path(__file__).with_name("format_1")


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def test_every_byte_of_a_small_recording_is_a_place_to_cut(tmp_path):
    values = [1234, 56.5, 789]
    builder = RecordingBuilder(tmp_path).samples(Series("rss_bytes"), values)
    builder.event(Unmeasured(what="größe", reason="none", time_s=0.2)).finish()
    for path in files_in(tmp_path):
        whole = path.read_bytes()
        for length in range(len(whole)):
            path.write_bytes(cut := whole[:length])
            recording, lines = stormlog.load(tmp_path), cut.count(b"\n")
            read = [value for timeline in recording.timelines() for value in timeline.values]
            if path.suffix == ".csv":
                assert read == values[: max(lines - 1, 0)]
                assert recording.skipped_records == (cut[-1:] not in b"\n")
            elif path.suffix == ".jsonl":
                assert read == (values if lines else [])
                assert len(recording.events(Unmeasured)) == (lines > 1)
            else:
                assert read == ([] if path.name == "manifest.json" else values)
        path.write_bytes(whole)


@pytest.mark.parametrize("name", ["leak", "ranks"])
def test_a_real_recording_is_analysed_wherever_it_is_cut(tmp_path, name):
    folder = shutil.copytree(KEPT / name, tmp_path / name)
    peak_bytes, chance = stormlog.analyze(folder).peak_bytes, random.Random(name)
    for path in files_in(folder):
        whole = path.read_bytes()
        for length in chance.sample(range(len(whole)), min(200 if LONG else 2, len(whole))):
            path.write_bytes(whole[:length])
            report = stormlog.analyze(folder)
            assert 0 < report.peak_bytes <= peak_bytes, (path, length)
            assert not [note for note in report.notes if note.startswith("Plugin")], (path, length)
            json.dumps(report.to_dict(), allow_nan=False)
        path.write_bytes(whole)


def test_a_writer_whose_manifest_is_cut_is_named_as_missing(tmp_path):
    folder = shutil.copytree(KEPT / "ranks", tmp_path / "ranks")
    (manifest,) = folder.glob("watcher-*/manifest.json")
    manifest.write_bytes(manifest.read_bytes()[:100])
    assert (
        f"This result is partial: it leaves out all of {manifest.parent.name}, for lack of its"
        " manifest.json (its JSON is cut short or damaged)."
    ) in stormlog.analyze(folder).notes
