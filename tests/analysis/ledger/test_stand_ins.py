"""One PyTorch job in a container, on the second of two simulated GPUs."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import simulated_gpu
from simulated_gpu import CONTEXT, RESERVE, TOTAL
from stormlog_cuda.stand_in import HOST_PID, process

from stormlog._model.events import Unmeasured
from stormlog._model.series_names import JOBS_SHARE
from support import MIB, run_job

GIB = 1024 * MIB
JOB = """
import stormlog, torch
from support import wait_until

def take(gib):
    return torch.empty(gib * 2**30, dtype=torch.uint8, device="cuda")

def await_reading(name, least):
    recorded = lambda: stormlog.load("recording").timelines(name)
    wait_until(lambda: any(timeline.peak >= least for timeline in recorded()))

torch.cuda.memory._record_memory_history(stacks="python", max_entries=100)
take(72)
stormlog.step()
stormlog.step()
await_reading("steps", 2)
for gib in (73, 74, 75, 76):
    take(gib)
await_reading("alloc_retries", 4)
await_reading("neighbour_bytes", 76 * 2**30)
pieces = [take(1) for _ in range(76)]
del pieces[::2]
await_reading("inactive_split_bytes", 38 * 2**30)
take(4)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("container")
    environment = simulated_gpu.environment(folder, gpus=2) | {
        "CUDA_VISIBLE_DEVICES": "1",
        "FAKE_PID": str(HOST_PID),
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:80000",
    }
    with open(environment["FAKE_NVML"], "a") as machine:
        print(process(1, 7, GIB), file=machine)
    return run_job(folder, JOB, env=environment, exit_code=1)


def test_the_ledger_joins_the_allocator_to_the_drivers_second_gpu(run):
    account, host = run.report["ledger"]
    assert (account["device"], account["total_bytes"], host["device"]) == ("cuda:0", TOTAL, "host")
    expected = {
        "live": 38 * GIB,
        "fragmented": 38 * GIB,
        "outside": CONTEXT,
        "other_processes": GIB,
        "driver": RESERVE,
        "free": TOTAL - 77 * GIB - CONTEXT - RESERVE,
    }
    entries = account["over_time"]
    assert expected in [{name: n for name, n in e["parts"].items() if n} for e in entries]
    assert " | other processes 1.0 GiB | " in run.process.stderr


def test_a_job_that_the_ledger_found_is_not_called_unmeasured(run):
    assert JOBS_SHARE in [event.what for event in run.recording.events(Unmeasured)]
    assert [note for note in run.report["notes"] if JOBS_SHARE in note] == []


def test_retries_after_the_first_steps_are_told_once_while_the_job_runs(run):
    before = run.process.stderr.partition("Traceback")[0]
    notice = "cuda:0 is nearly out of memory: the allocator had to retry at least 4 requests"
    assert before.count(notice) == 1


def test_the_verdict_leaves_out_the_setting_that_is_on(run):
    oom = run.report["findings"][0]
    assert (oom["cause"], oom["location"]["function"]) == ("fragmentation", "take")
    assert "expandable_segments" in oom["advice"]
    assert "max_split_size_mb" not in oom["advice"]


def test_a_snapshot_is_kept_that_pytorchs_tool_opens(run):
    (name,) = run.report["findings"][0]["evidence"]["files"]
    # The module needs nothing of PyTorch's, whose import takes seconds.
    tool = os.path.join(find_spec("torch").submodule_search_locations[0], "cuda", "_memory_viz.py")
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({tool!r}, run_name='__main__')"]
    stats = subprocess.check_output([*command, "stats", run.folder / name], text=True)
    assert "total_allocated: 38.0GiB" in stats
