"""Each of 0.4's files opens in `stormlog analyze` and in all three of its own commands."""

import gzip
import json
from collections import OrderedDict

import pytest
from profilers.files.made import GIB, START_S, event, monitored, phase, record, run, saved

import stormlog
from stormlog._plugins.discovery import discover
from stormlog._profilers.formats.files import write_events
from support import MIB

COMMANDS = [("gpumemprof",), ("tfmemprof", "--input"), ("jaxmemprof", "--input")]
PEAK = 300 * MIB
USAGE = [100.0, 300.0, 200.0]
EVENTS = [event(0, 0, kind="start"), *(event(n + 1, int(mb * MIB)) for n, mb in enumerate(USAGE))]
TIMES = [START_S + tick for tick in range(3)]
HOSTS = [{"timestamp": START_S, "gpu_memory_mb": 0.0, "cpu_memory_mb": 300.0}]
SHAPES = {
    "version 4": EVENTS,
    "version 3": {"telemetry_events": [record(3, allocator_allocated_bytes=PEAK)]},
    "version 2": record(2, allocator_allocated_bytes=PEAK),
    "no version": [{"timestamp": START_S, "memory_allocated": PEAK, "event_type": "allocation"}],
    "tf monitor": monitored(USAGE, alerts=[]),
    "jax monitor": monitored(USAGE, alerts=0, scale=MIB),
    "track": monitored(USAGE, alerts=[]) | {"events": EVENTS},
    "dropped peak": monitored(USAGE[:1], alerts=[]) | {"peak_memory": 300.0},
    "snapshots": {"results": [], "snapshots": [{"timestamp": START_S, "allocated_memory": PEAK}]},
    "tf export": {"peak_memory_mb": 0.0, "snapshots": HOSTS},
}
SNAPSHOTS = f"timestamp,operation,allocated_memory,device_id\n{START_S}.5,monitor,{PEAK},0\n"
LINES = "".join(json.dumps(vars(one)) + "\n" for one in EVENTS)
TEXTS = {
    "lines": LINES.encode(),
    "lines under a comment": f"# My run\n{LINES}".encode(),
    "under comments": f"// Run 7\n\n# Slow\n{json.dumps(SHAPES['tf monitor'], indent=1)}".encode(),
    "packed lines": gzip.compress(LINES.encode()),
    "snapshots": SNAPSHOTS.encode(),
    "with a title": f"My run\n\n{SNAPSHOTS.upper().replace(',', ', ')}".encode(),
    "from a spreadsheet": (SNAPSHOTS.replace(",", ";") + ";;;\n")
    .replace("\n", "\r\n")
    .encode("utf-16"),
}


@pytest.fixture(scope="module", autouse=True)
def plugins_found_once():
    """Finding the plugins takes longer than reading any of these files."""
    with pytest.MonkeyPatch.context() as patch:
        plugins = discover()
        for module in ("stormlog._analysis.report", "stormlog._plugins.load"):
            patch.setattr(f"{module}.discover", lambda: plugins)
        yield


def assert_peak(path, capsys, peak, words):
    assert stormlog.analyze(path).peak_bytes == peak
    for tool, *flag in COMMANDS:
        assert run(tool, ["analyze", *flag, str(path)]) == 0
        assert f"Peak Memory: {words}" in capsys.readouterr().out


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_json_gives_its_peak(shape, tmp_path, capsys):
    assert_peak(saved(tmp_path / "file", SHAPES[shape]), capsys, PEAK, "300.00 MB")


@pytest.mark.parametrize("shape", TEXTS)
def test_lines_and_rows_give_their_peak(shape, tmp_path, capsys):
    (tmp_path / "file").write_bytes(TEXTS[shape])
    assert_peak(tmp_path / "file", capsys, PEAK, "300.00 MB")


def test_events_come_back_from_csv_and_no_cell_is_a_formula(tmp_path, capsys):
    events = [*EVENTS, event(5, MIB, context='=1+"2"\n', job_id="007", metadata={"é": [1, None]})]
    write_events(tmp_path / "file", events, "csv")
    assert "\"'=1+" in (tmp_path / "file").read_text()
    assert stormlog.load_telemetry_events(tmp_path / "file") == events
    assert_peak(tmp_path / "file", capsys, PEAK, "300.00 MB")


@pytest.mark.parametrize(("levels", "peak"), [([100.0, PEAK, 200.0], PEAK), ([], None)])
def test_a_diagnose_bundle_gives_its_timeline_and_not_its_zeros(levels, peak, tmp_path, capsys):
    saved(tmp_path / "manifest.json", {"risk_detected": False})
    saved(tmp_path / "diagnostic_summary.json", {"backend": "cpu", "peak_bytes": 0})
    timeline = {"timestamps": TIMES[: len(levels)], "allocated": levels, "reserved": levels}
    saved(tmp_path / "telemetry_timeline.json", timeline)
    for path in (tmp_path, tmp_path / "manifest.json"):
        assert_peak(path, capsys, peak, "300.00 MB" if peak else "not measured")


def test_placeholder_zeros_are_no_measurement(tmp_path, capsys):
    zeros = [event(0, 0, reserved=0, kind=kind) for kind in ("collector_degraded", "start", "stop")]
    path = saved(tmp_path / "file", monitored([], alerts=0) | {"events": zeros})
    assert_peak(path, capsys, None, "not measured")
    assert run("gpumemprof", ["analyze", str(path), "--output", str(tmp_path / "report")]) == 0
    report = json.loads((tmp_path / "report").read_text())
    assert (report["optimization_score"]["grade"], report["collector_failure_event_count"]) == (
        None,
        1,
    )


def test_a_report_shows_the_phases_and_how_the_session_ended(tmp_path):
    events = [phase(0.5, "enter", "load"), *EVENTS, phase(1.5, "exit", "load")]
    report = stormlog.analyze(saved(tmp_path / "file", events))
    assert [(use.path, use.peak_bytes) for use in report.phases] == [(("load",), 100 * MIB)]
    assert (report.status, report.devices[0].capacity_bytes) == ("incomplete", 16 * GIB)
    ended = saved(tmp_path / "file", [*events, event(9, kind="stop")])
    assert stormlog.analyze(ended).status == "completed"


WHOLE = json.dumps(monitored(USAGE, alerts=[]))
BAD = {
    "empty": ("", "empty"),
    "cut": (WHOLE[:-30], "cut short"),
    "cut under a comment": (f"# My run\n{WHOLE[:-30]}", "damaged at line 2"),
    "cut row": (SNAPSHOTS + "17,monitor", "line 3"),
    "damaged line": (LINES.replace("}\n", "\n", 2).replace("\n", "}\n", 1), "line 2"),
    "thousands": ("timestamp;allocated_memory\n17;1,000\n", "'1,000' may have a decimal mark"),
    "foreign": ('{"name": "x"}', "no telemetry events"),
    "newer": (json.dumps([record(schema_version=5)]), "schema_version"),
    "uneven": (json.dumps(monitored(USAGE, alerts=[]) | {"timestamps": [1]}), "differ in length"),
    "words": (
        json.dumps(monitored(USAGE, alerts=[]) | {"memory_usage": ["a", 1, 2]}),
        "memory must be a number, not 'a'",
    ),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_is_refused_with_its_cause(fault, tmp_path, capsys):
    text, cause = BAD[fault]
    (path := tmp_path / "file").write_text(text)
    if fault != "foreign":
        with pytest.raises(stormlog.StormlogError, match=cause):
            stormlog.load(path)
    for tool, *flag in COMMANDS:
        assert run(tool, ["analyze", *flag, str(path)]) == 5
        error = capsys.readouterr().err
        assert str(path) in error and cause in error


def test_a_series_too_short_to_show_a_leak_says_so_beside_its_grade(tmp_path, capsys):
    for count, is_said in ((9, True), (10, False)):
        path = saved(tmp_path / "file", monitored([100.0] * count, alerts=[]))
        assert run("gpumemprof", ["analyze", str(path)]) == 0
        assert ("too few samples" in capsys.readouterr().out) == is_said


@pytest.mark.parametrize("name", ["pid", "rank", "host"])
def test_a_stored_session_is_kept_though_it_has_a_null(name, tmp_path):
    session = {"session_id": "a", "status": "interrupted", "started_at_ns": 1, name: None}
    path = saved(tmp_path / "file", monitored(USAGE, alerts=[]) | {"session": session})
    assert stormlog.analyze(path).status == "interrupted"


def test_any_mapping_is_taken_for_an_event():
    assert stormlog.project_telemetry_event(OrderedDict(record())).session_id == "one"
