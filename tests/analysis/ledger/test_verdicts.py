"""A recording supplies what an out-of-memory message leaves out."""

import attrs
import pytest
from analysis.ledger.scenes import CONTEXT, GIB, MIB, NEIGHBOUR, SECONDS, Framework, after, record

import stormlog
from stormlog._model.events import FailedRequest, Failure, Raised
from stormlog._model.observations import NewHigh, OutOfMemory
from stormlog.plugin import Device, DeviceSeen, Location, Series
from stormlog.testing import RecordingBuilder
from stormlog.torch import _oom as torch_oom

LINE = Location(file="train.py", line=7)


def xla(size):
    message = f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size} bytes."
    return Raised(type="JaxRuntimeError", message=message, location=LINE)


def terse_torch(gib):
    message = f"CUDA out of memory. Tried to allocate {gib:.2f} GiB. GPU 0"
    return Raised(type="OutOfMemoryError", message=message, location=LINE)


def tensorflow(gib):
    message = (
        f"OOM when allocating tensor with shape[{gib},{2**28}] and type float on"
        " /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"
    )
    return Raised(type="ResourceExhaustedError", message=message, location=LINE)


def jax(live, pool=12 * GIB):
    return Framework(live=live, reserved=live and pool, limit=pool, name="jax", preallocated=True)


def failing(folder, raised, *frameworks, accept=(), **options):
    failure = Failure(chain=(raised,), time_s=SECONDS - 0.1)
    recording = record(folder, *frameworks, events=[failure], **options).finish(exit_code=1)
    report = stormlog.analyze(recording, accept=accept)
    assert (report.status, report.notes, report.findings[0].kind) == ("oom", [], "oom")
    return report.findings


TF = Framework(live=14 * GIB, pool=15 * GIB, limit=15 * GIB, name="tensorflow", preallocated=True)
SMALL = Framework(live=3 * GIB, reserved=3 * GIB)


@pytest.mark.parametrize(
    ("raised", "frameworks", "options", "cause", "words"),
    [
        (terse_torch(2), [Framework(live=14 * GIB, reserved=14 * GIB)], {}, "live_tensors", "14.0"),
        (terse_torch(2), [Framework(live=9 * GIB, reserved=15 * GIB)], {}, "fragmentation", "6.0"),
        (terse_torch(20), [SMALL], {}, "request_too_large", "all 16.0 GiB"),
        (terse_torch(2), [SMALL], {"outside": 12 * GIB}, "outside_allocator", "12.0 GiB"),
        (terse_torch(2), [SMALL], {"others": after(59, 12 * GIB)}, "other_process", f"{NEIGHBOUR}"),
        (terse_torch(2), [SMALL, jax(GIB)], {}, "outside_allocator", "Tell jax to share"),
        (terse_torch(2), [SMALL], {"others": 12 * GIB, "listed_as": None}, "unknown", "tell apart"),
        (xla(2 * GIB), [jax(11 * GIB)], {}, "process_cap", "MEM_FRACTION"),
        (xla(13 * GIB), [jax(GIB)], {}, "process_cap", "allowed 12.0 GiB"),
        (xla(6 * GIB), [jax(11 * GIB)], {}, "live_tensors", "11.0 GiB"),
        (xla(2 * GIB), [jax(6 * GIB)], {}, "fragmentation", "6.0 GiB"),
        (xla(2 * GIB), [jax(11 * GIB)], {"nvml": False}, "live_tensors", "of 12.0 GiB"),
        (xla(20 * GIB), [jax(GIB)], {}, "request_too_large", "all 16.0 GiB"),
        (xla(2 * GIB), [jax(2 * GIB, 3 * GIB)], {"others": 12 * GIB}, "other_process", "12.0 GiB"),
        (xla(GIB), [jax(0)], {"others": 15 * GIB}, "other_process", "15.0 GiB"),
        (tensorflow(3), [TF], {}, "live_tensors", "14.0 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_comes_from_the_ledger(tmp_path, raised, frameworks, options, cause, words):
    oom = failing(tmp_path, raised, *frameworks, **options)[0]
    assert (oom.cause, oom.device, oom.location) == (cause, "cuda:0", LINE)
    assert words in f"{oom.why} {oom.advice}"
    assert oom.evidence["allocated_bytes"] == frameworks[0].live
    times_s = [entry["time_s"] for entry in oom.evidence["last_seconds"]]
    assert times_s[0] <= SECONDS - 10 < SECONDS - 1 < times_s[-1]


@pytest.mark.parametrize("settings", ["", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"])
def test_the_jobs_own_settings_are_not_advised(tmp_path, settings):
    torch = Framework(live=9 * GIB, reserved=15 * GIB, settings=settings)
    oom = failing(tmp_path, terse_torch(2), torch)[0]
    assert ("expandable_segments" in oom.advice) == (not settings)


def from_the_driver(pins=None):
    request = FailedRequest(pinned=True) if pins else None
    return Raised(type="AcceleratorError", message="CUDA error: out of memory", request=request)


FULL = Framework(live=15 * GIB, reserved=15 * GIB)


@pytest.mark.parametrize(
    ("pins", "framework", "options", "cause", "words"),
    [
        (True, FULL, {}, "pinned_memory", "page-locked"),
        (True, SMALL, {"nvml": False}, "pinned_memory", "page-locked"),
        (False, SMALL, {}, "pinned_memory", "every GPU had at least 12.2 GiB free"),
        (False, SMALL, {"nvml": False}, "unknown", ""),
        (False, FULL, {}, "live_tensors", "15.0 GiB"),
        (False, Framework(live=12 * GIB, reserved=12 * GIB), {}, "unknown", "page-locked"),
        (False, SMALL, {"others": 12 * GIB}, "other_process", "12.0 GiB"),
    ],
)
def test_the_drivers_error_is_placed_by_its_call_and_by_the_room_on_the_gpu(
    tmp_path, pins, framework, options, cause, words
):
    oom = failing(tmp_path, from_the_driver(pins), framework, **options)[0]
    assert (oom.cause, oom.device) == (cause, "host" if cause == "pinned_memory" else "cuda:0")
    assert words in oom.why


@pytest.mark.parametrize("pins", [True, False])
def test_a_gpu_with_no_room_for_a_context_is_not_taken_for_pinned_memory(tmp_path, pins):
    options = {"outside": 0, "others": 15 * GIB + 600 * MIB, "listed_as": None}
    assert failing(tmp_path, from_the_driver(pins), **options)[0].cause == "other_process"


def test_a_refusal_to_pin_says_how_much_was_pinned(tmp_path):
    builder = host(tmp_path).samples(Series("pinned_bytes"), [GIB, 3 * GIB], interval_s=1)
    builder.event(Failure(chain=(from_the_driver(pins=True),), time_s=1))
    oom = stormlog.analyze(builder.finish(exit_code=1)).findings[0]
    assert (oom.evidence["pinned_bytes"], oom.cause) == (3 * GIB, "pinned_memory")
    assert "already held 3.0 GiB" in oom.why


NVML = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":830'


@pytest.mark.parametrize(
    ("frameworks", "cause"),
    [([FULL], "live_tensors"), ([SMALL], "request_too_large"), ([], "request_too_large")],
)
def test_the_nvml_assertion_gets_a_cause_once_its_plugin_has_confirmed_it(
    tmp_path, frameworks, cause
):
    request = FailedRequest(device="cuda:0")
    raised = Raised(type="RuntimeError", message=NVML, plugin="torch", request=request)
    oom = failing(tmp_path, raised, *frameworks)[0]
    assert (oom.cause, oom.severity) == (cause, "critical")
    assert "MIG" in oom.why


def test_the_nvml_assertion_is_only_suspected_otherwise(tmp_path):
    raised = Raised(type="RuntimeError", message=NVML, location=LINE)
    events = OutOfMemory(error=raised, caught=False, time_s=1), Failure(chain=(raised,), time_s=1)
    report = stormlog.analyze(record(tmp_path, SMALL, events=events).finish(exit_code=1))
    assert (report.status, report.findings[0].title) == ("failed", "Possibly out of memory")


def test_a_library_with_no_allocator_of_ours_gets_the_drivers_figures(tmp_path):
    message = "Requested amount of GPU memory (2147483648 bytes) could not be allocated."
    oom = failing(tmp_path, Raised(type="RuntimeError", message=message), others=14 * GIB)[0]
    assert (oom.cause, oom.evidence["capacity_bytes"]) == ("other_process", 16 * GIB)


@pytest.mark.parametrize("steps", [True, False])
def test_a_job_that_runs_a_servers_engine_gets_advice_on_training_only_if_it_trains(
    tmp_path, steps
):
    stored = [advice for advice in torch_oom.ADVICE if "vLLM" in advice.text]
    failure = Failure(chain=(terse_torch(2),), time_s=SECONDS - 0.1)
    builder = record(tmp_path, FULL, events=[*stored, failure], steps=steps)
    advice = stormlog.analyze(builder.finish(exit_code=1)).findings[0].advice
    assert "gpu_memory_utilization" in advice
    assert ("gradient" in advice) == steps


def leaking(time_s):
    return int(250 * time_s) * MIB


def test_a_leak_that_filled_the_device_is_part_of_the_story(tmp_path):
    oom, leak = failing(tmp_path, terse_torch(2), Framework(live=leaking, reserved=leaking))
    assert (oom.cause, leak.kind, leak.evidence["led_to_oom"]) == ("live_tensors", "leak", True)
    assert oom.title.endswith("after a leak")
    assert oom.advice.startswith(leak.advice)


def test_a_drift_outside_the_allocator_is_part_of_the_story(tmp_path):
    outside = {"outside": lambda time_s: CONTEXT + int(200 * time_s) * MIB}
    oom, drift = failing(tmp_path, terse_torch(2), SMALL, **outside)
    assert (oom.cause, drift.cause) == ("outside_allocator", "drift")
    assert oom.advice.startswith(drift.advice)


def test_a_leak_is_not_blamed_for_a_request_that_could_never_fit(tmp_path):
    oom, leak = failing(tmp_path, terse_torch(20), Framework(live=leaking, reserved=leaking))
    assert (oom.cause, leak.kind) == ("request_too_large", "leak")
    assert "growth" not in oom.evidence


def host(folder, **series):
    builder = RecordingBuilder(folder)
    builder.event(DeviceSeen(device=Device(name="host", capacity_bytes=8 * GIB)))
    for name, values in series.items():
        builder.samples(Series(name, scope="device"), values, interval_s=1)
    return builder


def test_a_kernel_kill_is_told_with_the_last_line_and_who_else_held_memory(tmp_path):
    builder = host(
        tmp_path, oom_kills=[0, 0, 1], job_bytes=[GIB, 5 * GIB], free_bytes=[4 * GIB, 0, 5 * GIB]
    )
    recording = builder.event(NewHigh(location=LINE, time_s=1)).finish(signal=9)
    recording._sources[0] = attrs.evolve(recording._sources[0], closed=False)
    (oom,) = stormlog.analyze(recording).findings
    assert (oom.kind, oom.cause, oom.location, oom.bytes) == ("oom", "host_memory", LINE, 5 * GIB)
    assert "other processes held 3.0 GiB" in oom.why


@pytest.mark.parametrize(("free", "status"), [(0, "oom"), (32 * MIB, "failed")])
@pytest.mark.parametrize("message", [None, "[Errno 28] No space left on device"])
def test_a_bus_error_or_a_refused_write_is_an_oom_only_if_shm_was_full(
    tmp_path, message, free, status
):
    builder = host(tmp_path, shm_free_bytes=[64 * MIB, free], shm_used_bytes=[0, 64 * MIB - free])
    if message:
        builder.event(Failure(chain=(Raised(type="OSError", message=message),), time_s=1))
    report = stormlog.analyze(builder.finish(exit_code=1, signal=None if message else 7))
    assert report.status == status
    assert report.findings[0].cause == ("shared_memory" if status == "oom" else None)


@pytest.mark.parametrize("prefix", ["", "Caught in worker 0.\nMemoryError: "])
def test_a_workers_error_is_blamed_on_the_workers_line(tmp_path, prefix):
    own = Raised(type="MemoryError", message="Unable to allocate 1.00 GiB", location=LINE)
    quoted = Raised(type="MemoryError", message=prefix + own.message)
    builder = host(tmp_path).event(OutOfMemory(error=own, caught=True, time_s=1), pid=2)
    recording = builder.event(Failure(chain=(quoted,), time_s=2)).finish(exit_code=1)
    (oom,) = stormlog.analyze(recording).findings
    assert (oom.severity, oom.location, oom.process.pid) == ("critical", LINE, 2)
