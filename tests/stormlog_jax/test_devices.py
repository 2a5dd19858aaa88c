"""JAX's counters. Real JAX runs, and stand-ins with PJRT's answers take the accelerators' place."""

import json

import pytest
from stormlog_jax.scenes import ON_THE_CPU, UUID, cuda_driver, play

from stormlog.plugin import AllocatorSeen, DeviceSeen, Unmeasured
from support import MIB, cli, run_job

STAND_INS = """
import atexit, os, types
import jax
from jax._src import xla_bridge

def answer(in_use, peak, **more):
    common = {"num_allocs": 3, "largest_alloc_size": in_use, "largest_free_block_bytes": 0}
    sizes = {"bytes_in_use": in_use, "peak_bytes_in_use": peak, "bytes_reserved": 0, **more}
    return common | {name: size * 2**20 if size > 0 else size for name, size in sizes.items()}

def install(platform, kind, answers, hardware_ids):
    def device(index, hardware_id):
        def memory_stats():
            if os.getpid() != parent:
                open("asked-after-fork", "w").close()
            if isinstance(answers[index], Exception):
                raise answers[index]
            return answers[index]
        return types.SimpleNamespace(
            id=8 + index, local_hardware_id=hardware_id, device_kind=kind, memory_stats=memory_stats
        )
    parent, devices = os.getpid(), [device(*pair) for pair in enumerate(hardware_ids)]
    backend = types.SimpleNamespace(local_devices=lambda: devices)
    xla_bridge._backends = {platform: backend, "cpu": cpu}

cpu = xla_bridge.get_backend("cpu")
gpu = answer(100, 300, bytes_limit=1000, pool_bytes=1000, peak_pool_bytes=1000)
"""
WITHOUT_CUDA = """
from stormlog.jax import _plugin

def case(name, *arguments):
    xla_bridge._backends, before = {}, dict(os.environ)
    with scene(name):
        install(*arguments)
    print(name, [d.name for d in _plugin.stormlog_devices()], [*_plugin.stormlog_limitations()][1:])
    # The hooks for `doctor` switch preallocation off.
    if "XLA_PYTHON_CLIENT_PREALLOCATE" not in before:
        del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]

case("rocm", "rocm", "AMD Instinct", [gpu], [0])
"""
WITH_CUDA = """
case("cuda", "cuda", "NVIDIA H100", [gpu, answer(0, 0, bytes_limit=1000, pool_bytes=0)], [2, 3])
case("mig", "cuda", "NVIDIA H100 MIG 1g.10gb", [gpu], [0])
case("tpu", "tpu", "TPU v3", [answer(5, 7, bytes_limit=64)] * 2, [0, 0])
case("unknown", "cuda", "NVIDIA H100", [answer(5, -1, bytes_limit=-1, pool_bytes=-1)], [0])
case("platform", "cuda", "NVIDIA H100", [None], [0])
case("failing", "cuda", "NVIDIA H100", [RuntimeError("INTERNAL: stats.has_value()")], [0])
case("async", "cuda", "NVIDIA H100", [answer(5, 7, bytes_limit=1000)], [0])
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_UNIFIED_MEMORY": "1"}
case("growing", "cuda", "NVIDIA H100", [answer(5, 7, bytes_limit=1000)], [0])
case("unified", "cuda", "NVIDIA H100", [gpu], [0])
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    return play(folder, STAND_INS + WITHOUT_CUDA + cuda_driver(folder) + WITH_CUDA)


def devices(job, scene):
    return [e.device for e in job.recording(scene).events(DeviceSeen) if e.plugin == "jax"]


def accelerators(report):
    return {
        use.name: (use.peak_bytes, use.reserved_bytes, use.capacity_bytes)
        for use in report.devices
        if use.name != "host"
    }


def test_a_gpu_has_its_peak_pool_and_limit_under_cudas_number(job):
    assert accelerators(job.report("cuda")) == {"cuda:2": (300 * MIB, 1000 * MIB, 1000 * MIB)}
    recording = job.recording("cuda")
    assert recording.timeline("allocated_bytes", device="cuda:2").last == 100 * MIB
    assert [(device.name, device.model) for device in devices(job, "cuda")] == [
        ("cuda:2", "NVIDIA H100"),
        ("cuda:3", "NVIDIA H100"),
    ]
    assert [event for event in recording.events(Unmeasured) if event.plugin == "jax"] == []
    assert job.printed("cuda") == "['cuda:2', 'cuda:3', 'cpu'] []"


def test_a_gpu_has_nvmls_uuid_where_the_driver_gives_one(job):
    uuids = [device.uuid for scene in ("cuda", "mig", "rocm") for device in devices(job, scene)]
    assert uuids == [f"GPU-{UUID}2", None, f"MIG-{UUID}0", None]


def test_an_amd_gpu_is_named_as_pytorch_names_it(job):
    assert list(accelerators(job.report("rocm"))) == ["cuda:0"]


def test_tpu_cores_are_told_apart_and_their_pool_is_unknown(job):
    core = (7 * MIB, None, 64 * MIB)
    assert accelerators(job.report("tpu")) == {"tpu:0": core, "tpu:1": core}
    assert "tpu:1 does not report the size of its pool" in job.printed("tpu")


def test_what_the_allocator_does_not_know_is_not_recorded(job):
    assert accelerators(job.report("unknown")) == {"cuda:0": (5 * MIB, None, None)}


def allocator(job, scene):
    (seen,) = job.recording(scene).events(AllocatorSeen)
    return seen.limit_bytes, seen.preallocated, seen.first_pool_bytes, seen.unified


def test_the_asynchronous_allocators_limit_is_only_the_first_size_of_its_pool(job):
    assert allocator(job, "mig") == (1000 * MIB, True, None, False)
    assert allocator(job, "async") == (None, True, 1000 * MIB, False)
    assert allocator(job, "growing") == (None, False, None, False)
    report = job.report("async")
    assert accelerators(report) == {"cuda:0": (7 * MIB, None, None)}
    assert any("has no limit" in note for note in report.notes)


def test_unified_memory_is_told_of(job):
    assert allocator(job, "unified") == (1000 * MIB, False, None, True)
    assert any("unified memory" in note for note in job.report("unified").notes)


@pytest.mark.parametrize("scene", ["platform", "failing"])
def test_an_allocator_without_statistics_is_explained(job, scene):
    report = job.report(scene)
    assert accelerators(report) == {}
    assert any("cuda:0" in note and "no statistics" in note for note in report.notes)
    assert "no statistics" in job.printed(scene)


def test_the_last_peak_is_read_before_jax_exits_and_a_fork_leaves_the_devices_alone(tmp_path):
    source = """
answers = [gpu]
install("cuda", "NVIDIA H100", answers, [0])
if not (child := os.fork()):
    # With or without us, a fork of JAX 0.11 hangs in the rest of Python's exit.
    atexit._run_exitfuncs()
    os._exit(0)
os.waitpid(child, 0)
answers[0] = answer(1, 900, bytes_limit=1000)
"""
    run = run_job(tmp_path, STAND_INS + source, "--interval", "60", env=ON_THE_CPU)
    assert run.report["peak_bytes"] == 900 * MIB
    assert not (tmp_path / "asked-after-fork").exists()


def test_no_backend_is_started_for_the_job_and_the_cpu_is_said_to_have_no_counters(tmp_path):
    source = """
        import socket, sys, stormlog
        print("jax" in sys.modules)
        import jax
        with stormlog.phase("which samples at its start and end"):
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                address = "127.0.0.1:%d" % probe.getsockname()[1]
        jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)
        print(jax.numpy.ones(3).sum())
    """
    run = run_job(tmp_path, source, "--interval", "0.01", env=ON_THE_CPU)
    printed = run.process.stdout.splitlines()
    assert (printed[0], printed[-1]) == ("False", "3.0")
    assert any("JAX" in note and "no counters" in note for note in run.report["notes"])
    assert [device["name"] for device in run.report["devices"]] == ["host"]


def test_doctor_tries_the_cpu(tmp_path):
    alone = ON_THE_CPU | {"STORMLOG_DISABLE": "host,cuda,torch,tensorflow"}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=alone)
    (found,) = json.loads(result.stdout)["examined"]
    assert found["checks"]["cpu"]["verdict"] == "works"
    assert "finds no accelerator" in found["limitations"][1]
