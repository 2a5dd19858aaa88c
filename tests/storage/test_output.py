"""Streams are added to, and a name that we chose never replaces a file that we did not write."""

import os
import socket
import subprocess
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import stormlog
from stormlog._cli import build_app
from stormlog._profilers.formats.files import write_json
from stormlog._profilers.formats.sessions import new_session
from stormlog._profilers.formats.sink import AppendOnlyTelemetrySink, TelemetrySinkConfig
from stormlog._storage.write.user_files import default_name
from stormlog.cpu_profiler import CPUMemoryTracker
from stormlog.jax import MemoryVisualizer as JAXVisualizer
from stormlog.jax.cli import main as jaxmemprof
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from stormlog.visualizer import MemoryVisualizer
from support import STORMLOG

HEADER = "time_s,host,"


@pytest.fixture
def recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return RecordingBuilder(tmp_path / "runs/results").samples(Series("rss_bytes"), [5]).finish()


def files(folder):
    return sorted(path.name for path in folder.iterdir() if not path.is_dir())


def test_an_export_to_standard_output_is_added_to_a_log(recording, tmp_path):
    (log := tmp_path / "log.txt").write_text("earlier\n")
    command = f"'{STORMLOG}' export runs/results --to csv -o - >> log.txt"
    subprocess.run(command, shell=True, check=True)
    assert log.read_text().startswith(f"earlier\n{HEADER}")


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "link"])
@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_a_descriptor_is_written_where_it_stands(recording, tmp_path, name, mode):
    with open("log", mode, 0) as log:
        os.symlink(f"/dev/fd/{log.fileno()}", "link")
        log.write(b"before\n")
        stormlog.export(recording, name.format(log.fileno()), to="csv")
        write_json(name.format(log.fileno()), 7)
        log.write(b"after\n")
    before, header, _, *rest = (tmp_path / "log").read_text().splitlines()
    assert (before, header.startswith(HEADER), rest) == ("before", True, ["7", "after"])


def test_a_socket_takes_an_export_although_it_cannot_be_opened_by_name(recording):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stormlog.export(recording, f"/dev/fd/{theirs.fileno()}", to="csv")
        assert ours.recv(1000).decode().startswith(HEADER)


def test_a_named_file_is_replaced_through_its_link_and_stays_private(recording, tmp_path):
    (real := tmp_path / "real.csv").touch(0o600)
    os.symlink(real, "link.csv")
    stormlog.export(recording, "link.csv", to="csv")
    assert real.read_text().startswith(HEADER)
    assert (os.path.islink("link.csv"), real.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(
    ("command", "ending"),
    [("export --to csv", "csv"), ("export --to json", "json"), ("report", "html")],
)
def test_a_default_name_spares_the_users_file_and_renews_ours(recording, tmp_path, command, ending):
    (theirs := tmp_path / f"results.{ending}").write_text("mine")
    for _ in range(2):
        result = CliRunner().invoke(build_app(), [*command.split(), "runs/results"])
        assert f"wrote results-2.{ending}" in result.output
    assert (theirs.read_text(), files(tmp_path)) == ("mine", [f"results-2.{ending}", theirs.name])


@pytest.mark.parametrize("change", ["edited", "renamed", "linked"])
def test_a_file_that_the_user_has_taken_over_is_theirs(tmp_path, change):
    with default_name(tmp_path / "a.csv") as written:
        written.write_text("ours")
    name = written if change == "edited" else tmp_path / "b.csv"
    if change == "edited":
        written.write_text("mine")
    elif change == "renamed":
        written.rename(name)
    else:
        name.symlink_to("absent")
    with default_name(name) as path:
        assert path.name == f"{name.stem}-2.csv"


def test_the_plots_and_analysis_of_0_4_spare_the_users_files(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, dpi: path.touch())
    series = {"memory_usage": [1.0, 2.0], "timestamps": [0.0, 1.0]}
    write_json(tmp_path / "input", {"peak_memory": 2, "average_memory": 1, "duration": 1, **series})
    (out := tmp_path / "out").mkdir()
    theirs = ["analysis.json", "memory_timeline.png", "timeline.png"]
    for name in theirs:
        (out / name).write_text("mine")
    for _ in range(2):
        arguments = ["analyze", "--input", str(tmp_path / "input"), "--output", str(out), "--plot"]
        assert jaxmemprof(arguments) == 0
        JAXVisualizer().save_plots(SimpleNamespace(**series), out)
    assert [(out / name).read_text() for name in theirs] == ["mine"] * 3
    ours = {"analysis-2.json", "memory_timeline-2.png", "timeline-2.png"}
    assert set(files(out)) - {"heatmap.png"} == {*theirs, *ours}


def test_two_exports_in_one_second_are_both_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    for _ in range(2):
        MemoryVisualizer().export_data([], [], "json", tmp_path / "data")
        CPUMemoryTracker().export_events_with_timestamp(tmp_path, "json")
    assert len(files(tmp_path)) == 4


def test_a_sink_spares_files_that_only_have_the_names_of_its_own(tmp_path):
    theirs = [tmp_path / "rollups.json", tmp_path / "segment-000001.jsonl"]
    for path in theirs:
        path.write_text('{"text": "mine"}')
    config = TelemetrySinkConfig(tmp_path, rollover_max_events=1, retention_max_files=1)
    sink = AppendOnlyTelemetrySink(config)
    sink.start_session(new_session("test"))
    for number in range(3):
        sink.append({"number": number})
    sink.close()
    assert [path.read_text() for path in theirs] == ['{"text": "mine"}'] * 2
    assert len(list(tmp_path.glob("segment-*"))) == 2

    (tmp_path / "manifest.json").write_text("// mine\n{}")
    with pytest.raises(FileExistsError, match="belongs to something else"):
        AppendOnlyTelemetrySink(config)
