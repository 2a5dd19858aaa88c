import csv
import json

import pytest

import stormlog
from stormlog.plugin import Exporter, Series, Unmeasured, hookimpl
from stormlog.testing import RecordingBuilder, registered
from support import cli


@pytest.fixture
def recording(tmp_path):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("rss_bytes"), [2**40, -5]).samples(Series("rss_bytes"), [0.5], pid=2)
    return builder.event(Unmeasured(what="heat", reason="no sensor")).finish()


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_csv_has_a_row_for_each_reading(recording, tmp_path):
    assert cli("export", "recording", "--to", "csv", "-o", "out.csv", cwd=tmp_path).returncode == 0
    rows = rows_of(tmp_path / "out.csv")
    assert [(row["time_s"], row["pid"], row["role"], row["value"]) for row in rows] == [
        ("0.0", "1", "main", "1099511627776"),
        ("0.1", "1", "main", "-5"),
        ("0.0", "2", "child", "0.5"),
    ]
    assert {(row["series"], row["device"], row["rank"]) for row in rows} == {
        ("rss_bytes", "host", "")
    }


def test_json_has_timelines_and_events_and_can_be_piped(recording, tmp_path):
    result = cli("export", "recording", "--to", "json", "-o", "/dev/stdout", cwd=tmp_path)
    document = json.loads(result.stdout)
    assert [timeline["values"] for timeline in document["timelines"]] == [[2**40, -5], [0.5]]
    (event,) = [event for event in document["events"] if event["kind"] == "unmeasured"]
    assert (event["what"], event["pid"]) == ("heat", 1)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", " +2", "-x", "@SUM(A1)", "\t=3", 'a,"b"\nc', "größe", "\udc80"]
    builder = RecordingBuilder(tmp_path / "recording")
    for name in names:
        builder.samples(Series(name), [1])
    stormlog.export(builder.finish(), tmp_path / "out.csv", to="csv")
    assert [row["series"] for row in rows_of(tmp_path / "out.csv")] == [
        *("'=1+1", "' +2", "'-x", "'@SUM(A1)"),
        *(r"\t=3", r'a,"b"\nc', "größe", r"\udc80"),
    ]


@pytest.mark.parametrize(
    ("output", "to", "message"),
    [
        ("absent/out.csv", "csv", "Cannot write .*No such file"),
        ("x" * 300, "csv", "Cannot write .*too long"),
        ("/dev/full", "json", "Cannot write .*No space left"),
        ("recording", "csv", "is a folder"),
        ("recording/stormlog-run.json", "json", "the recording's own files"),
        ("out", "xml", "No exporter writes 'xml'. Installed: .*csv"),
    ],
    ids=lambda value: value[:30],
)
def test_an_impossible_export_names_its_cause(recording, tmp_path, output, to, message):
    with pytest.raises(stormlog.StormlogError, match=message):
        stormlog.export(recording, tmp_path / output, to=to)


@pytest.mark.parametrize(
    ("outcome", "message"),
    [("raises", "ValueError: halfway"), ("writes nothing", "it wrote no file")],
)
def test_a_failing_exporter_is_named_and_spares_the_old_file(recording, tmp_path, outcome, message):
    def write(recording, path):
        if outcome == "raises":
            path.write_text("half")
            raise ValueError("halfway")

    class Plugin:
        @hookimpl
        def stormlog_exporters(self):
            return [Exporter(name="mine", write=write)]

    (tmp_path / "out").write_text("earlier")
    expected = pytest.raises(stormlog.StormlogError, match=f"Plugin shaky failed: {message}")
    with registered(Plugin(), "shaky"), expected:
        stormlog.export(recording, tmp_path / "out", to="mine")
    assert (tmp_path / "out").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "recording"]


def test_a_missing_format_points_at_the_plugin_that_failed(recording, tmp_path):
    class Plugin:
        @hookimpl
        def stormlog_exporters(self):
            raise ImportError("needs pyarrow")

    with registered(Plugin(), "shaky"):
        stormlog.export(recording, tmp_path / "out.csv", to="csv")
        with pytest.raises(
            stormlog.StormlogError, match="shaky failed: ImportError: needs pyarrow"
        ):
            stormlog.export(recording, tmp_path / "out", to="mine")
