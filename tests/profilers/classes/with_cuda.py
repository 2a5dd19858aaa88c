"""PyTorch's classes, on its real CUDA allocator and two simulated GPUs."""

import json
import os
import pickle
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from profilers.classes import own_process
from simulated_gpu import CONTEXT

import stormlog
from stormlog.cli import main
from stormlog.context_profiler import get_global_profiler
from support import MIB, wait_until

kept = []


def take(index, mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=f"cuda:{index}")


def allocate(index, mib, spike=0):
    """Keep `mib` more. For no time at all, `spike` is taken on top of that."""
    kept.append(take(index, mib))
    take(index, spike)


def check_the_first_spike_on_an_unused_gpu_is_exact():
    profiler = stormlog.GPUMemoryProfiler(collect_stack_traces=True)
    assert list(profiler.get_summary()) == ["message"]
    with patch("torch.cuda.synchronize", wraps=torch.cuda.synchronize) as synchronize:
        result = profiler.profile_function(allocate, 0, 10, spike=400)
    assert (result.peak_memory_usage(), result.peak_is_exact) == (410 * MIB, True)
    assert (result.memory_allocated, result.memory_freed) == (410 * MIB, 400 * MIB)
    assert (result.memory_diff(), result.memory_after.active_memory) == (10 * MIB, 10 * MIB)
    assert result.memory_peak.reserved_memory == 410 * MIB
    assert "with_cuda.py" in result.memory_before.stack_trace
    synchronize.assert_called_once_with(torch.device("cuda:0"))


def check_a_later_region_does_not_inherit_the_mark_nor_reset_it():
    profiler = stormlog.GPUMemoryProfiler("cuda:0")
    for _ in range(2):
        with pytest.raises(KeyError), profiler.profile_context("small"):
            allocate(0, 5)
            raise KeyError
    summary = profiler.get_summary()
    assert (summary["peak_memory_usage"], summary["baseline_memory_usage"]) == (20 * MIB, 10 * MIB)
    assert summary["function_summaries"]["small"]["avg_memory_allocated"] == 5 * MIB
    assert (summary["net_memory_change"], summary["device"]) == (10 * MIB, "cuda:0")
    assert not profiler.results[0].peak_is_exact
    assert torch.cuda.max_memory_allocated(0) == 410 * MIB


def check_each_device_has_its_own_global_profiler():
    assert stormlog.profile_function(lambda: 7)() == 7
    with stormlog.profile_context("other", device=1) as other:
        allocate(1, 20)
    assert other.results[0].memory_after.to_dict()["allocated_memory"] == 20 * MIB
    assert get_global_profiler("cuda:0") is get_global_profiler() is not other
    assert [result.function_name for result in get_global_profiler().results] == ["<lambda>"]
    for device in (2, "mps"):
        with pytest.raises(ValueError, match="Unknown device"):
            stormlog.GPUMemoryProfiler(device)


def check_tensors_are_counted_on_request():
    profiler, kept = stormlog.GPUMemoryProfiler(track_tensors=True), []
    made = profiler.profile_function(lambda: kept.extend([take(0, 1), take(0, 1), torch.ones(1)]))
    assert (made.tensors_created, profiler.profile_function(kept.pop, 0).tensors_deleted) == (2, 0)
    assert profiler.profile_function(kept.clear).tensors_deleted == 1


def check_monitoring_keeps_the_latest_snapshots():
    with stormlog.GPUMemoryProfiler(max_snapshots=2) as profiler:
        profiler.start_monitoring(0.001)
        wait_until(lambda: len(profiler.snapshots) == 2)
        started = time.time()
        wait_until(lambda: profiler.snapshots[0].timestamp > started)
    assert [snapshot.operation for snapshot in profiler.snapshots] == ["monitor"] * 2


def check_a_tracker_alerts_on_a_spike_and_keeps_the_allocators_history():
    tracker = stormlog.MemoryTracker(
        1, 600, enable_oom_flight_recorder=True, enable_native_cuda_history=True
    )
    with tracker:
        (sample,) = wait_until(lambda: tracker.get_events("sample"))
        allocate(1, 0, spike=79_000)
        bundle = tracker.handle_exception(torch.OutOfMemoryError("no room"))
    assert (sample.memory_allocated, sample.device_used) == (20 * MIB, CONTEXT + 20 * MIB)
    assert [alert.event_type for alert in tracker.get_alerts()] == ["error", "critical"]
    assert tracker.get_statistics()["peak_memory"] == 79_020 * MIB
    snapshot = Path(bundle, "cuda_allocator_snapshot.pickle").read_bytes()
    (spike,) = (e for e in pickle.loads(snapshot)["device_traces"][1] if e["action"] == "alloc")
    assert (spike["size"], spike["frames"][0]["name"]) == (79_000 * MIB, "take")
    assert not torch._C._cuda_isHistoryEnabled()
    tracker.export_events("gpu.json", "json")
    events = stormlog.load_telemetry_events("gpu.json")
    assert {(event.collector, event.device_id) for event in events} == {
        ("stormlog.cuda_tracker", 1)
    }


def check_a_tracker_saves_the_jobs_own_history_and_leaves_it_as_it_is():
    torch.cuda.memory._record_memory_history()
    settings = {"enable_oom_flight_recorder": True, "enable_native_cuda_history": True}
    with stormlog.MemoryTracker(0, 600, **settings) as tracker:
        take(0, 7)
        bundle = tracker.handle_exception(torch.OutOfMemoryError("no room"))
    saved = pickle.loads(Path(bundle, "cuda_allocator_snapshot.pickle").read_bytes())
    os.environ["TORCH_SYMBOLIZE_MODE"] = "dladdr"
    for snapshot in (saved, torch.cuda.memory._snapshot()):
        actions = [entry["action"] for entry in snapshot["device_traces"][0]]
        assert actions == ["alloc", "free_requested", "free_completed"]
    torch.cuda.memory._record_memory_history(None)


def check_a_spike_that_the_job_resets_is_in_the_peak_of_a_region_and_a_tracker():
    def step():
        allocate(0, 0, spike=3000)
        torch.cuda.reset_peak_memory_stats(0)

    level = torch.cuda.memory_allocated(0)
    with stormlog.MemoryTracker(0, 600) as tracker:
        wait_until(lambda: tracker.get_events("sample"))
        result = stormlog.GPUMemoryProfiler(0).profile_function(step)
    assert (result.peak_memory_usage(), result.peak_is_exact) == (level + 3000 * MIB, True)
    assert tracker.get_statistics()["peak_memory"] == level + 3000 * MIB


def check_a_device_that_fails_does_not_hide_the_jobs_own_error():
    failure = RuntimeError("CUDA error: an illegal memory access was encountered")
    profiler, failing = stormlog.GPUMemoryProfiler(), patch("torch._C._cuda_memoryStats")
    with pytest.raises(KeyError), profiler.profile_context():
        failing.start().side_effect = failure
        raise KeyError
    failing.stop()
    assert profiler.results == []


def check_the_command_reads_a_gpu_of_its_own():
    torch.cuda.empty_cache()
    allocate(1, 73_000)
    torch.cuda.reset_peak_memory_stats(1)
    torch.cuda.empty_cache = lambda: print("emptied")
    line = "track --device 1 --duration 0.1 --watchdog --output t.csv"
    assert "at 90.1%\nemptied" in own_process.output_of(main, line)
    (use,) = stormlog.analyze("t.csv").devices
    assert (use.name, use.peak_bytes) == ("cuda:1", 73_020 * MIB)
    own_process.output_of(main, "diagnose --device 1 --duration 0.1 --native-history --output b", 3)
    summary = json.loads(Path("b/diagnostic_summary.json").read_text())
    assert summary["risk_flags"]["high_utilization"]
    assert Path("b/cuda_allocator_snapshot.pickle").exists()
    own_process.output_of(main, "monitor --device 2", 2)
