"""TensorFlow's classes, on the CPU, and last with its runtime told that it has GPUs."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from profilers.classes import own_process, program_for_0_4
from profilers.classes.apart import the_brief_array_is_in_every_peak
from tensorflow.python.eager.context import PhysicalDevice, context

import stormlog
from stormlog.tensorflow import TensorFlowAnalyzer, TensorFlowMemoryTracker, TFMemoryProfiler
from stormlog.tensorflow import context_profiler as ambient
from stormlog.tensorflow.cli import main
from support import MIB, wait_until


def check_profiling_leaves_the_runtime_open_to_settings():
    with TensorFlowMemoryTracker(), TFMemoryProfiler().profile_context():
        pass
    assert not context()._initialized


def check_a_brief_tensor_is_in_every_peak_and_its_source_is_named():
    tf.ones(10)
    profiler = TFMemoryProfiler()

    def rise_mb(name):
        profile = profiler.function_profiles[name]
        return profile["peak_memory"] - profile["snapshots"][0].cpu_memory_mb

    the_brief_array_is_in_every_peak(profiler, lambda: tf.ones(100 * MIB), rise_mb)
    result = profiler.get_results()
    assert (result.memory_source, result.device_memory_available) == ("process_rss", False)
    assert result.peak_memory_mb > result.min_memory_mb + 390
    assert "gpu_memory_mb" in result.snapshots[0].unmeasured


def check_the_analyzer_finds_a_leak_in_a_profilers_result():
    profiler, kept = TFMemoryProfiler(), []
    for _ in range(12):
        with profiler.profile_context("step"):
            kept.append(tf.ones(9 * MIB))
    assert profiler.function_profiles["step"]["total_memory_used"] == pytest.approx(432, abs=20)
    leaks = TensorFlowAnalyzer().detect_memory_leaks(profiler.get_results())
    assert "monotonic_increase" in [leak["type"] for leak in leaks]


def check_devices_are_understood_or_refused():
    for name in ("cpu", "CPU:0", "/device:CPU:0", "/job:localhost/replica:0/task:0/device:CPU:0"):
        assert TFMemoryProfiler(name).device == "/CPU:0"
    for name in ("/GPU:1", "/CPU:1", "nonsense", "", "/GPU:-1"):
        for build in (TFMemoryProfiler, lambda name: TensorFlowMemoryTracker(device=name)):
            with pytest.raises(ValueError, match=r"Unknown device .* /CPU:0"):
                build(name)
    with pytest.warns(RuntimeWarning, match="finds no GPU"):
        assert TensorFlowMemoryTracker(device="/GPU:0").get_current_memory() > 100


def check_a_profiled_model_computes_the_same_and_counts_each_call_once():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="head")])
    model.compile("sgd", "mse")
    inputs, profiler = np.ones((4, 2), "float32"), TFMemoryProfiler()
    expected = model(inputs).numpy()
    ambient.profile_model(ambient.profile_model(model, profiler), profiler)
    assert (model(inputs).numpy() == expected).all()
    assert profiler.function_profiles["layer_head_0"]["calls"] == 1
    targets = expected + 1
    ambient.profile_keras_training(model, inputs, targets, 2, 3, (inputs, targets), profiler)
    calls = {name: profile["calls"] for name, profile in profiler.function_profiles.items()}
    assert (calls["train_step"], calls["validation"], calls["keras_training"]) == (4, 2, 1)
    assert (model(inputs).numpy() > expected).all()


def check_loops_hand_a_model_what_0_4_does():
    seen = []

    class Uncompiled(keras.Model):
        def train_step(self, batch):
            seen.append(batch)

    loops = ambient.TensorFlowProfiler()
    loops.profile_training(Uncompiled(), ["first", "second"])
    loops.profile_inference(lambda batch, training: seen.append(batch), [1, 2, 3], 2)
    loops.profile_inference(lambda batch, training: seen.append(batch.numpy().sum()), np.ones(3), 2)
    assert seen == ["first", "second", [1, 2], [3], 2, 1]
    assert loops.profiler.capture_snapshot("now", operation_name="load").operation_name == "load"


def check_the_command_tracks_itself_until_a_signal():
    line = "track --threshold 1 --device /CPU:0"
    own_process.check_series(own_process.results_of_tracking_until(signal.SIGTERM, main, line), MIB)


def check_a_program_written_for_0_4():
    program_for_0_4.with_tensorflow()


def check_a_gpu_is_read_from_its_allocator():
    runtime, gpus = context(), [PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in (0, 1)]
    runtime._physical_devices += gpus
    runtime._visible_device_list += gpus[1:]
    runtime.get_device_details = lambda device: {"device_name": "Stand-in"}
    answer = {"current": 5 * MIB, "peak": 5 * MIB}
    real = runtime.get_memory_info
    runtime.get_memory_info = lambda device: answer if device == "GPU:0" else real(device)
    with TensorFlowMemoryTracker(600, 300, enable_logging=False) as tracker:
        wait_until(lambda: tracker.get_tracking_results().memory_usage)
        with TFMemoryProfiler() as profiler:
            answer.update(current=6 * MIB, peak=405 * MIB)
    result, tracked = profiler.get_results(), tracker.get_tracking_results()
    assert (profiler.device, result.memory_source) == ("/GPU:0", "device_allocator")
    assert result.memory_usage == tracked.memory_usage == [5, 6]
    assert result.peak_memory_mb == tracked.peak_memory == 405
    assert [alert["memory_mb"] for alert in tracked.alerts_triggered] == [405]
    for record in tracked.events:
        stormlog.validate_telemetry_record(record)
        assert record["allocator_reserved_bytes"] is None
