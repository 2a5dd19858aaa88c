"""NVML on a real or a simulated GPU, against `nvidia-smi` and a job that uses no framework."""

import json
import subprocess

import pytest
from gpu.devices import gpu_for, require

from stormlog.plugin import DeviceSeen
from support import MIB, cli, run_job

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

JOB = """
    import ctypes, uuid
    from gpu.waiting import await_readings
    driver = ctypes.CDLL("libcuda.so.1")
    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name
    context, pointer, identity = ctypes.c_void_p(), ctypes.c_uint64(), (ctypes.c_ubyte * 16)()
    call("cuInit", 0)
    call("cuDeviceGetUuid_v2", identity, 0)
    print(uuid.UUID(bytes=bytes(identity)))
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    await_readings()
    call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(1024 * 2**20))
    await_readings()
"""


@pytest.fixture(scope="module")
def allocating(tmp_path_factory):
    """The run, and NVML's name for the GPU that it used."""
    folder = tmp_path_factory.mktemp("allocating")
    run = run_job(folder, JOB, env=gpu_for(None, folder))
    devices = [event.device for event in run.recording.events(DeviceSeen) if event.plugin == "cuda"]
    (name,) = [device.name for device in devices if run.process.stdout.strip() in device.uuid]
    return run, name


def test_doctor_lists_the_gpus_that_nvidia_smi_does(tmp_path):
    require(None, "nvidia-smi is not simulated")
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
    listed = dict(x.split(", ") for x in subprocess.check_output(query, text=True).splitlines())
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
