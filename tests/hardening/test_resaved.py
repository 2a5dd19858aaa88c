"""A file that a spreadsheet or an editor saved again gives the same result, or says why not."""

import json
import re
import shutil

import pytest
from fuzz import seeds

import stormlog
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import MIB


def table(rows, delimiter=",", cell=str):
    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows)


def localised(decimal, group):
    def cell(value):
        if isinstance(value, str):
            return value
        number = f"{value:,}".translate({ord("."): decimal, ord(","): group})
        return f'"{number}"' if "," in number else number

    return cell


SAVINGS = {
    "semicolons": lambda rows: table(rows, ";"),
    "tabs": lambda rows: table(rows, "\t"),
    "decimal comma": lambda rows: table(rows, ";", lambda value: str(value).replace(".", ",")),
    "quoted decimal comma": lambda rows: table(rows, ",", localised(",", "")),
    "thousands": lambda rows: table(rows, ",", localised(".", ",")),
    "German": lambda rows: table(rows, ";", localised(",", ".")),
    "French": lambda rows: table(rows, ";", localised(",", "\u202f")),
    "quotes": lambda rows: table(rows, cell='"{}"'.format),
    "BOM and CRLF": lambda rows: "\ufeff" + table(rows).replace("\n", "\r\n"),
    "CRLF below the header": lambda rows: table(rows[:1]) + table(rows[1:]).replace("\n", "\r\n"),
    "CR": lambda rows: table(rows).replace("\n", "\r"),
    "UTF-16": lambda rows: table(rows, "\t").encode("utf-16"),
    "capitals": lambda rows: table(rows).upper(),
    "words": lambda rows: table(rows).replace("_", " ").title(),
    "blank rows": lambda rows: table(rows).replace("\n", "\n\n,,\n"),
    "title": lambda rows: "My run,,\n,,\n" + table(rows),
    "sep line": lambda rows: "sep=;\n" + table(rows, ";"),
    "totals": lambda rows: table([*rows, ["Total", 10**8, 10**8]]),
    "code fence": lambda rows: f"```csv\n{table(rows)}```\n",
    "columns reversed": lambda rows: table(row[::-1] for row in rows),
    "one more column": lambda rows: table([*row, "note"] for row in rows),
}
TIMES_S, LEVELS = [0.25, 1.5, 2.75], [1024, 12_345, 999]


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def readings(recording, name):
    assert recording.skipped_records == 0
    assert not [note for note in stormlog.analyze(recording).notes if "partial" in note]
    timeline = recording.timeline(name)
    return (timeline.times_s - timeline.times_s[0] + 0.25).round(
        3
    ).tolist(), timeline.values.tolist()


@pytest.fixture
def samples(tmp_path):
    """The file of a recording's samples, where series 1 is rss_bytes."""
    RecordingBuilder(tmp_path).samples(Series("rss_bytes"), [1]).finish()
    return next(tmp_path.glob("*/samples-*"))


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_recordings_own_samples(tmp_path, samples, saving):
    rows = [("time_s", "series", "value"), *zip(TIMES_S, [1] * 3, LEVELS, strict=True)]
    write(samples, SAVINGS[saving](rows))
    assert readings(stormlog.load(tmp_path), "rss_bytes") == (TIMES_S, LEVELS)


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    ("columns", "name", "unit"),
    [
        (("memory_used", "index"), "used_bytes", MIB),
        (("allocated_memory", "device_id"), "allocated_bytes", 1),
    ],
    ids=["nvidia-smi", "0.4"],
)
def test_other_tools_tables(tmp_path, saving, columns, name, unit):
    stamps = [1_700_000_000 + time_s for time_s in TIMES_S]
    rows = [("timestamp", *columns), *zip(stamps, LEVELS, [0] * 3, strict=True)]
    recording = stormlog.load(write(tmp_path / "file", SAVINGS[saving](rows)))
    assert readings(recording, name) == (TIMES_S, [level * unit for level in LEVELS])


def test_a_title_above_a_log_with_no_header_is_no_gpu(tmp_path):
    rows = "".join(f"2025/01/01 10:00:0{n // 2}.00{n % 2}, {1000 + n % 2}\n" for n in range(20))
    report = stormlog.analyze(write(tmp_path / "file", f"My run,\n{rows}"))
    assert {d.name: d.peak_bytes / MIB for d in report.devices} == {"nvml:0": 1000, "nvml:1": 1001}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("index;memory.used\n0;2.626\n", "line 2: '2.626' may have a decimal mark or one between"),
        ("timestamp_ns,memory_mb\n1.7982E+18,5\n", "line 2: a spreadsheet has rounded its timest"),
        ("timestamp,allocated_memory\n1,5 MB\n", "allocated_memory must be a number, not '5 MB'"),
    ],
)
def test_a_number_that_cannot_be_known_is_refused(tmp_path, content, cause):
    with pytest.raises(stormlog.StormlogError, match=re.escape(cause)):
        stormlog.load(write(tmp_path / "file", content))


def test_samples_that_lack_a_column_are_named_as_left_out(tmp_path, samples):
    write(samples, "time_s,series\n0.1,1\n0.2,1\n")
    (note,) = stormlog.analyze(tmp_path).notes
    assert f"leaves out {samples.parent.name}/{samples.name} (no row has numbers for" in note


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_that_a_windows_editor_saved_is_the_same(tmp_path, encoding):
    folder = shutil.copytree(seeds.FORMAT_1 / "ranks", tmp_path / "ranks")
    for path in folder.rglob("*.*"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert stormlog.analyze(folder) == stormlog.analyze(seeds.FORMAT_1 / "ranks")


def test_json_of_0_4_in_a_code_fence_is_not_taken_for_a_log(tmp_path):
    text = json.dumps({"timestamps": [1, 2], "allocated": [3, 4]}, indent=1)
    assert stormlog.analyze(write(tmp_path / "file", f"```json\n{text}\n```\n")).peak_bytes == 4
