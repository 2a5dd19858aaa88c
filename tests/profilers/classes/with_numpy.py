"""The CPU classes, with no framework. The checks run in order, in one process."""

import os
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from profilers.classes.apart import the_brief_array_is_in_every_peak

import stormlog
from stormlog.telemetry import load_telemetry_sessions
from stormlog.telemetry_sink import TelemetrySinkConfig
from support import MIB, wait_until


def rise_mb(result):
    return (result.peak_rss - result.snapshot_before.rss) / MIB


def check_a_tracker_has_the_spike_between_two_samples():
    with stormlog.CPUMemoryTracker(sampling_interval=600) as tracker:
        (first,) = wait_until(lambda: tracker.get_events("sample"))
        np.ones(100 * MIB // 8)
    assert tracker.get_statistics()["peak_memory"] - first.memory_allocated > 95 * MIB
    assert tracker.get_events("sample")[-1].memory_allocated - first.memory_allocated < 20 * MIB
    assert tracker.get_events("peak")[-1].metadata["between_samples"]


def check_monitoring_has_the_spike_between_two_snapshots():
    with stormlog.CPUMemoryProfiler() as profiler:
        profiler.start_monitoring(600)
        np.ones(200 * MIB // 8)
    summary = profiler.get_summary()
    assert summary["peak_memory_usage"] - summary["baseline_rss"] > 195 * MIB


def check_a_brief_array_is_in_every_peak():
    profiler = stormlog.CPUMemoryProfiler()
    results = profiler.function_stats
    the_brief_array_is_in_every_peak(
        profiler, lambda: np.ones(400 * MIB // 8), lambda name: rise_mb(results[name][0])
    )
    assert results["inner"][0].peak_is_exact
    assert not results["quiet"][0].peak_is_exact
    assert profiler.get_summary()["peak_memory_usage"] == max(r.peak_rss for r in profiler.results)


def check_an_array_that_is_filled_under_the_gil_is_seen_below_the_mark():
    def fill():
        filled = bytearray(300 * MIB)
        del filled

    profiler = stormlog.CPUMemoryProfiler()
    for _ in range(2):
        result = profiler.profile_function(fill)
        seen = rise_mb(result), result.peak_is_exact
        assert seen == (pytest.approx(300, abs=10), False), seen


def check_a_fork_profiles_itself_and_leaves_its_parents_session_alone():
    def keep_until_sampled():
        (region,) = profiler._meter.phases._open
        before, _ = region.peaks["host"]
        kept = np.ones(80 * MIB // 8)
        with suppress(AssertionError):  # the fork must reach its exit, which then fails
            wait_until(lambda: region.peaks["host"][0] - before > 0.9 * kept.nbytes)

    profiler = stormlog.CPUMemoryProfiler()
    with stormlog.CPUMemoryTracker(telemetry_sink_config=TelemetrySinkConfig("forked")) as tracker:
        with profiler.profile_context("across"):
            child = os.fork()
        if not child:
            tracker.stop_tracking()
            np.ones(100 * MIB // 8)
            result = profiler.profile_function(keep_until_sampled)
            os._exit(int(not 50 < rise_mb(result) < 100))
        assert os.waitpid(child, 0)[1] == 0
        assert [each.summary.status for each in load_telemetry_sessions("forked")] == ["running"]


def check_cpu_percent_tells_work_from_sleep():
    profiler = stormlog.CPUMemoryProfiler()
    busy = profiler.profile_function(sum, range(10**7)).snapshot_after.cpu_percent
    assert busy > profiler.profile_function(time.sleep, 0.2).snapshot_after.cpu_percent


def check_none_of_that_loaded_a_framework():
    assert not {"torch", "jax", "tensorflow", "matplotlib"} & set(sys.modules)
