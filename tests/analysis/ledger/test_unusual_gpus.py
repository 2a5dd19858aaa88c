"""Pools with no limit, unified memory, gVisor's process ids, and GPUs that share the host's RAM."""

import attrs
import pytest
from analysis.ledger.scenes import CONTEXT, GIB, MIB, SECONDS, TOTAL, Framework, after, record
from analysis.ledger.test_verdicts import terse_torch, xla

import stormlog
from stormlog._analysis.ledger.accounts import labelled
from stormlog._analysis.ledger.contention import neighbours
from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog._analysis.live.gauges import device_gauges
from stormlog._model.events import Failure, Raised, Unmeasured
from stormlog._model.observations import Gain, Holder, Search
from stormlog._model.series_names import JOBS_SHARE
from stormlog.plugin import AllocatorSeen, Device, DeviceSeen, Series
from stormlog.testing import RecordingBuilder

RAM = 120 * GIB


def finish(builder, raised=None):
    if raised:
        builder.event(Failure(chain=(raised,), time_s=SECONDS - 0.1))
    return builder.finish(exit_code=1 if raised else 0)


def with_jax(folder, jax, *others, seen, capacity=None, raised=None, **options):
    builder = record(folder, attrs.evolve(jax, name="jax"), *others, **options)
    device = Device(name="cuda:0", capacity_bytes=capacity, uuid="GPU-a")
    for event in (DeviceSeen(device=device), AllocatorSeen(device="cuda:0", **seen)):
        builder._writer(1, SECONDS).add_event(0, "jax", event)
    return stormlog.analyze(finish(builder, raised))


ASYNC = {"preallocated": True, "first_pool_bytes": 12 * GIB, "sharing_advice": "Share."}


def test_an_asynchronous_pool_is_a_pool_and_its_size_is_no_capacity(tmp_path):
    report = with_jax(tmp_path, Framework(live=GIB, pool=12 * GIB), seen=ASYNC)
    parts = report.ledger[0].at_peak.parts
    assert (parts["live"], parts["pool"], parts["outside"]) == (GIB, 11 * GIB, CONTEXT)
    assert (report.devices[0].capacity_bytes, report.findings) == (TOTAL, [])


def test_once_that_pool_has_had_to_grow_its_size_is_unknown_and_nothing_is_hidden(tmp_path):
    jax = Framework(live=GIB, mark=after(30, 14 * GIB, GIB), pool=12 * GIB)
    report = with_jax(tmp_path, jax, seen=ASYNC, outside=after(30, CONTEXT + 2 * GIB, CONTEXT))
    parts = report.ledger[0].over_time[-1].parts
    assert (parts["pool"], parts["outside"], parts["job"]) == (None, None, 13 * GIB + CONTEXT)
    assert report.findings == []


def test_that_pool_is_no_cap_when_a_request_fails(tmp_path):
    jax = Framework(live=14 * GIB, pool=14 * GIB)
    oom = with_jax(tmp_path, jax, seen=ASYNC, raised=xla(2 * GIB)).findings[0]
    assert (oom.cause, oom.evidence["capacity_bytes"]) == ("live_tensors", TOTAL)


def test_that_pool_is_blamed_when_it_starves_another_framework(tmp_path):
    jax, torch = Framework(live=GIB, pool=12 * GIB), Framework(live=3 * GIB, reserved=3 * GIB)
    oom = with_jax(tmp_path, jax, torch, seen=ASYNC, raised=terse_torch(2)).findings[0]
    assert "jax has preallocated 11.0 GiB" in oom.why
    assert oom.advice == "Share."


def test_unified_memory_may_exceed_the_gpu_and_is_not_other_processes(tmp_path):
    # The driver charges the process only its context, and nobody for the pages on the GPU.
    jax = Framework(live=20 * GIB, reserved=32 * GIB)
    seen = {"limit_bytes": 32 * GIB, "preallocated": True, "unified": True}
    figures = {"outside": CONTEXT - 32 * GIB, "others": 15 * GIB}
    report = with_jax(tmp_path, jax, seen=seen, capacity=32 * GIB, **figures)
    parts = report.ledger[0].at_peak.parts
    assert (parts["live"], parts["pool"], parts["other_processes"]) == (20 * GIB, 12 * GIB, None)
    assert (report.devices[0].capacity_bytes, report.findings) == (32 * GIB, [])


def test_without_unified_memory_a_limit_above_the_gpu_is_no_capacity(tmp_path):
    jax, seen = Framework(live=GIB, reserved=15 * GIB), {"limit_bytes": 32 * GIB}
    report = with_jax(tmp_path, jax, seen=seen, capacity=32 * GIB)
    gauge = device_gauges(stormlog.load(tmp_path), [])[0]
    assert report.devices[0].capacity_bytes == gauge.capacity_bytes == TOTAL


@pytest.mark.parametrize(("others", "what"), [(0, "Bounded growth"), (10 * GIB, "Leak")])
def test_a_bounded_cache_is_harmless_only_if_it_fits_beside_the_others(tmp_path, others, what):
    def rising(time_s):
        return GIB + int(50 * time_s) * MIB

    holder = Holder(name="cache", type="deque", bytes=GIB, items=100, arrays=100, array_bytes=GIB)
    holder = attrs.evolve(holder, most_items=800, visible_bytes=GIB)
    gain = Gain(holder=holder, bytes=50 * MIB, items=5, arrays=5)
    search = Search(device="cuda:0", span_s=1, gains=(gain,), time_s=30)
    builder = record(tmp_path, Framework(live=rising, reserved=rising), others=others)
    (leak,) = stormlog.analyze(builder.event(search).finish()).findings
    assert leak.title.startswith(what)


def test_an_id_that_stood_for_several_processes_is_neither_the_jobs_nor_a_neighbours(tmp_path):
    torch = Framework(live=4 * GIB, reserved=4 * GIB)
    builder = record(tmp_path, torch, listed_as=5_000_000, outside=after(40, 9 * GIB, CONTEXT))
    several = Series("neighbour_bytes", "nvml:3", scope="device")
    builder._writer(1, SECONDS).add_samples(SECONDS, "cuda", {several: 13 * GIB})
    recording = builder.finish()
    report = stormlog.analyze(recording)
    parts = report.ledger[0].over_time[-1].parts
    assert (parts["outside"], parts["other_processes"]) == (None, None)
    assert (parts["unexplained"], report.findings) == (9 * GIB, [])
    assert neighbours(ledgers_of(recording)[0], 50) == {}


def in_the_hosts_ram(folder, device, *, cgroup=None, **figures):
    """The job has 2 GiB on the host and 60 on the GPU, and other processes have 8."""
    builder = RecordingBuilder(folder)
    builder.event(DeviceSeen(device=Device(name="host", capacity_bytes=cgroup or RAM)))
    builder.event(DeviceSeen(device=device))
    on_host = {"job": 2 * GIB, "free": 50 * GIB} | ({"cgroup_free": 13 * GIB} if cgroup else {})
    for name, value in on_host.items():
        builder.samples(Series(f"{name}_bytes", scope="device"), [value] * SECONDS, interval_s=1)
    for name, value in figures.items():
        scope = "device" if name in ("free", "neighbour") else "process"
        series = Series(f"{name}_bytes", device.name, scope=scope)
        builder.samples(series, [value] * SECONDS, interval_s=1)
    return builder


def parts_in_gib(builder):
    ledger = stormlog.analyze(builder.finish()).ledger
    return [{name: n / GIB for name, n in labelled(a.at_peak).items() if n} for a in ledger]


SPARK = Device(name="cuda:0", model="NVIDIA GB10", capacity_bytes=RAM)
TORCH = {"allocated": 55 * GIB, "reserved": 59 * GIB}


# Some drivers do answer, with a figure that takes cached files for used.
@pytest.mark.parametrize("answer", [{}, {"free": GIB}])
def test_a_gpu_in_the_hosts_ram_shares_its_free_memory_and_its_other_processes(tmp_path, answer):
    gpu, host = parts_in_gib(in_the_hosts_ram(tmp_path, SPARK, **TORCH, driver=60 * GIB, **answer))
    assert gpu == {
        "live tensors": 55,
        "cached, unused": 4,
        "outside the allocator": 1,
        "the rest of the job": 2,
        "other processes": 8,
        "free": 50,
    }
    assert host == {"the job": 62, "other processes": 8, "free": 50}


def test_apples_gpu_is_accounted_against_the_ram_and_keeps_its_lower_capacity(tmp_path):
    apple = Device(name="mps:0", model="Apple GPU", capacity_bytes=90 * GIB)
    builder = in_the_hosts_ram(tmp_path, apple, allocated=55 * GIB, reserved=60 * GIB)
    gpu, host = parts_in_gib(builder)
    assert (gpu["outside the allocator or other processes"], gpu["free"]) == (8, 50)
    assert host == {"the job": 62, "other processes": 8, "free": 50}
    assert stormlog.analyze(tmp_path).devices[0].capacity_bytes == 90 * GIB


def test_a_cgroup_is_not_charged_for_that_gpu_and_does_not_limit_it(tmp_path):
    gpu, host = parts_in_gib(in_the_hosts_ram(tmp_path, SPARK, cgroup=16 * GIB, **TORCH))
    assert (gpu["free"], host) == (50, {"the job": 2, "other processes": 1, "free": 13})


@pytest.mark.parametrize(("figure", "job"), [("allocated", 57), ("neighbour", 2)])
def test_where_the_jobs_share_of_it_is_unknown_so_are_the_hosts_others(tmp_path, figure, job):
    builder = in_the_hosts_ram(tmp_path, SPARK, **{figure: 55 * GIB})
    host = parts_in_gib(builder.event(Unmeasured(what=JOBS_SHARE, reason="a container")))[-1]
    assert host == {"the job": job, "the job's GPU memory or other processes": 70 - job, "free": 50}


@pytest.mark.parametrize("model", ["NVIDIA GB200", "NVIDIA GH200 480GB", "NVIDIA GB100", None])
def test_a_gpu_with_memory_of_its_own_takes_nothing_from_the_host(tmp_path, model):
    device = Device(name="cuda:0", model=model, capacity_bytes=RAM)
    _, host = parts_in_gib(in_the_hosts_ram(tmp_path, device, **TORCH))
    assert host == {"the job": 2, "other processes": 68, "free": 50}


XLA = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB with allocator GPU_1_bfc"
TF = "OOM when allocating tensor with shape[64] and type float on /task:0/device:GPU:1"


@pytest.mark.parametrize(
    ("plugin", "message", "aliases", "device"),
    [
        ("jax", XLA, [(), ()], "cuda:1"),
        ("tensorflow", TF, [(), ()], "cuda:3"),
        ("tensorflow", TF, [("GPU:0", "GPU:1"), ("GPU:2",)], "cuda:1"),
    ],
    ids=["by CUDA's ordinal", "by position", "on a split GPU"],
)
def test_an_error_is_placed_as_its_framework_numbers_gpus(
    tmp_path, plugin, message, aliases, device
):
    builder = RecordingBuilder(tmp_path)
    writer = builder._writer(1, SECONDS)
    for name, known_as in zip(("cuda:1", "cuda:3"), aliases, strict=True):
        writer.add_event(0, plugin, DeviceSeen(device=Device(name=name, capacity_bytes=TOTAL)))
        writer.add_event(0, plugin, AllocatorSeen(device=name, aliases=known_as))
        # Unless the error says which, the fuller one is taken.
        live = GIB if name == device else 2 * GIB
        writer.add_samples(1, plugin, {Series("allocated_bytes", name): live})
    error = "JaxRuntimeError" if plugin == "jax" else "ResourceExhaustedError"
    report = stormlog.analyze(finish(builder, Raised(type=error, message=message)))
    assert report.findings[0].device == device


def test_a_message_that_repeats_the_whole_sandbox_blames_no_other_process(tmp_path):
    listed = "Process 1 has 73.02 GiB memory in use. " * 2
    (tmp_path / "log").write_text(
        "CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity of 79.18 GiB"
        f" of which 6.16 GiB is free. {listed}Of the allocated memory 70.00 GiB is allocated by"
        " PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
    )
    assert stormlog.analyze(tmp_path / "log").findings[0].cause == "live_tensors"
