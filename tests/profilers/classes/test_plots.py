"""The visualizers draw the figures that were measured."""

import csv
import json
import signal
import subprocess
import sys
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest

import stormlog
import stormlog.jax
from stormlog.tensorflow import TensorFlowVisualizer
from stormlog.tensorflow.tracker import TrackingResult
from support import MIB, analysis

ODD = r"=$\frac{$ <b>"


def snapshot(second, megabytes):
    return stormlog.MemorySnapshot(second, megabytes * MIB, 500 * MIB, 0, 0, 0, 0, 0)


def result(name, second, before, peak, after):
    ends = snapshot(second, before), snapshot(second + 1, after), snapshot(second + 1, peak)
    gross = (peak - before) * MIB, (peak - after) * MIB
    return stormlog.ProfileResult(name, 1.0, *ends, *gross, 0, 0)


RESULTS = [result("load", 100, 0, 40, 30), result(ODD, 102, 30, 430, 30)]
TRACKED = TrackingResult(100, 102, [10, 20, 15], [100, 101, 102], peak_memory=90)


def lines_of(figure):
    lines = figure.axes[0].lines
    return {line.get_label(): [y for y in line.get_ydata() if y == y] for line in lines}


def test_the_timeline_shows_a_peak_that_no_snapshot_has(tmp_path):
    path = tmp_path / "new" / "timeline.png"
    figure = stormlog.MemoryVisualizer().plot_memory_timeline(RESULTS, None, path, False)
    assert lines_of(figure) == {
        "Allocated": [0, 30, 30, 30],
        "Reserved": [500] * 4,
        "Peak in a call": [40, 40, 430, 430],
    }
    assert path.read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_fails_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fail(figure, path, dpi):
        path.write_text("half")
        raise OSError("the disk is full")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    (tmp_path / "timeline.png").write_text("earlier")
    with pytest.raises(OSError, match="full"):
        stormlog.MemoryVisualizer().plot_memory_heatmap(RESULTS, tmp_path / "timeline")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_names_stay_text_in_pictures_pages_and_spreadsheets(tmp_path):
    visualizer = stormlog.MemoryVisualizer()
    (bars,) = visualizer.plot_function_comparison(RESULTS, save_path=tmp_path / "bars.svg").data
    assert (bars.x, bars.y) == ((400, 40), (r"=$\frac{$ &lt;b&gt;", "load"))
    assert "<svg" in (tmp_path / "bars.svg").read_text()
    heatmap = visualizer.plot_memory_heatmap(RESULTS, tmp_path / "heatmap.png")
    assert [text.get_text() for text in heatmap.axes[0].texts[4:]] == ["430", "400", "400", "1"]
    assert len(visualizer.create_dashboard(RESULTS, save_path=tmp_path / "all.html").data) == 6
    assert "plotly" in (tmp_path / "all.html").read_text()
    with open(visualizer.export_data(RESULTS, save_path=tmp_path / "data"), newline="") as file:
        assert [row["function_name"] for row in csv.DictReader(file)] == ["load", f"'{ODD}"]


def test_each_rank_has_a_line_of_its_samples(tmp_path):
    events = [
        {"timestamp": second, "memory_allocated": size * MIB, "rank": rank, "world_size": 2}
        for rank, second, size in ((1, 2, 8), (0, 1, 1), (1, 1, 5), (0, 2, 2))
    ]
    events.append({"timestamp": 0, "memory_allocated": 0, "type": "start"})
    figure = stormlog.MemoryVisualizer().plot_cross_rank_timeline(events, tmp_path / "ranks.png")
    assert lines_of(figure) == {"Rank 0": [1, 2], "Rank 1": [5, 8]}


def test_a_cpu_profilers_export_opens_in_analyze(tmp_path):
    with stormlog.CPUMemoryProfiler() as profiler:
        profiler.start_monitoring()
    path = stormlog.MemoryVisualizer(profiler).export_data(save_path=tmp_path / "cpu")
    assert analysis(path)["peak_bytes"] == max(each.rss for each in profiler.snapshots)


def test_no_data_and_unknown_choices_are_refused():
    visualizer = stormlog.MemoryVisualizer()
    for action, complaint in (
        (visualizer.plot_memory_timeline, "No data"),
        (visualizer.plot_memory_heatmap, "No data"),
        (visualizer.export_data, "No data"),
        (lambda: visualizer.plot_function_comparison(RESULTS, "size"), "Unknown metric"),
        (lambda: visualizer.export_data(RESULTS, format="xml"), "Unsupported format"),
    ):
        with pytest.raises(ValueError, match=complaint):
            action()


def test_megabytes_and_bytes_give_the_same_plot(tmp_path):
    in_bytes = stormlog.jax.TrackingResult(100, 102, 3, 90 * MIB, 0, 0, 0)
    in_bytes.memory_usage, in_bytes.timestamps = [10 * MIB, 20 * MIB, 15 * MIB], [100, 101, 102]
    for visualizer, tracked in (
        (TensorFlowVisualizer(), TRACKED),
        (stormlog.jax.MemoryVisualizer("ggplot", (4, 3)), in_bytes),
    ):
        figure = visualizer.plot_memory_timeline(tracked, save_path=tmp_path / "timeline.png")
        assert lines_of(figure) == {"Device": [10, 20, 15], "Peak": [90, 90]}
        visualizer.export_data(tracked, tmp_path / "data.json", "json")
        rows = json.loads((tmp_path / "data.json").read_text())["snapshots"]
        assert [row["gpu_memory_mb"] for row in rows] == [10, 20, 15]


def test_a_result_from_the_cpu_is_drawn_from_the_process(tmp_path):
    snapshots = [
        stormlog.jax.MemorySnapshot(
            second, "step", 0, second * MIB, 0, device_memory_available=False
        )
        for second in (1, 2)
    ]
    profiles = {"step": {"calls": 1, "total_duration": 1.0, "peak_memory_bytes": 9 * MIB}}
    profiled = stormlog.jax.ProfileResult(
        1, 2, 9 * MIB, MIB, MIB, snapshots, profiles, memory_source="process_rss"
    )
    visualizer = stormlog.jax.MemoryVisualizer(figure_size=(6, 4))
    figure = visualizer.plot_memory_timeline(profiled, True, tmp_path / "page.html")
    assert {line.name: line.y for line in figure.data} == {"Process RSS": (1, 2), "Peak": (9, 9)}
    visualizer.save_plots(profiled, tmp_path / "plots")
    saved = {path.stem for path in (tmp_path / "plots").glob("*.png")}
    assert saved == {"timeline", "heatmap", "function_comparison"}


def test_the_dashboard_is_served_on_loopback_until_interrupted():
    program = """if True:
        import signal, types, stormlog.tensorflow as t
        signal.signal(signal.SIGINT, signal.default_int_handler)
        result = types.SimpleNamespace(memory_usage=[1, 2], timestamps=[0, 1])
        t.TensorFlowVisualizer().create_interactive_dashboard(result, port=0)
    """
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as server:
        try:
            address = server.stderr.readline().decode().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            with build_opener(ProxyHandler({})).open(address, timeout=60) as page:
                assert b"Memory over time" in page.read()
            # It logs a request once it is done with it.
            server.stderr.readline()
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0


@pytest.mark.parametrize(
    "results",
    [
        SimpleNamespace(snapshots=[SimpleNamespace(timestamp=1, gpu_memory_mb=3)]),
        SimpleNamespace(
            peak_memory_bytes=3 * MIB,
            snapshots=[SimpleNamespace(timestamp=1, device_memory_bytes=3 * MIB)],
        ),
        SimpleNamespace(peak_memory_bytes=3 * MIB, memory_usage=[3 * MIB], timestamps=[1]),
    ],
    ids=["only snapshots", "only snapshots of jax", "tracked by jax"],
)
def test_any_result_is_exported_in_megabytes(results, tmp_path):
    TensorFlowVisualizer().export_data(results, path := tmp_path / "rows.json", "json")
    assert [row["gpu_memory_mb"] for row in json.loads(path.read_text())["snapshots"]] == [3]
