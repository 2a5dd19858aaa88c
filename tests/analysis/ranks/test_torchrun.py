"""Real two-process jobs under torchrun, on gloo and loopback."""

import sys

import attrs
import pytest

import stormlog
from stormlog.plugin import Collective
from support import analysis, cli, free_port, write_job

pytest.importorskip("torch")

# Its first attempt ends with rank 1's SIGKILL. In the second, FSDP trains and rank 0 keeps more.
RESTARTED = """
    import os, signal, time
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
    # A store for each attempt, so that none finds the addresses of the one before.
    store = dist.FileStore(f"store{attempt}", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = torch.nn.Linear(64, 64)
    if attempt == "0":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    table = torch.ones(50 * 2**20) if (attempt, rank) == ("1", 0) else None
    for step in range(40):
        model(torch.randn(8, 64)).sum().backward()
        optimizer.step()
        time.sleep(0.1)
        if (attempt, rank, step) == ("0", 1, 10):
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()
"""

KILLED = """
    import os, signal, time
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    for step in range(1000):
        dist.all_reduce(torch.ones(64))
        time.sleep(0.1)
        if (dist.get_rank(), step) == (1, 10):
            os.kill(os.getpid(), signal.SIGKILL)
"""


def torchrun(folder, source, *options):
    write_job(folder, source)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *options]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    process = cli("run", "-o", "recording", "--", *launcher, "job.py", cwd=folder, env=env)
    return Job(process, analysis(folder / "recording"), stormlog.load(folder / "recording"))


@attrs.frozen
class Job:
    process: object
    report: dict
    recording: object

    def found(self, kind):
        return [finding for finding in self.report["findings"] if finding["kind"] == kind]


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    job = torchrun(tmp_path_factory.mktemp("restarted"), RESTARTED, "--max-restarts", 1)
    assert job.process.returncode == 0, job.process.stderr
    return job


def test_the_killed_rank_is_named_though_torchrun_exits_1(tmp_path):
    job = torchrun(tmp_path, KILLED)
    assert (job.process.returncode, job.report["status"]) == (1, "killed")
    (finding,) = [f for f in job.report["findings"] if f["severity"] not in ("info", "low")]
    assert (finding["kind"], finding["cause"]) == ("rank_failure", "killed")
    assert (finding["process"]["rank"], finding["evidence"]["signal"]) == (1, 9)
    assert list(finding["evidence"]["other_ranks"].values()) == [[0]]
    assert "Rank 1 failed first: killed by SIGKILL" in job.process.stderr


def test_each_attempt_of_each_rank_is_a_process_of_its_own(restarted):
    members = [member["process"] for member in restarted.report["ranks"]["members"]]
    assert [(p["restart"], p["rank"], p["role"]) for p in members] == [
        (restart, rank, "main") for restart in (0, 1) for rank in (0, 1)
    ]
    assert "The ranks were restarted 1 time." in restarted.report["notes"]
    (launcher,) = [p for p in restarted.recording.processes if "distributed.run" in p.command]
    assert launcher.rank is None


def test_a_failure_that_a_restart_hid_is_still_told(restarted):
    assert restarted.report["status"] == "completed"
    (finding,) = restarted.found("rank_failure")
    assert (finding["process"]["rank"], finding["process"]["restart"]) == (1, 0)
    assert (finding["cause"], finding["evidence"]["restarted"]) == ("killed", True)


def test_the_rank_that_holds_more_under_fsdp_is_named_and_is_no_leak(restarted):
    (finding,) = restarted.found("imbalance")
    assert (finding["process"]["rank"], finding["process"]["restart"]) == (0, 1)
    assert finding["bytes"] == pytest.approx(200 * 2**20, rel=0.1)
    assert restarted.found("leak") == []


def test_each_rank_records_its_groups_first_collective(restarted):
    calls = [c for c in restarted.recording.events(Collective) if "first collective" in c.what]
    assert {call.process.rank for call in calls} == {0, 1}
