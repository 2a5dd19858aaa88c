"""PyTorch on a real CUDA GPU."""

import json
import shutil
import subprocess
import sys

import pytest

from stormlog.plugin import DeviceSeen
from support import MIB, cli, run_job

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def cuda():
    # Asked in a child, so that this process holds none of the GPU.
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not shutil.which("nvidia-smi") or subprocess.run(probe, check=False).returncode:
        pytest.skip("PyTorch has no CUDA device here")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    source = """
        import json, time, torch
        model = torch.nn.Linear(2048, 2048, device="cuda")
        optimizer = torch.optim.Adam(model.parameters())
        torch.empty(1024 * 2**20, dtype=torch.uint8, device="cuda")
        before = torch.cuda.max_memory_allocated()
        for _ in range(30):
            model(torch.ones(64, 2048, device="cuda")).sum().backward()
            optimizer.step()
            time.sleep(0.1)
        contexts = list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
        print(json.dumps({
            "before": before,
            "allocated": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
            "capacity": torch.cuda.get_device_properties(0).total_memory,
            "contexts": contexts,
        }))
    """
    run = run_job(tmp_path_factory.mktemp("training"), source)
    return run, json.loads(run.process.stdout)


def test_the_peak_is_pytorchs_own_even_for_a_spike_between_samples(training):
    run, own = training
    assert run.report["devices"][0] == {
        "name": "cuda:0",
        "peak_bytes": own["allocated"],
        "capacity_bytes": own["capacity"],
        "allocated_bytes": own["allocated"],
        "reserved_bytes": own["reserved"],
    }
    assert run.report["steps"] == 30
    assert not run.alarms
    assert not any("no counters" in note for note in run.report["notes"])


def test_the_jobs_own_peak_is_not_reset(training):
    _, own = training
    assert own["allocated"] == own["before"] >= 1024 * MIB


def test_no_context_is_created_on_the_other_gpus(training):
    _, own = training
    assert own["contexts"] == [0]


def test_nvml_and_pytorch_agree_on_the_gpus_uuid(training):
    run, _ = training
    seen = run.recording.events(DeviceSeen)
    (uuid,) = [event.device.uuid for event in seen if event.plugin == "torch"]
    (name,) = [e.device.name for e in seen if e.plugin == "cuda" and e.device.uuid == uuid]
    assert run.recording.timeline("used_bytes", device=name).peak > 1024 * MIB
    assert [use["name"] for use in run.report["devices"]] == ["cuda:0", "host"]


def test_a_job_that_has_not_used_cuda_stays_uninitialised_and_can_still_fork(tmp_path):
    source = """
        import os, time, torch
        torch.ones(8).sum()
        time.sleep(2)
        print(torch.cuda.is_initialized(), flush=True)
        if not (pid := os.fork()):
            print(torch.ones(8, device="cuda").sum().item(), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
    """
    assert run_job(tmp_path, source).process.stdout == "False\n8.0\n"


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_sampling_does_not_spoil_the_capture_of_a_graph(tmp_path, allocator):
    source = """
        import time, torch
        x = torch.ones(64 * 2**20, device="cuda")
        x.add_(1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1)
            time.sleep(1)
        graph.replay()
        print(x[0].item())
    """
    run = run_job(tmp_path, source, env={"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"})
    assert run.process.stdout == "3.0\n"
    assert run.report["devices"][0]["allocated_bytes"] >= 256 * MIB
    assert not any(note.startswith("Plugin") for note in run.report["notes"])


def test_an_out_of_memory_error_is_found_with_its_line(tmp_path):
    source = """
        import torch
        capacity = torch.cuda.get_device_properties(0).total_memory
        print(capacity)
        huge = torch.empty(2 * capacity, dtype=torch.uint8, device="cuda")
    """
    run = run_job(tmp_path, source, exit_code=1)
    oom = run.report["findings"][0]
    assert (run.report["status"], oom["kind"], oom["device"]) == ("oom", "oom", "cuda:0")
    assert oom["cause"] == "request_too_large"
    assert oom["location"]["line"] == run.line_of("huge =")
    assert oom["bytes"] == pytest.approx(2 * int(run.process.stdout), rel=0.01)


def test_a_leak_on_the_gpu_is_named_with_its_holder_and_line(tmp_path):
    source = """
        import time, torch
        weights = torch.ones(256 * 2**20, dtype=torch.uint8, device="cuda")
        history = []
        for _ in range(400):
            history.append(torch.ones(2**20, device="cuda"))
            time.sleep(0.04)
    """
    run = run_job(tmp_path, source)
    (leak,) = run.alarms
    assert (leak["kind"], leak["device"]) == ("leak", "cuda:0")
    assert "history" in leak["holder"]
    assert leak["location"]["line"] == run.line_of("history.append")


def test_doctor_finds_that_the_gpu_works(tmp_path):
    alone = {"STORMLOG_DISABLE": "host,cuda,jax,tensorflow"}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=alone)
    (found,) = json.loads(result.stdout)["examined"]
    assert found["checks"]["cuda:0"]["verdict"] == "works"
