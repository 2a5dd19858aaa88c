"""Commands that a scheduler starts share a recording. Its variables stand in for the scheduler."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from analysis.ranks.jobs import ranks_of, slurm, summaries, together

import stormlog
from stormlog._base.errors import StormlogError
from stormlog._sampling.shared_disks import interval_in
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.rendezvous.launch import find_launch, placement
from support import analysis, cli, wait_until, write_job

# No rank ends before all have begun, as after a collective.
MEET = """
    import glob, os, sys, time
    rank = int(os.environ["SLURM_PROCID"])
    open(f"here-{rank}", "w").close()
    while len(glob.glob("here-*")) < int(os.environ["SLURM_NTASKS"]):
        time.sleep(0.05)
"""


def test_srun_gives_one_recording_and_one_summary(tmp_path):
    source = """\
    block = b"x" * 100 * 2**20
    # Every rank holds its block until the test has seen all three in the recording.
    while not os.path.exists("seen"):
        time.sleep(0.05)
    """
    write_job(tmp_path, MEET + source)

    def holds_all_blocks():
        with suppress(StormlogError):
            job = stormlog.load(tmp_path / "stormlog-runs").timeline("job_bytes")
            return job and job.peak > 300 * 2**20

    with ThreadPoolExecutor(1) as pool:
        ranks = pool.submit(together, tmp_path, [(slurm(rank, 3), "job.py") for rank in range(3)])
        try:
            wait_until(holds_all_blocks)
        finally:
            (tmp_path / "seen").touch()
    processes = ranks.result()
    assert [process.returncode for process in processes] == [0, 0, 0]
    (summary,) = summaries(processes)
    assert "on 3 ranks" in summary
    assert os.listdir(tmp_path / "stormlog-runs") == ["slurm-77.0"]
    report = analysis(tmp_path / "stormlog-runs/slurm-77.0")
    assert (report["status"], ranks_of(report), report["findings"]) == ("completed", [0, 1, 2], [])
    # Each watcher saw one rank of the host's three.
    assert 300 * 2**20 < report["peak_bytes"] < 500 * 2**20


def test_the_rank_that_raised_is_named_and_not_those_that_lost_it(tmp_path, monkeypatch):
    source = """\
    if rank == 1:
        time.sleep(0.5)
        open("failing", "w").close()
        raise ValueError("a bad batch")
    while not os.path.exists("failing"):
        time.sleep(0.01)
    raise RuntimeError("Connection closed by peer")
    """
    write_job(tmp_path, MEET + source)
    processes = together(tmp_path, [(slurm(rank, 2), "-o", "out", "job.py") for rank in (0, 1)])
    assert len(summaries(processes)) == 1
    report = analysis(tmp_path / "out")
    (finding,) = report["findings"]
    assert (report["status"], report["exit_code"]) == ("failed", 1)
    assert finding["title"] == "Rank 1 failed first: ValueError: a bad batch"
    assert finding["location"]["source"] == 'raise ValueError("a bad batch")'
    assert finding["evidence"]["other_ranks"] == {"peer_error": [0]}

    refused = cli("run", "-o", "out", "job.py", cwd=tmp_path, env=slurm(0, 2))
    assert (refused.returncode, "another run's recording" in refused.stderr) == (2, True)
    for env in (slurm(2, 3, job=78), {}):
        with pytest.raises(StormlogError, match="another run's recording"):
            claim(tmp_path / "out", "", launch_of(monkeypatch, env))


def test_a_launcher_that_says_nothing_does_not_hide_the_rank_that_died(tmp_path):
    source = """
        import os, subprocess, sys, time
        from pathlib import Path
        if "RANK" in os.environ:
            time.sleep(60)
        envs = [{**os.environ, "RANK": str(rank), "WORLD_SIZE": "3"} for rank in range(3)]
        ranks = [subprocess.Popen([sys.executable, "job.py"], env=env) for env in envs]
        while len([name for name in os.listdir("out") if name.startswith("recorder")]) < 4:
            time.sleep(0.1)
        time.sleep(1)
        ranks[1].kill()
        while not any(b"process_gone" in f.read_bytes() for f in Path().glob("*/*/events*")):
            time.sleep(0.1)
        for rank in ranks:
            rank.terminate()
            rank.wait()
        sys.exit(1)
    """
    write_job(tmp_path, source)
    cli("run", "-o", "out", "job.py", cwd=tmp_path)
    (finding,) = stormlog.analyze(tmp_path / "out").findings
    assert (finding.kind, finding.process.rank, finding.evidence["tied_ranks"]) == (
        "rank_failure",
        1,
        [],
    )


def test_a_launcher_under_srun_is_no_rank_and_a_ranks_worker_is_its_child(tmp_path):
    source = """
        import os, subprocess, sys, time
        if sys.argv[1] == "launcher":
            subprocess.run([sys.executable, "job.py", "rank"], env={**os.environ, "RANK": "0"})
        elif sys.argv[1] == "rank":
            subprocess.run([sys.executable, "job.py", "worker"])
    """
    write_job(tmp_path, source)
    cli("run", "-o", "out", "job.py", "launcher", cwd=tmp_path, env=slurm(0, 1))
    processes = stormlog.load(tmp_path / "out").processes
    assert {p.command.split()[-1]: (p.role, p.rank) for p in processes} == {
        "launcher": ("main", None),
        "rank": ("main", 0),
        "worker": ("child", 0),
    }


def test_ranks_that_call_record_share_its_folder(tmp_path):
    code = "import stormlog\nwith stormlog.record('out'): pass"
    for rank in (0, 1):
        env = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | env, check=True)
    report = stormlog.analyze(tmp_path / "out")
    assert (report.status, report.ranks.missing) == ("completed", [2])


def tf_config(index):
    cluster = {"worker": ["a:1", "b:1"]}
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
    }


LAUNCHERS = {
    "srun": lambda n: (slurm(n, 2), "train.py"),
    "srun after export RANK": lambda n: (slurm(n, 2) | {"RANK": 0, "WORLD_SIZE": 2}, "train.py"),
    "a name": lambda n: ({"STORMLOG_JOB": "mine"}, "train.py"),
    "mpirun": lambda n: (
        {"OMPI_COMM_WORLD_RANK": n, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": "a@1"},
        "train.py",
    ),
    "mpich": lambda n: ({"PMI_RANK": n, "PMI_SIZE": 2}, "train.py"),
    "torchrun": lambda n: ({}, f"torchrun --nnodes=2 --node-rank {n} --master_addr a train.py"),
    "elastic": lambda n: ({}, "torchrun --nnodes 1:2 --rdzv-id 7 --rdzv-endpoint a:1 train.py"),
    "kubeflow": lambda n: (
        {"PET_NNODES": 2, "PET_NODE_RANK": n, "PET_MASTER_ADDR": "a"},
        "torchrun train.py",
    ),
    "accelerate": lambda n: (
        {},
        f"accelerate launch --num_machines 2 --machine_rank {n} --main_process_ip a train.py",
    ),
    "jax": lambda n: ({"JAX_COORDINATOR_ADDRESS": "a:1"}, f"train.py {n}"),
    "tensorflow": lambda n: (tf_config(n), "train.py"),
}


def launch_of(monkeypatch, env, command="train.py"):
    with monkeypatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, str(value))
        return find_launch(command.split())


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_hosts_agree_on_a_default_folder_and_a_second_run_gets_another(
    launcher, tmp_path, monkeypatch
):
    launches = [launch_of(monkeypatch, *LAUNCHERS[launcher](n)) for n in (0, 1)]
    first = [claim(None, "train", launch, root=tmp_path) for launch in launches]
    assert [folder.seat.leave(failed=False) for folder in first] == [False, True]
    second = [claim(None, "train", launch, root=tmp_path) for launch in reversed(launches)]
    assert first[0].path == first[1].path != second[0].path == second[1].path
    assert first[0].run_id == first[1].run_id != second[0].run_id == second[1].run_id


@pytest.mark.parametrize(
    ("env", "command"),
    [
        ({}, "torchrun --nproc-per-node 8 --master-addr a train.py"),
        ({"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "a"}, "train.py"),
        ({"TF_CONFIG": "{"}, "train.py"),
        ({"TF_CONFIG": "[]", "RANK": "-1"}, "train.py"),
    ],
)
def test_a_job_of_one_command_shares_nothing(env, command, monkeypatch):
    assert launch_of(monkeypatch, env, command) is None


def test_many_commands_that_claim_one_folder_at_once_all_get_it(tmp_path, monkeypatch):
    launches = [launch_of(monkeypatch, slurm(rank, 64)) for rank in range(64)]
    with ThreadPoolExecutor(64) as pool:
        folders = list(pool.map(lambda launch: claim(tmp_path / "a/b", "", launch), launches))
        sums_up = list(pool.map(lambda folder: folder.seat.leave(failed=False), folders))
    assert (len({folder.run_id for folder in folders}), sum(sums_up)) == (1, 1)


def test_two_commands_of_one_batch_script_are_two_runs(tmp_path, monkeypatch):
    launch = launch_of(monkeypatch, {"SLURM_JOB_ID": 77})
    assert [claim(None, "", launch, root=tmp_path).path.name for _ in "ab"] == [
        "slurm-77",
        "slurm-77-2",
    ]


def test_two_commands_of_one_batch_script_are_not_analysed_as_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    for _ in "ab":
        with stormlog.record():
            pass
    with pytest.raises(StormlogError, match="several runs"):
        stormlog.load(tmp_path / "stormlog-runs")


def test_a_requeued_job_goes_on_in_its_folder(tmp_path, monkeypatch):
    launches = [launch_of(monkeypatch, slurm(0, 1, RESTART_COUNT=count)) for count in (0, 1)]
    assert {claim(tmp_path, "", launch).path for launch in launches} == {tmp_path}


def test_a_name_of_the_users_makes_one_job_and_stays_inside_the_root(tmp_path, monkeypatch):
    launch = launch_of(monkeypatch, {"STORMLOG_JOB": "../my job"})
    assert len({claim(None, name, launch, root=tmp_path).path for name in "ab"}) == 1
    with pytest.raises(StormlogError, match="another run's recording"):
        claim(next(tmp_path.iterdir()), "", launch_of(monkeypatch, {"STORMLOG_JOB": "my job"}))


def test_a_command_that_could_not_start_leaves_the_folder_to_the_others(tmp_path, monkeypatch):
    first, second = (claim(tmp_path, "", launch_of(monkeypatch, slurm(n, 2))) for n in (0, 1))
    first.abandon()
    assert (tmp_path / "stormlog-run.json").exists()
    second.abandon()
    assert os.listdir(tmp_path) == []


def test_the_script_of_sbatch_and_the_shell_of_salloc_are_no_ranks(monkeypatch):
    for name, value in (slurm(0, 8) | {"SLURM_TOPOLOGY_ADDR": "node0"}).items():
        monkeypatch.setenv(name, value)
    assert placement().world_size == 8
    monkeypatch.setenv("SLURM_STEP_ID", "4294967290")
    assert placement() is None
    monkeypatch.delenv("SLURM_STEP_ID")
    assert placement() is None


@pytest.mark.parametrize(
    ("ranks", "folder", "given_s", "interval_s"),
    [
        (16384, "/big disk/run", 0.1, 8.0),
        (16384, "/big disk/run", 0.2, 0.2),
        (16384, "/big disk/local/run", 0.1, 0.1),
        (1024, "/big disk/run", 0.1, 0.1),
    ],
)
def test_a_crowd_of_ranks_writes_less_often_to_a_shared_file_system(
    tmp_path, monkeypatch, ranks, folder, given_s, interval_s
):
    mounts = tmp_path / "mounts"
    mounts.write_text("a / ext4 rw\nb /big\\040disk lustre rw\nc /big\\040disk/local xfs rw\n")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert interval_in(Path(folder), given_s, str(mounts)) == interval_s
