"""PyTorch's classes, on a real PyTorch whose C functions for two GPUs are stood in for."""

import json
import pickle
import signal
import time
import types
from pathlib import Path

import pytest
import torch
from profilers.classes import own_process, program_for_0_4
from stormlog_torch.hardware import CAPACITY, Accelerator

import stormlog
from stormlog.cli import main
from stormlog.context_profiler import get_global_profiler
from support import MIB, wait_until

gpus, waits, history = None, [], []


def check_without_an_accelerator_the_cpu_classes_are_named():
    for build in (stormlog.GPUMemoryProfiler, stormlog.MemoryTracker):
        with pytest.raises(RuntimeError, match="CPUMemoryProfiler"):
            build()
        for device in ("cpu", "nonsense", -1):
            with pytest.raises(ValueError, match=str(device)):
                build(device)


def check_without_an_accelerator_the_command_reads_the_host():
    assert "Detected Backend: cpu" in own_process.output_of(main, "info --detailed")
    own_process.output_of(main, "info --device 1", 2)
    own_process.results_of_tracking_until(signal.SIGTERM, main, "track --format json")


def check_a_program_written_for_0_4():
    program_for_0_4.plots_and_utilities()


def allocate(index, size, spike=0):
    gpus.allocate(index, size * MIB, spike=spike * MIB)
    stats = gpus.stats[index]
    stats["allocated_bytes"]["all"]["allocated"] += (max(size, 0) + spike) * MIB
    stats["allocated_bytes"]["all"]["freed"] += (max(-size, 0) + spike) * MIB
    stats["active_bytes"]["all"]["current"] += size * MIB


def memory_info(index):
    return CAPACITY - 500 * MIB - gpus.stats[index]["reserved_bytes"]["all"]["current"], CAPACITY


def check_the_first_spike_on_an_unused_gpu_is_exact():
    global gpus
    gpus = Accelerator("cuda", ["aa", "bb"])
    gpus.initialise(0, 1)
    cuda = torch.cuda
    cuda.is_available, cuda.device_count, cuda.current_device = lambda: True, lambda: 2, lambda: 0
    cuda.synchronize, cuda.is_current_stream_capturing = waits.append, lambda: False
    cuda.mem_get_info = memory_info

    profiler = stormlog.GPUMemoryProfiler(collect_stack_traces=True)
    assert list(profiler.get_summary()) == ["message"]
    result = profiler.profile_function(allocate, 0, 10, spike=400)
    assert (result.peak_memory_usage(), result.peak_is_exact) == (410 * MIB, True)
    assert (result.memory_allocated, result.memory_freed) == (410 * MIB, 400 * MIB)
    assert (result.memory_diff(), result.memory_after.active_memory) == (10 * MIB, 10 * MIB)
    assert result.memory_peak.reserved_memory == 420 * MIB
    assert "with_torch.py" in result.memory_before.stack_trace
    assert waits == [torch.device("cuda:0")]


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
    assert gpus.trespasses == []


def check_each_device_has_its_own_global_profiler():
    assert stormlog.profile_function(lambda: 7)() == 7
    with stormlog.profile_context("other", device=1) as other:
        allocate(1, 3)
    assert other.results[0].memory_after.to_dict()["allocated_memory"] == 3 * MIB
    assert get_global_profiler("cuda:0") is get_global_profiler() is not other
    assert [result.function_name for result in get_global_profiler().results] == ["<lambda>"]
    for device in (2, "mps"):
        with pytest.raises(ValueError, match="Unknown device"):
            stormlog.GPUMemoryProfiler(device)


def check_tensors_are_counted_on_request():
    class OnGPU(torch.Tensor):
        device = torch.device("cuda:0")

    profiler, kept = stormlog.GPUMemoryProfiler(track_tensors=True), []
    made = profiler.profile_function(lambda: kept.extend([OnGPU(), OnGPU(), torch.ones(1)]))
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
    torch.cuda.memory._record_memory_history = lambda **settings: history.append(settings)
    torch.cuda.memory._snapshot = lambda: {"segments": []}
    tracker = stormlog.MemoryTracker(
        1, 600, enable_oom_flight_recorder=True, enable_native_cuda_history=True
    )
    with tracker:
        (sample,) = wait_until(lambda: tracker.get_events("sample"))
        allocate(1, 0, spike=15_400)
        bundle = tracker.handle_exception(torch.OutOfMemoryError("no room"))
    assert (sample.memory_allocated, sample.device_used) == (3 * MIB, 520 * MIB)
    assert [alert.event_type for alert in tracker.get_alerts()] == ["error", "critical"]
    assert tracker.get_statistics()["peak_memory"] == 15_403 * MIB
    snapshot = Path(bundle, "cuda_allocator_snapshot.pickle").read_bytes()
    assert pickle.loads(snapshot) == {"segments": []}
    assert history == [{"stacks": "python", "max_entries": 100000}, {"enabled": None}]
    tracker.export_events("gpu.json", "json")
    events = stormlog.load_telemetry_events("gpu.json")
    assert {(event.collector, event.device_id) for event in events} == {
        ("stormlog.cuda_tracker", 1)
    }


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
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    profiler = stormlog.GPUMemoryProfiler()
    with pytest.raises(KeyError), profiler.profile_context():
        gpus.before_reading = fail
        raise KeyError
    gpus.before_reading = lambda: None
    assert profiler.results == []


def check_the_command_reads_a_gpu_of_its_own():
    cuda, about = torch.cuda, {"major": 9, "minor": 0, "multi_processor_count": 1}
    gpus.allocate(1, CAPACITY * 9 // 10 - cuda.memory_allocated(1))
    cuda.mem_get_info = lambda index: (CAPACITY // 20, CAPACITY)
    cuda.get_device_properties = lambda index: types.SimpleNamespace(
        **vars(cuda._get_device_properties(index)), **about
    )
    cuda.empty_cache = lambda: print("emptied")
    line = "track --device 1 --duration 0.1 --watchdog --output t.csv"
    assert "at 90.0%\nemptied" in own_process.output_of(main, line)
    (use,) = stormlog.analyze("t.csv").devices
    assert (use.name, use.peak_bytes) == ("cuda:1", 14_400 * MIB)
    own_process.output_of(main, "diagnose --device 1 --duration 0.1 --native-history --output b", 3)
    summary = json.loads(Path("b/diagnostic_summary.json").read_text())
    assert summary["risk_flags"]["high_utilization"]
    assert Path("b/cuda_allocator_snapshot.pickle").exists()
    own_process.output_of(main, "monitor --device 2", 2)


def check_what_mps_does_not_count_is_named():
    torch.cuda.is_available, torch.backends.mps.is_available = lambda: False, lambda: True
    torch.version.cuda = None
    mps, torch.mps.synchronize = Accelerator("mps", ["cc"]), lambda: None
    result = stormlog.GPUMemoryProfiler().profile_function(mps.allocate, 0, MIB, spike=9 * MIB)
    assert (result.memory_allocated, result.memory_freed) == (10 * MIB, 9 * MIB)
    assert result.memory_after.unmeasured == (
        "max_memory_reserved",
        "active_memory",
        "inactive_memory",
    )
    assert result.to_dict()["memory_after"]["active_memory"] is None
    sample = stormlog.build_device_memory_collector().sample()
    assert (sample.used_bytes, sample.total_bytes, sample.free_bytes) == (20 * MIB, CAPACITY, None)
