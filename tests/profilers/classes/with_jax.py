"""JAX's classes, on four CPU devices, and last on stand-ins with a GPU's answers."""

import gc
import itertools
import signal
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from profilers.classes import own_process, program_for_0_4
from profilers.classes.apart import the_brief_array_is_in_every_peak

import stormlog
from stormlog.jax import JAXMemoryProfiler, JAXProfiler, MemoryTracker, MemoryWatchdog
from stormlog.jax import context_profiler as ambient
from stormlog.jax.cli import main
from support import MIB, wait_until

SHARDING = NamedSharding(Mesh(np.array(jax.devices()), ["x"]), PartitionSpec("x"))


def rise_mb(profiler, name):
    start = next(each for each in profiler.snapshots if each.name == f"{name}_before")
    return profiler.function_profiles[name]["peak_memory_bytes"] / MIB - start.cpu_memory_mb


def check_the_global_profiler_can_be_made_while_a_function_is_traced():
    assert jax.jit(ambient.profile_function(jnp.negative, name="traced"))(2) == -2
    assert ambient.ProfiledFunction(abs)(-1) == 1
    assert list(ambient.get_global_profiler().function_profiles) == ["traced", "abs"]
    ambient.clear_global_profiler()
    assert ambient.get_global_profiler().get_results().memory_source == "unavailable"


def check_a_brief_array_is_in_every_peak_and_its_source_is_named():
    profiler, make = JAXMemoryProfiler(), jax.jit(lambda: jnp.arange(100 * MIB)).lower().compile()
    the_brief_array_is_in_every_peak(profiler, make, lambda name: rise_mb(profiler, name))
    result = profiler.get_results()
    assert (result.memory_source, result.device_memory_available) == ("process_rss", False)
    assert "no counters for the CPU" in result.device_memory_unavailable_reason
    assert result.min_memory_bytes == min(result.memory_usage) > 0
    rise = result.peak_memory_mb - result.min_memory_mb
    assert result.memory_growth_rate == pytest.approx(rise / result.duration)


def check_a_region_waits_for_the_work_that_it_queued():
    matrix, square = jnp.ones((800, 800)), jax.jit(lambda x: x @ x)
    square(matrix).block_until_ready()
    with JAXMemoryProfiler().profile_context():
        product = square(matrix)
    assert product.is_ready()


def check_every_shard_counts_once():
    spread = jax.pmap(lambda x: x + jnp.arange(10 * MIB))
    sharded = jax.jit(lambda: jnp.arange(40 * MIB), out_shardings=SHARDING)
    for device, make in (("cpu", lambda: spread(jnp.arange(4))), (SHARDING, sharded)):
        make().block_until_ready().delete()
        profiler = JAXMemoryProfiler(device=device)
        array = profiler.profile_function(make, name="make")()
        assert array.is_ready()
        change = profiler.function_profiles["make"]["last_memory_delta"]
        assert change / MIB == pytest.approx(160, abs=25)


class Loader(list):
    def __call__(self):
        raise AssertionError("an iterable is iterated")


def trained_on(data, **options):
    seen = []
    JAXProfiler().profile_training(seen.append, data, **options)
    return seen


def check_training_takes_every_form_of_data():
    for data in ([1, 2], iter([1, 2]), lambda: iter([1, 2]), Loader([1, 2]), np.array([1, 2])):
        assert trained_on(data, epochs=2) == [1, 2, 1, 2]
    endless, shared = itertools.count(), itertools.count()
    assert trained_on(endless, epochs=3, steps_per_epoch=2) == [0, 1] * 3
    assert next(endless) == 2
    assert trained_on(itertools.count, epochs=2, steps_per_epoch=2) == [0, 1] * 2
    assert trained_on(lambda: shared, epochs=2, steps_per_epoch=2) == [0, 1, 2, 3]
    once = iter([1])
    with pytest.raises(ValueError, match="exhausted before epoch 1"):
        trained_on(lambda: once, epochs=2)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        trained_on([1], steps_per_epoch=-1)


def check_a_single_epoch_stores_no_batch():
    alive, counts = weakref.WeakSet(), []

    class Batch:
        def __init__(self):
            alive.add(self)

    JAXProfiler().profile_training(lambda _: counts.append(len(alive)), (Batch() for _ in "abc"))
    assert counts == [1, 1, 1]


def check_an_unknown_device_is_refused():
    for device in (4, -1, "tpu", "nonsense", "", [], [0, 9], 1.5):
        for build in (JAXMemoryProfiler, lambda device: MemoryTracker(device_index=device)):
            with pytest.raises(ValueError, match="Unknown device"):
                build(device)


def check_the_tracker_measures_on_the_cpu_and_captures_a_real_failure():
    tracker = MemoryTracker(0.01, save_device_profile_on_stop=True, enable_oom_flight_recorder=True)
    with pytest.raises(jax.errors.JaxRuntimeError), tracker, tracker.capture_oom():
        jnp.ones(2**48, "int8").block_until_ready()
    result = tracker.get_tracking_results()
    assert (result.memory_source, result.session_status) == ("process_rss", "completed")
    assert result.peak_memory_bytes >= max(result.memory_usage) >= min(result.memory_usage) > 0
    assert Path(tracker.last_oom_dump_path, "events.json").exists()
    assert Path(result.device_memory_profile_path).stat().st_size
    for record in result.telemetry_events:
        stormlog.validate_telemetry_record(record)
        assert record["allocator_allocated_bytes"] > 0


def check_the_watchdog_cleans_up_only_above_its_threshold():
    calls, watchdogs = [], {mb: MemoryWatchdog(10**9, mb, 0.01) for mb in (10**8, 1)}
    collections = gc.get_stats()[2]["collections"]
    for mb, watchdog in watchdogs.items():
        watchdog.add_cleanup_callback(lambda mb=mb: calls.append(mb))
        watchdog.start()
    wait_until(lambda: len(calls) > 1)
    for watchdog in watchdogs.values():
        watchdog.stop()
    assert set(calls) == {1}
    assert gc.get_stats()[2]["collections"] > collections


def check_the_command_tracks_itself_until_a_signal():
    results = own_process.results_of_tracking_until(signal.SIGINT, main, "track --threshold 1")
    own_process.check_series(results, 1)


def check_the_command_refuses_an_unknown_device():
    before = set(Path().iterdir())
    errors = own_process.output_of(main, "diagnose --device 7 --output bundle", 2)
    assert "Unknown device '7'" in errors and set(Path().iterdir()) == before


def check_a_program_written_for_0_4():
    program_for_0_4.with_jax()


class GPU:
    platform, device_kind = "gpu", "Stand-in"

    def __init__(self, index, counted=True):
        self.id = self.local_hardware_id = index
        self.stats = {"bytes_in_use": 0, "peak_bytes_in_use": 0, "pool_bytes": 500 * MIB}
        self.stats["bytes_limit"] = 500 * MIB
        self.memory_stats = lambda: self.stats if counted else None

    def allocate(self, size, spike=0):
        self.stats["bytes_in_use"] += size * MIB
        highest = self.stats["bytes_in_use"] + spike * MIB
        self.stats["peak_bytes_in_use"] = max(self.stats["peak_bytes_in_use"], highest)


def check_accelerators_are_summed_over_those_requested():
    gpus = [GPU(0), GPU(1), GPU(2), GPU(3, counted=False)]
    backend = type("Backend", (), {"local_devices": lambda *_: gpus})()
    jax._src.xla_bridge._backends["rocm"] = backend
    both, one = JAXMemoryProfiler(device=gpus[:2]), JAXMemoryProfiler(gpus[1])
    with MemoryTracker(600, device_index=gpus[:3]) as tracker:
        with both.profile_context("step"), one.profile_context("step"):
            for gpu in gpus:
                gpu.allocate(10, spike=100)
        wait_until(lambda: tracker.get_tracking_results().memory_usage)
    assert [each.get_results().peak_memory_mb for each in (both, one)] == [220, 110]
    assert [each.function_profiles["step"]["peak_is_exact"] for each in (both, one)] == [
        False,
        True,
    ]
    last = both.snapshots[-1]
    assert (last.device_memory_mb, last.device_memory_reserved_mb) == (20, 1000)
    assert (last.device_memory_available, last.memory_stats["bytes_in_use"]) == (True, 20 * MIB)
    result = tracker.get_tracking_results()
    assert (result.memory_source, result.memory_usage[-1]) == ("device_allocator", 30 * MIB)
    assert result.telemetry_events[-1]["device_total_bytes"] == 1500 * MIB
    uncounted = JAXMemoryProfiler(gpus[2:]).capture_snapshot()
    assert "keeps no statistics" in uncounted.device_memory_unavailable_reason
