"""PyTorch on a CUDA GPU, real or simulated."""

import json
import socket

import pytest
from gpu.devices import gpu_for, is_real, long_if_simulated, require

from stormlog._analysis.advice import Advisor
from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog.plugin import DeviceSeen
from support import MIB, cli, run_job

pytestmark = pytest.mark.gpu


@pytest.fixture
def cuda(tmp_path):
    return gpu_for("torch", tmp_path)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    source = """
        import json, torch
        from gpu.waiting import await_readings
        model = torch.nn.Linear(2048, 2048, device="cuda")
        optimizer = torch.optim.Adam(model.parameters())
        torch.empty(1024 * 2**20, dtype=torch.uint8, device="cuda")
        before = torch.cuda.max_memory_allocated()
        for _ in range(30):
            model(torch.ones(64, 2048, device="cuda")).sum().backward()
            optimizer.step()
        await_readings()
        contexts = list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
        print(json.dumps({
            "before": before,
            "allocated": torch.cuda.max_memory_allocated(),
            "reserved": torch.cuda.max_memory_reserved(),
            "capacity": torch.cuda.get_device_properties(0).total_memory,
            "contexts": contexts,
        }))
    """
    folder = tmp_path_factory.mktemp("training")
    run = run_job(folder, source, env=gpu_for("torch", folder, gpus=2))
    return run, json.loads(run.process.stdout)


def test_the_peak_is_pytorchs_own_even_for_a_spike_between_samples(training):
    run, own = training
    assert run.report["devices"][0] == {
        "name": "cuda:0",
        "host": socket.gethostname(),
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


@long_if_simulated
def test_a_job_that_has_not_used_cuda_stays_uninitialised_and_can_still_fork(tmp_path, cuda):
    source = """
        import os, torch
        from stormlog_torch.hardware import await_samples
        torch.ones(8).sum()
        await_samples(5)
        print(torch.cuda.is_initialized(), flush=True)
        if not (pid := os.fork()):
            print(torch.ones(8, device="cuda").sum().device, flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
    """
    assert run_job(tmp_path, source, env=cuda).process.stdout == "False\ncuda:0\n"


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_sampling_does_not_spoil_the_capture_of_a_graph(tmp_path, cuda, allocator):
    source = """
        import stormlog, torch
        from gpu.waiting import await_readings
        from stormlog_torch.hardware import await_samples
        x = torch.ones(64 * 2**20, device="cuda")
        x.add_(x * 0 + 1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), stormlog.phase("read on the capturing thread"):
            x.add_(x * 0 + 1)
            await_samples(5)
        graph.replay()
        print(x[0].item())
        await_readings()
    """
    settings = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    run = run_job(tmp_path, source, env=cuda | settings)
    # A spoilt capture raises. The simulated GPU computes nothing.
    assert run.process.stdout == ("3.0\n" if is_real(cuda) else "0.0\n")
    assert run.report["devices"][0]["allocated_bytes"] >= 256 * MIB
    assert not any(note.startswith("Plugin") for note in run.report["notes"])
    pools, split = map(run.recording.timeline, ("private_pool_bytes", "inactive_split_bytes"))
    if allocator == "native":
        assert pools.last == pytest.approx(512 * MIB, abs=4 * MIB)
    else:
        assert pools is split is None
        assert any("cudaMallocAsync allocator does not count" in n for n in run.report["notes"])


def test_pinned_memory_is_counted_once_and_a_census_still_works_beside_it(tmp_path, cuda):
    source = """
        import json, stormlog, torch
        from gpu.waiting import await_readings
        kept = torch.ones(2**26, device="cuda")
        before_s = await_readings()
        staging = torch.empty(2**26, pin_memory=True)
        after_s = await_readings()
        holders = [h.name for device in stormlog.inspect().devices for h in device.holders]
        print(json.dumps([before_s, after_s, holders]))
    """
    run = run_job(tmp_path, source, env=cuda)
    before_s, after_s, holders = json.loads(run.process.stdout)
    (host,) = (ledger for ledger in ledgers_of(run.recording) if ledger.device == "host")
    before, after = host.at(before_s), host.at(after_s)
    assert after.parts["pinned"] == pytest.approx(256 * MIB, abs=MIB)
    assert after.parts["job"] == pytest.approx(before.parts["job"], abs=64 * MIB)
    assert {"kept", "staging"} <= set(holders)


def test_the_jobs_threads_run_on_while_a_retry_waits_for_the_device(tmp_path, cuda):
    require("torch", "a simulated cudaFree waits for no kernel")
    source = """
        import threading, torch
        from stormlog_torch.hardware import await_samples
        torch.empty(2**20, device="cuda")
        torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
        torch.empty(600 * 2**20, dtype=torch.uint8, device="cuda")
        # Some seconds of work, for which cudaFree waits.
        torch.cuda._sleep(10**10)
        larger = dict(size=[700 * 2**20], dtype=torch.uint8, device="cuda")
        (retrying := threading.Thread(target=torch.empty, kwargs=larger)).start()
        await_samples(10)
        print(retrying.is_alive())
    """
    assert run_job(tmp_path, source, env=cuda).process.stdout == "True\n"


def test_an_out_of_memory_error_is_found_with_its_line(tmp_path, cuda):
    source = """
        import torch
        capacity = torch.cuda.get_device_properties(0).total_memory
        print(capacity)
        huge = torch.empty(2 * capacity, dtype=torch.uint8, device="cuda")
    """
    run = run_job(tmp_path, source, env=cuda, exit_code=1)
    oom = run.report["findings"][0]
    assert (run.report["status"], oom["kind"], oom["device"]) == ("oom", "oom", "cuda:0")
    assert oom["cause"] == "request_too_large"
    assert oom["location"]["line"] == run.line_of("huge =")
    assert "is allocated by PyTorch, and" in oom["evidence"]["error"]
    assert oom["bytes"] == pytest.approx(2 * int(run.process.stdout), rel=0.01)


def test_a_leak_on_the_gpu_is_named_with_its_holder_and_line(tmp_path, cuda):
    source = """
        import time, torch
        weights = torch.ones(256 * 2**20, dtype=torch.uint8, device="cuda")
        history = []
        for _ in range(400):
            history.append(torch.ones(2**20, device="cuda"))
            time.sleep(0.04)
    """
    run = run_job(tmp_path, source, env=cuda)
    (leak,) = run.alarms
    assert (leak["kind"], leak["device"]) == ("leak", "cuda:0")
    assert "history" in leak["holder"]
    assert leak["location"]["line"] == run.line_of("history.append")


@pytest.mark.whole_gpu
def test_a_checkpointed_job_that_fails_in_its_first_step(tmp_path, cuda):
    source = """
        import torch
        from torch import nn
        from torch.utils.checkpoint import checkpoint
        from stormlog._capture import flight

        # On a busy machine, the usual wait is too short to count so many modules.
        flight._LAST_PAUSE_S *= 40
        half = {"device": "cuda", "dtype": torch.bfloat16}
        layers = (nn.Linear(4096, 4096, bias=False, **half) for _ in range(128))
        blocks = nn.ModuleList(nn.Sequential(layer, nn.GELU()) for layer in layers)
        x = torch.ones(262144, 4096, **half)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
    """
    run = run_job(tmp_path, source, env=cuda, exit_code=1)
    gpu = run.report["at_peak"][0]["contents"]
    assert gpu["roles"]["parameters"] == 4096 * MIB
    assert gpu["roles"]["activations"] == pytest.approx(gpu["used_bytes"] - 4096 * MIB, rel=0.001)
    assert gpu["used_bytes"] > 0.9 * run.report["devices"][0]["capacity_bytes"]
    assert Advisor.of(run.recording).settings == {"checkpointing", "low_precision"}
    assert [f for f in run.report["findings"] if "checkpoint" in f["advice"]] == []


def test_doctor_finds_that_the_gpu_works(tmp_path, cuda):
    require("torch", "the simulated one computes nothing")
    alone = {"STORMLOG_DISABLE": "host,cuda,jax,tensorflow"}
    result = cli("doctor", "--check", "--format", "json", cwd=tmp_path, env=cuda | alone)
    (found,) = json.loads(result.stdout)["examined"]
    assert found["checks"]["cuda:0"]["verdict"] == "works"
