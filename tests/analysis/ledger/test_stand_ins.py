"""One PyTorch job in a container, on stand-ins for the CUDA allocator and for NVML."""

import os
import pickle
import subprocess
import sys
from importlib.util import find_spec

import pytest
from stormlog_cuda.stand_in import RESERVE, TOTAL, build, gpu, machine, process

from stormlog._model.events import Unmeasured
from stormlog._model.series_names import JOBS_SHARE
from support import MIB, run_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a Linux library")

JOB = """
import os, time, stormlog, torch
from stormlog_cuda.stand_in import HOST_PID, hold, uuid
from stormlog_torch.hardware import MIB, Accelerator, await_samples

def frames(count):
    return [{"filename": "job.py", "line": line, "name": "train"} for line in range(count)]

def snapshot(_):
    live = {"address": 0, "size": 9000 * MIB, "requested_size": 9000 * MIB}
    gap = {"address": 9000 * MIB, "size": 5000 * MIB, "requested_size": 0}
    blocks = [
        live | {"state": "active_allocated", "frames": frames(200)},
        gap | {"state": "inactive", "frames": []},
    ]
    segment = {"device": 0, "address": 0, "total_size": 14000 * MIB, "stream": 0, "blocks": blocks}
    segment |= {"allocated_size": 9000 * MIB, "active_size": 9000 * MIB, "segment_type": "large"}
    segment |= {"requested_size": 9000 * MIB, "segment_pool_id": (0, 0), "frames": []}
    entry = {"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "frames": []}
    return {"segments": [segment], "device_traces": [[dict(entry) for _ in range(15000)]]}

def fail():
    raise torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 15.62 GiB of"
        " which 584.00 MiB is free. Of the allocated memory 8.79 GiB is allocated by PyTorch, and"
        " 4.88 GiB is reserved by PyTorch but unallocated."
    )

torch._C._cuda_memorySnapshot = snapshot
torch._C._cuda_isHistoryEnabled = lambda: True
torch._C._cuda_record_memory_history = lambda *settings: print("the history was changed")
gpu = Accelerator("cuda", [uuid(1)])
gpu.allocate(0, 9000 * MIB, spike=5000 * MIB)
gpu.stats[0]["allocated_bytes"]["all"]["peak"] = 9000 * MIB
gpu.stats[0]["inactive_split_bytes"]["all"]["current"] = 4000 * MIB
hold(1, 14500 * MIB, pid=HOST_PID)
gpu.stats[0]["num_alloc_retries"] = 5
await_samples()
stormlog.step()
stormlog.step()
await_samples()
gpu.stats[0].update(num_alloc_retries=10, num_ooms=1)
time.sleep(2.0)
await_samples()
print(gpu.trespasses)
fail()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("container")
    lines = [gpu(0), gpu(1), process(0, os.getpid(), 9000 * MIB), process(1, 7, 1000 * MIB)]
    environment = machine(build(folder), folder, *lines)
    environment["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64"
    return run_job(folder, JOB, env=environment, exit_code=1)


def test_the_ledger_joins_the_allocator_to_the_drivers_second_gpu(run):
    account, host = run.report["ledger"]
    assert (account["device"], account["total_bytes"], host["device"]) == ("cuda:0", TOTAL, "host")
    assert account["over_time"][-1]["parts"] == {
        "live": 9000 * MIB,
        "cached": 1000 * MIB,
        "fragmented": 4000 * MIB,
        "outside": 500 * MIB,
        "other_processes": 1000 * MIB,
        "driver": RESERVE,
        "free": 584 * MIB,
    }
    assert "fragmented 3.9 GiB | outside the allocator 500.0 MiB" in run.process.stderr


def test_a_job_that_the_ledger_found_is_not_called_unmeasured(run):
    assert JOBS_SHARE in [event.what for event in run.recording.events(Unmeasured)]
    assert [note for note in run.report["notes"] if JOBS_SHARE in note] == []


def test_retries_after_the_first_steps_are_told_once_while_the_job_runs(run):
    before = run.process.stderr.partition("Traceback")[0]
    notice = "cuda:0 is nearly out of memory: the allocator had to retry at least 4 requests"
    assert before.count(notice) == 1


def test_the_verdict_leaves_out_the_setting_that_is_on(run):
    oom = run.report["findings"][0]
    assert (oom["cause"], oom["location"]["function"]) == ("fragmentation", "fail")
    assert "expandable_segments" in oom["advice"]
    assert "max_split_size_mb" not in oom["advice"]


def test_a_bounded_snapshot_is_kept_that_pytorchs_tool_opens(run):
    assert run.process.stdout == "[]\n"
    (name,) = run.report["findings"][0]["evidence"]["files"]
    snapshot = pickle.loads((run.folder / name).read_bytes())
    assert len(snapshot["device_traces"][0]) == 10_000
    assert len(snapshot["segments"][0]["blocks"][0]["frames"]) == 32
    # The module needs nothing of PyTorch's, whose import takes seconds.
    tool = os.path.join(find_spec("torch").submodule_search_locations[0], "cuda", "_memory_viz.py")
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({tool!r}, run_name='__main__')"]
    stats = subprocess.check_output([*command, "stats", run.folder / name], text=True)
    assert "total_allocated: 8.8GiB" in stats
