"""The ledger and the verdicts on a CUDA GPU, real or simulated."""

import json
import os
import pickle
import subprocess
import sys
import textwrap

import pytest
from gpu.devices import gpu_for, long_if_simulated

from stormlog._analysis.ledger.ledger import ledgers_of
from support import MIB, run_job

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

# `block(size)` takes that many bytes, and `ROOM` is what the allocator can still get.
FRAMEWORKS = {
    "torch": """
        import torch
        def block(size):
            return torch.ones(int(size) // 4, device="cuda")
        block(4)
        ROOM = torch.cuda.mem_get_info()[0]
    """,
    "jax": """
        import jax
        def block(size):
            return jax.numpy.ones(int(size) // 4).block_until_ready()
        block(4)
        ROOM = jax.local_devices()[0].memory_stats()["bytes_limit"]
    """,
}
HEADER = """
import json, time, pynvml
from gpu.waiting import await_readings
pynvml.nvmlInit()
def memory():
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
"""
# Takes all but the given share of what is free, with no framework, until its input is closed.
NEIGHBOUR = """
import ctypes, sys
driver = ctypes.CDLL("libcuda.so.1")
context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
free, total = ctypes.c_size_t(), ctypes.c_size_t()
assert not driver.cuInit(0)
assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not driver.cuCtxSetCurrent(context)
assert not driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
size = int(free.value * (1 - float(sys.argv[1])))
assert not driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
print(size, flush=True)
sys.stdin.read()
"""
FIRST_GPU = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def gpu(framework, tmp_path):
    return gpu_for(framework, tmp_path) | FIRST_GPU


@pytest.fixture
def job(framework, gpu, tmp_path):
    def run(source, *, exit_code=1, **environment):
        source = HEADER + textwrap.dedent(FRAMEWORKS[framework]) + textwrap.dedent(source)
        return run_job(tmp_path, source, env=gpu | environment, exit_code=exit_code)

    return run


@pytest.fixture
def neighbour(gpu):
    """Start a process outside the job that leaves a share of the GPU, and return what it took."""
    started = []

    def start(leaving):
        command = [sys.executable, "-c", NEIGHBOUR, str(leaving)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, env=os.environ | gpu, **pipes))
        return int(started[-1].stdout.readline())

    yield start
    for process in started:
        process.communicate()


def test_the_ledger_agrees_with_nvml_within_one_percent(job, framework, neighbour):
    taken = neighbour(leaving=0.9)
    source = """
        kept = block(2**30)
        time_s = await_readings()
        print(json.dumps({"time_s": time_s, "total": memory().total, "free": memory().free}))
    """
    run = job(source, exit_code=0)
    nvml, account = json.loads(run.process.stdout), run.report["ledger"][0]
    parts = next(x for x in ledgers_of(run.recording) if x.usages).at(nvml["time_s"]).parts
    margin = 0.01 * nvml["total"]
    assert (account["device"], account["total_bytes"]) == ("cuda:0", nvml["total"])
    assert sum(filter(None, parts.values())) == nvml["total"]
    assert parts["free"] == pytest.approx(nvml["free"], abs=margin)
    assert parts["live"] == pytest.approx(2**30, rel=0.01)
    # Each process's context takes some more.
    assert taken <= parts["other_processes"] < taken + 1024 * MIB
    assert 0 < parts["outside"] < 2048 * MIB
    assert ("pool" in parts) == (framework == "jax")
    assert run.alarms == []


@long_if_simulated
def test_a_leak_that_fills_the_gpu_is_one_story(job):
    source = """
        history = []
        while True:
            history.append(block(ROOM / 400))
            time.sleep(0.04)
    """
    run = job(source)
    oom, leak = run.report["findings"][:2]
    assert (oom["kind"], leak["kind"], oom["holder"]) == ("oom", "leak", "history")
    assert oom["cause"] in ("live_tensors", "process_cap")
    assert oom["location"]["line"] == run.line_of("def block") + 1
    assert leak["location"]["line"] == run.line_of("history.append")


def test_fragmentation_is_told_from_a_full_gpu(job, framework):
    source = """
        whole = block(0.9 * ROOM)
        del whole
        pieces = [block(0.9 * ROOM / 64) for _ in range(62)]
        del pieces[::2]
        await_readings()
        block(0.25 * ROOM)
    """
    run = job(source)
    oom = run.report["findings"][0]
    assert oom["cause"] == "fragmentation"
    if framework == "torch":
        assert "expandable_segments:True" in oom["advice"]
        snapshot = run.folder / oom["evidence"]["files"][0]
        assert pickle.loads(snapshot.read_bytes())["segments"]


@long_if_simulated
def test_a_request_above_the_gpus_size_is_too_large(job):
    run = job("block(2 * memory().total)")
    oom = run.report["findings"][0]
    assert (oom["cause"], oom["device"]) == ("request_too_large", "cuda:0")


@long_if_simulated
def test_a_second_process_is_blamed_for_what_it_holds(job, neighbour):
    taken = neighbour(leaving=0.3)
    run = job("await_readings()\nblock(memory().total / 2)", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    oom = run.report["findings"][0]
    assert oom["cause"] == "other_process"
    assert oom["evidence"]["other_processes_bytes"] >= 0.99 * taken


@long_if_simulated
def test_a_search_for_the_batch_size_is_no_failure(job):
    source = """
        size = 4 * memory().total
        while True:
            try:
                block(size)
                break
            except Exception:
                size //= 2
    """
    run = job(source, exit_code=0)
    assert (run.report["status"], run.alarms) == ("completed", [])
    assert [f["severity"] for f in run.report["findings"] if f["kind"] == "oom"] == ["low"]
