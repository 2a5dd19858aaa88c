"""A program written for Stormlog 0.4. It passes unchanged on 0.4.3 and on this version.

Run it in an empty folder, with PyTorch, JAX, TensorFlow and the plotting libraries installed.
"""

import csv
import itertools
import json
import time
from pathlib import Path

import numpy as np

import stormlog

MB = 2**20


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def refuses(error, action):
    try:
        action()
    except error:
        return True
    return False


def the_cpu_profiler():
    profiler, kept = stormlog.CPUMemoryProfiler(), []
    with profiler.profile_context("load"):
        kept.append(np.ones(64 * MB // 8))
    result = profiler.profile_function(sorted, [2, 1], reverse=True)
    assert [each.name for each in profiler.results] == ["load", "sorted"]
    assert 60 * MB < profiler.results[0].memory_diff() < 70 * MB
    assert result.to_dict()["after"]["rss"] == result.snapshot_after.rss <= result.peak_rss
    profiler.start_monitoring(interval=0.01)
    until(lambda: len(profiler.snapshots) >= 2)
    profiler.stop_monitoring()
    summary = profiler.get_summary()
    assert (summary["mode"], summary["snapshots_collected"]) == ("cpu", len(profiler.snapshots))
    assert summary["peak_memory_usage"] > summary["baseline_rss"] + 60 * MB
    profiler.clear_results()
    assert (profiler.results, profiler.snapshots) == ([], [])


def the_cpu_tracker_and_its_files():
    from stormlog.telemetry import project_telemetry_events
    from stormlog.telemetry_sink import TelemetrySinkConfig

    sink = TelemetrySinkConfig(root_dir=Path("sink"))
    tracker = stormlog.CPUMemoryTracker(0.01, 1000, True, "job-7", 1, 0, 2, sink)
    assert refuses(RuntimeError, lambda: tracker.enter_phase("early"))
    tracker.start_tracking()
    with tracker.phase("train", metadata={"epoch": 3}), tracker.phase("forward"):
        until(lambda: len(tracker.get_events("sample")) >= 3)
    tracker.stop_tracking()
    tracker.export_events("cpu.json", format="json")
    tracker.export_events("cpu.csv")

    assert tracker.get_statistics()["session_status"] == "completed"
    assert tracker.get_session_summary().job_id == "job-7"
    events = stormlog.load_telemetry_events("cpu.json")
    assert len(events) == len(stormlog.load_telemetry_events("sink")) == len(tracker.get_events())
    assert {(e.collector, e.rank, e.device_id) for e in events} == {("stormlog.cpu_tracker", 1, -1)}
    scopes = [e.metadata["phase_scope"] for e in events if e.event_type == "phase_enter"]
    assert [(scope["path"], scope["depth"]) for scope in scopes] == [
        (["train"], 1),
        (["train", "forward"], 2),
    ]
    assert scopes[0]["attributes"] == {"epoch": 3}
    assert scopes[1]["parent_scope_id"] == scopes[0]["scope_id"]
    assert {record.source_kind for record in project_telemetry_events(events)} == {"cpu"}
    assert "phase" in {marker.kind for marker in stormlog.derive_timeline_markers(events)}
    with open("cpu.csv", newline="") as file:
        assert [row["event_type"] for row in csv.DictReader(file)][-1] == "stop"
    assert set(tracker.get_memory_timeline()) == {"timestamps", "allocated", "reserved"}


def a_device_of_our_own():
    class Card(stormlog.DeviceMemoryCollector):
        megabytes = 100

        def name(self):
            return "cuda"

        def is_available(self):
            return True

        def capabilities(self):
            return stormlog.DeviceMemoryCapabilities("cuda", "my.card", "script", *[True] * 7)

        def sample(self):
            used = self.megabytes * MB
            return stormlog.DeviceMemorySample(
                used, used, used, 1000 * MB - used, 1000 * MB, used, 0, 0
            )

    card, alerts = Card(), []
    tracker = stormlog.MemoryTracker(
        sampling_interval=0.01, enable_oom_flight_recorder=True, collector=card
    )
    tracker.set_threshold("memory_warning_percent", 50)
    tracker.add_alert_callback(alerts.append)

    def step():
        with tracker.capture_oom("step", metadata={"batch": 64}):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with tracker:
        until(lambda: tracker.get_events("sample"))
        for card.megabytes, kind in ((600, "warning"), (970, "critical")):
            until(lambda kind=kind: kind in {alert.event_type for alert in alerts})
        assert refuses(RuntimeError, step)
    assert alerts[0].context == "WARNING: Memory usage at 60.0%"
    statistics = tracker.get_statistics()
    assert (statistics["peak_memory"], statistics["memory_utilization_percent"]) == (970 * MB, 97)
    assert statistics["collector_health_status"] == "healthy"
    about = json.loads(Path(tracker.last_oom_dump_path, "metadata.json").read_text())
    assert (about["context"], about["custom_metadata"]["batch"]) == ("step", 64)
    assert tracker.handle_exception(KeyError("other")) is None
    assert refuses(ValueError, lambda: tracker.set_threshold("nothing", 1))
    assert refuses(ValueError, lambda: tracker.export_events("events.xml", "xml"))
    assert refuses(ValueError, lambda: stormlog.MemoryTracker("cuda:0", collector=card))


def plots_and_utilities():
    def snapshot(second, size):
        return stormlog.MemorySnapshot(second, *[size * MB] * 5, 0, 0)

    ends = snapshot(1, 10), snapshot(2, 30), snapshot(2, 50)
    result = stormlog.ProfileResult("step", 1.0, *ends, 40 * MB, 20 * MB, 0, 0)
    assert (result.memory_diff(), result.peak_memory_usage()) == (20 * MB, 50 * MB)
    visualizer = stormlog.MemoryVisualizer()
    visualizer.plot_memory_timeline([result], save_path="timeline.png", interactive=False)
    assert Path("timeline.png").read_bytes().startswith(b"\x89PNG")
    assert visualizer.plot_function_comparison([result], metric="peak_memory").data
    exported = visualizer.export_data([result], list(ends), format="json", save_path="data")
    assert json.loads(Path(exported).read_text())["metadata"]["num_snapshots"] == 3
    assert [stormlog.format_bytes(size) for size in (0, 1536)] == ["0 B", "1.50 KB"]
    assert stormlog.convert_bytes(2048, "MB", "GB") == 2
    if stormlog.detect_torch_runtime_backend() == "cpu":
        assert refuses(RuntimeError, stormlog.GPUMemoryProfiler)
        assert "error" in stormlog.get_gpu_info()
    assert refuses(ValueError, lambda: stormlog.MemoryTracker("cpu"))


def with_jax():
    import jax.numpy as jnp

    from stormlog import jax as profiling

    loops, seen = profiling.JAXProfiler(), []
    loops.profile_training(seen.append, itertools.count(), epochs=2, steps_per_epoch=2)
    loops.profile_inference(lambda batch: seen.append(batch.shape), jnp.ones((3, 4)), batch_size=2)
    assert seen == [0, 1, 0, 1, (2, 4), (1, 4)]

    @profiling.profile_function(name="double")
    def double(array):
        return array * 2

    with profiling.profile_context("block") as profiler:
        assert double(jnp.ones(2)).tolist() == [2, 2]
    assert profiler is loops.profiler
    result = loops.get_results()
    assert [snapshot.name for snapshot in result.snapshots[-4:]] == [
        *("block_before", "double_before", "double_after", "block_after")
    ]
    assert result.function_profiles["step_1"]["calls"] == 2
    assert result.memory_growth_rate >= 0
    with profiling.MemoryTracker(sampling_interval=0.01) as tracker:
        pass
    tracked = tracker.get_tracking_results()
    assert tracked.session_summary.status == "completed"
    assert tracked.process_memory_bytes > 0
    assert profiling.MemoryAnalyzer().analyze_memory_gaps([]) == []
    assert profiling.get_system_info()["device_info"]["kind"] == profiling.get_device_info()["kind"]


def with_tensorflow():
    import keras
    import tensorflow as tf

    from stormlog import tensorflow as profiling

    profiler = profiling.TFMemoryProfiler(device="/CPU:0", enable_tensor_tracking=True)
    with profiler.profile_context("block"):
        assert profiler.profile_function(abs)(-1) == 1
    names = [snapshot.name for snapshot in profiler.get_results().snapshots]
    assert names == ["block_start", "abs_before", "abs_after", "block_end"]

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    inputs = np.ones((4, 2), "float32")
    loops = profiling.TensorFlowProfiler("/CPU:0")
    dataset = tf.data.Dataset.from_tensor_slices((inputs, inputs[:, :1] * 9)).batch(2)
    loops.profile_training(model, dataset, epochs=2)
    loops.profile_inference(model, inputs, batch_size=4)
    assert model.get_weights()[1] > 0
    assert set(loops.get_results().function_profiles) == {
        *("training", "epoch_0", "epoch_1", "step_0", "step_1", "inference", "inference_batch_0")
    }
    profiling.TensorFlowVisualizer().export_data(loops.get_results(), "tf.json", format="json")
    assert json.loads(Path("tf.json").read_text())["snapshots"][0]["cpu_memory_mb"] > 100

    tracker, alerts = profiling.TensorFlowMemoryTracker(0.01, 1, "/CPU:0", False, 5), []
    tracker.add_alert_callback(alerts.append)
    tracker.start_tracking()
    until(lambda: len(alerts) > 5)
    tracked = tracker.stop_tracking()
    assert set(alerts[0]) == {"timestamp", "memory_mb", "threshold_mb", "message"}
    assert len(tracked.memory_usage) == len(tracked.timestamps) == 5
    assert tracked.history_dropped_samples > 0
    assert tracked.peak_memory >= tracked.average_memory >= tracked.min_memory > 100
    assert tracker.check_alerts()
    for record in tracked.events:
        stormlog.validate_telemetry_record(record)
    assert "tensorflow_version" in profiling.get_system_info()


PARTS = (
    the_cpu_profiler,
    the_cpu_tracker_and_its_files,
    a_device_of_our_own,
    plots_and_utilities,
    with_jax,
    with_tensorflow,
)

if __name__ == "__main__":
    for part in PARTS:
        part()
    print(f"{len(PARTS)} parts passed on Stormlog {stormlog.__version__}")
