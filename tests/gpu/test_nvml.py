"""NVML on a real NVIDIA GPU, against `nvidia-smi` and a job that uses no framework."""

import json
import shutil
import subprocess

import pytest

from stormlog.plugin import DeviceSeen
from support import MIB, cli, run_job

pytestmark = pytest.mark.gpu

JOB = """
    import ctypes, time, uuid
    driver = ctypes.CDLL("libcuda.so.1")
    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name
    context, pointer, identity = ctypes.c_void_p(), ctypes.c_uint64(), (ctypes.c_ubyte * 16)()
    call("cuInit", 0)
    call("cuDeviceGetUuid_v2", identity, 0)
    print(uuid.UUID(bytes=bytes(identity)))
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    time.sleep(8)
    call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(1024 * 2**20))
    time.sleep(8)
"""


@pytest.fixture(scope="module")
def listed():
    """Each GPU's capacity in MiB, by UUID."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no NVIDIA driver here")
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode or not answer.stdout:
        pytest.skip("there is no NVIDIA GPU here")
    return dict(line.split(", ") for line in answer.stdout.splitlines())


@pytest.fixture(scope="module")
def allocating(listed, tmp_path_factory):
    """The run, and NVML's name for the GPU that it used."""
    run = run_job(tmp_path_factory.mktemp("allocating"), JOB)
    devices = [event.device for event in run.recording.events(DeviceSeen) if event.plugin == "cuda"]
    (name,) = [device.name for device in devices if run.process.stdout.strip() in device.uuid]
    return run, name


def test_doctor_lists_the_gpus_that_nvidia_smi_does(listed, tmp_path):
    alone = {"STORMLOG_DISABLE": "host,torch,jax,tensorflow"}
    result = cli("doctor", "--format", "json", cwd=tmp_path, env=alone)
    (found,) = json.loads(result.stdout)["examined"]
    if any(device["uuid"].startswith("MIG-") for device in found["devices"]):
        pytest.skip("nvidia-smi lists whole GPUs, and these are partitioned")
    capacities = {device["uuid"]: device["capacity_bytes"] / MIB for device in found["devices"]}
    assert capacities == pytest.approx({uuid: int(mib) for uuid, mib in listed.items()}, abs=1)


def test_an_allocation_shows_on_the_gpu_with_the_jobs_uuid(allocating):
    run, name = allocating
    for series in ("used_bytes", "free_bytes"):
        values = run.recording.timeline(series, device=name).values
        assert values.max() - values.min() >= 1024 * MIB


def test_the_jobs_share_is_measured_or_else_unknown_with_a_reason(allocating):
    run, name = allocating
    share = run.recording.timeline("driver_bytes", device=name)
    if share is None:
        assert any("the driver lists" in note for note in run.report["notes"])
        assert [use["name"] for use in run.report["devices"]] == ["host"]
    else:
        before = share.values[share.values < share.peak - 512 * MIB].max()
        assert share.peak - before == pytest.approx(1024 * MIB, abs=16 * MIB)
        assert run.report["peak_bytes"] == share.peak
