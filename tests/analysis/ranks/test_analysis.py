"""What comparing ranks shows, in generated recordings."""

import shutil

import pytest
from analysis.ranks.cluster import GIB, MIB, Host

import stormlog
from stormlog._base.errors import StormlogError
from stormlog._model.events import Failure, Raised
from stormlog.plugin import Collective, Joined, RankEnded, Series
from support import cli

STEPS = Series("steps", unit="count", kind="counter")
KILLS = Series("oom_kills", scope="device", unit="count", kind="counter")
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."


def rising(start_s, mib_per_s=20):
    return lambda time_s: GIB + int(max(time_s - start_s, 0) * mib_per_s * MIB)


def after(start_s, more, before=500 * MIB):
    return lambda time_s: before + more * (time_s >= start_s)


def raised(kind, message):
    return Failure(chain=(Raised(type=kind, message=message),))


def found(folder, kind=None):
    report = stormlog.analyze(folder)
    assert not [note for note in report.notes if "Plugin" in note]
    return [finding for finding in report.findings if kind in (None, finding.kind)]


def one_host(folder, levels):
    host = Host(folder)
    for rank, level in enumerate(levels):
        host.rank(rank, len(levels), level=level).close()
    host.end()
    return folder


def test_ranks_that_are_alike_raise_nothing(tmp_path):
    def sawtooth(phase_s):
        return lambda time_s: GIB + int((time_s + phase_s) % 0.7 * GIB)

    assert found(one_host(tmp_path, [sawtooth(rank / 10) for rank in range(4)])) == []


@pytest.mark.parametrize("level", [rising(25, 40), after(25, 2 * GIB, GIB)])
@pytest.mark.parametrize("ranks", [2, 5])
def test_the_rank_that_differs_is_named_with_the_time_it_parted(level, ranks, tmp_path):
    (finding,) = found(one_host(tmp_path, [GIB, level, GIB, GIB, GIB][:ranks]), "imbalance")
    assert (finding.process.rank, finding.cause, finding.severity) == (1, "more", "medium")
    assert finding.evidence["since_s"] == pytest.approx(25, abs=1)
    assert finding.evidence["peers_bytes"] == GIB


def test_a_checkpoint_on_one_rank_is_no_imbalance(tmp_path):
    def saving(time_s):
        return GIB + 4 * GIB * (20 < time_s < 25 or time_s > 58)

    assert found(one_host(tmp_path, [saving, GIB, GIB])) == []


@pytest.mark.parametrize(("kept", "named"), [(0, []), (2 * GIB, [0])])
def test_nor_are_the_many_checkpoints_of_a_long_run(kept, named, tmp_path):
    host, end_s = Host(tmp_path), 20_000
    for rank in range(2):
        process = host.rank(rank, 2, until_s=1)
        for time_s in range(1, end_s, 2):
            more = kept + 4 * GIB * (time_s % 46 < 4)
            process.sample(time_s, Series("anonymous_bytes"), GIB + more * (rank == 0))
        process.close()
    host.end(time_s=end_s)
    assert [finding.process.rank for finding in found(tmp_path, "imbalance")] == named


def test_a_leak_that_all_ranks_share_is_one_finding(tmp_path):
    (finding,) = found(one_host(tmp_path, [rising(0, 20 + rank / 10) for rank in range(4)]))
    assert (finding.kind, finding.process.rank) == ("leak", 3)
    assert finding.evidence["ranks"] == [0, 1, 2, 3]
    assert "the worst of ranks 0-3" in cli("analyze", tmp_path, cwd=tmp_path).stdout


def two_hosts(folders, **second):
    """Rank 1 fails at 30 s, and rank 0, on the other host, for a reason of its own at 34 s."""
    hosts = (
        Host(folders[0], on_disk=second.get("on_disk", False)),
        Host(folders[1], "node1", **second),
    )
    ranks = [host.rank(n, 2, until_s=34 - 4 * n) for n, host in enumerate(hosts)]
    for n, (host, rank) in enumerate(zip(hosts, ranks, strict=True)):
        rank.event(34 - 4 * n, raised("ValueError", f"of rank {n}")).close()
        host.end(1, 35)
    return ranks


@pytest.mark.parametrize("witness", ["disk", "meeting", "steps"])
def test_a_skewed_clock_is_measured_and_does_not_change_who_was_first(witness, tmp_path):
    ranks = two_hosts([tmp_path / "a", tmp_path / "b"], clock_ahead_s=90, on_disk=witness == "disk")
    for n, rank in enumerate(ranks if witness != "disk" else ()):
        rank.event(
            3 + n * 5 * (witness == "steps"),
            Joined(rank=n, world_size=2, together=witness == "meeting"),
        )
        if witness == "steps":
            rank.samples(STEPS, lambda time_s: int(time_s), until_s=30)
    report = stormlog.analyze(tmp_path)
    assert report.ranks.clocks_ahead_s == {"node1": 90.0}
    assert "The clock of node1 was 90 s ahead, and its times are corrected." in report.notes
    assert report.duration_s == pytest.approx(35)
    assert [f.title for f in report.findings] == ["Rank 1 failed first: ValueError: of rank 1"]


def test_folders_of_two_jobs_are_not_joined(tmp_path):
    two_hosts([tmp_path / "a", tmp_path / "b"], job="slurm-2")
    with pytest.raises(StormlogError, match="not parts of one job"):
        stormlog.load(tmp_path / "a", tmp_path / "b")
    with pytest.raises(StormlogError, match="those of several runs"):
        stormlog.load(tmp_path)


def test_unnamed_runs_with_a_rank_in_common_are_not_joined(tmp_path):
    for name in "ab":
        Host(tmp_path / name, name, job=None).rank(0, 2)
    with pytest.raises(StormlogError, match="not parts of one job"):
        stormlog.load(tmp_path / "a", tmp_path / "b")


def test_a_copy_of_a_folder_counts_once(tmp_path):
    shutil.copytree(one_host(tmp_path / "a", [GIB, GIB]), tmp_path / "b")
    assert len(stormlog.load(tmp_path).timeline("anonymous_bytes").values) == 600


def test_the_framework_knows_better_than_a_rank_left_in_the_shell(tmp_path):
    host = Host(tmp_path)
    for rank in range(2):
        host.rank(0, 2, pid=100 + rank, until_s=2).event(1, Joined(rank=rank, world_size=2)).close()
    host.end()
    roster = stormlog.analyze(tmp_path).ranks
    assert ([member.process.rank for member in roster.members], roster.missing) == ([0, 1], [])


def test_a_missing_rank_is_reported(tmp_path):
    host = Host(tmp_path)
    for rank in (0, 1, 4):
        host.rank(rank, 6).close()
    host.end()
    report = stormlog.analyze(tmp_path)
    assert report.ranks.missing == [2, 3, 5]
    assert report.notes[0].startswith("Nothing is recorded here of ranks 2-3, 5.")


def test_a_job_has_not_completed_while_one_host_has_no_end(tmp_path):
    hosts = Host(tmp_path), Host(tmp_path, "node1")
    for rank, host in enumerate(hosts):
        host.rank(rank, 2).close()
    hosts[0].end()
    assert stormlog.analyze(tmp_path).status == "incomplete"


def test_two_processes_with_one_pid_keep_their_own_readings(tmp_path):
    host = Host(tmp_path)
    host.rank(0, 2, pid=7, until_s=20).close()
    host.process(7, start_s=30).close()
    host.watcher.samples(
        Series("rss_bytes", pid=7), lambda t: GIB if t < 20 else 2 * GIB if t >= 30 else None
    )
    host.end()
    recording = stormlog.load(tmp_path)
    timelines = recording.timelines("rss_bytes")
    assert [(t.process.reuse, t.process.rank, set(t.values)) for t in timelines] == [
        (0, 0, {GIB}),
        (1, None, {2 * GIB}),
    ]
    assert (
        "A process id was reused 1 time. Each use counts as one process."
        in stormlog.analyze(recording).notes
    )


@pytest.mark.parametrize(("kills_on", "status"), [("node1", "oom"), ("node0", "failed")])
def test_a_rank_that_vanished_long_before_the_end_is_found_with_its_hosts_kill(
    kills_on, status, tmp_path
):
    hosts = {name: Host(tmp_path, name) for name in ("node0", "node1")}
    hosts["node1"].rank(1, 2, until_s=20)
    timeout = raised("DistBackendError", "Watchdog caught collective operation timeout")
    hosts["node0"].rank(0, 2).event(620, timeout).close()
    hosts[kills_on].watcher.samples(KILLS, after(20.5, 1, before=0))
    for host in hosts.values():
        host.end(1, 621)
    report = stormlog.analyze(tmp_path)
    assert report.status == status
    assert {(f.kind, f.process.rank) for f in report.findings} == {("rank_failure", 1)} | (
        {("oom", 1)} if status == "oom" else set()
    )


def test_the_launchers_word_tells_a_killed_rank_from_those_that_it_stopped(tmp_path):
    host = Host(tmp_path)
    ranks = [host.rank(rank, 3) for rank in range(3)]
    host.end(1)
    (finding,) = found(tmp_path)
    assert finding.title.startswith("One of ranks 0-2 failed first") and finding.cause == "vanished"
    for pid, returncode in ((100, None), (101, None), (102, -11)):
        host.launcher.event(60, RankEnded(pid=pid, returncode=returncode))
    ranks[0].event(60.2, raised("Preempted", "got SIGTERM"))
    (finding,) = found(tmp_path)
    assert finding.title == "Rank 2 failed first: ended by SIGSEGV"
    assert finding.evidence["other_ranks"] == {"stopped": [0, 1]}


def test_spawn_tells_which_of_its_processes_died(tmp_path):
    host = Host(tmp_path)
    for rank in range(2):
        host.rank(rank, 2)
    host.launcher.event(
        60, raised("ProcessExitedException", "process 1 terminated with signal SIGKILL")
    )
    host.end(1)
    assert [f.title for f in found(tmp_path)] == ["Rank 1 failed first: killed by SIGKILL"]


def test_an_earlier_attempts_lack_of_memory_is_not_how_the_job_ended(tmp_path):
    host = Host(tmp_path)
    for restart, error in enumerate([("OutOfMemoryError", OUT_OF_MEMORY), ("KeyError", "x")]):
        span = {"start_s": 30 * restart, "until_s": 30 * restart + 25, "restart": restart}
        host.rank(0, 2, pid=10 + restart, **span).event(span["until_s"], raised(*error)).close()
        host.rank(1, 2, pid=20 + restart, **span)
    host.end(1)
    report = stormlog.analyze(tmp_path)
    assert report.status == "failed"
    assert [(f.cause, f.process.restart) for f in report.findings] == [("error", 1), ("oom", 0)]


def test_an_elastic_job_that_lost_a_host_and_gained_two_completes(tmp_path):
    kept, lost, *new = (Host(tmp_path, f"node{n}") for n in range(4))
    kept.rank(0, 2, pid=7, until_s=25).event(25, raised("RuntimeError", "Connection reset")).close()
    lost.rank(1, 2, pid=7, until_s=20)
    for rank, host in enumerate([kept, *new]):
        host.rank(rank, 3, pid=7, start_s=30).close()
        host.end()
    report = stormlog.analyze(tmp_path)
    assert (report.status, report.ranks.restarts, report.ranks.missing) == ("completed", 1, [])
    assert [(f.cause, f.process.host) for f in report.findings] == [("vanished", "node1")]


@pytest.mark.parametrize(("counted", "named"), [(0, []), (1, [1])])
def test_ranks_that_leave_without_a_word_and_are_run_again_have_not_failed(
    counted, named, tmp_path
):
    host = Host(tmp_path)
    for rank, until_s in enumerate((9, 4)):
        host.rank(rank, 2, until_s=until_s)
        host.rank(rank, 2, start_s=10, until_s=12, restart=counted).close()
    host.end(time_s=12)
    assert [finding.process.rank for finding in found(tmp_path, "rank_failure")] == named


@pytest.mark.parametrize(("interval_s", "lead_s"), [(0.1, 0), (8.0, 7)])
def test_a_job_that_was_killed_whole_blames_no_rank(tmp_path, interval_s, lead_s):
    host = Host(tmp_path, interval_s=interval_s)
    host.rank(0, 2, until_s=30)
    host.rank(1, 2, until_s=30 + lead_s)
    report = stormlog.analyze(tmp_path)
    assert (report.status, report.findings) == ("incomplete", [])


def on_gpus(folder, gpus_of, outside=lambda rank: 500 * MIB, calls=()):
    """`gpus_of(rank)` gives the GPU that a rank works on, and those where it has only a context."""
    host = Host(folder)
    for index in range(4):
        host.gpu(index)
    for rank in range(4):
        process = host.rank(rank, 4)
        own, *others = gpus_of(rank)
        host.use(process, own, live=10 * GIB, outside=outside(rank))
        for other in set(others) - {own}:
            host.use(process, other)
        for time_s in calls:
            process.event(time_s, Collective(what="the first collective of process group 2"))
        process.close()
    host.end()
    return found(folder)


def test_every_rank_holding_memory_on_gpu_0_is_one_finding(tmp_path):
    (finding,) = on_gpus(tmp_path, lambda rank: (rank, 0))
    assert (finding.kind, finding.cause, finding.device) == (
        "crowded_gpu",
        "stray_context",
        "cuda:0",
    )
    assert (finding.evidence["ranks"], finding.bytes) == ([1, 2, 3], 1500 * MIB)


def test_ranks_that_all_work_on_gpu_0_beside_idle_ones_are_told(tmp_path):
    (finding,) = on_gpus(tmp_path, lambda rank: (0,))
    assert (finding.cause, finding.evidence["ranks"]) == ("one_gpu_for_all", [0, 1, 2, 3])


@pytest.mark.parametrize("gpus_of", [lambda rank: (rank,), lambda rank: (rank, 0, 1, 2, 3)])
def test_a_gpu_each_or_all_gpus_for_all_is_no_fault(gpus_of, tmp_path):
    assert on_gpus(tmp_path, gpus_of) == []


@pytest.mark.parametrize(
    ("jumping", "calls", "confidence", "ranks"),
    [
        ((0, 1, 2, 3), [40], 1.0, [0, 1, 2, 3]),
        ((0, 1, 2, 3), [], 0.55, [0, 1, 2, 3]),
        ((2,), [40], 0.55, [2]),
    ],
)
def test_jumps_that_line_up_or_come_with_a_call_are_communication_buffers(
    jumping, calls, confidence, ranks, tmp_path
):
    def outside(rank):
        return after(40 + rank / 10, 5 * GIB * (rank in jumping))

    (finding,) = on_gpus(tmp_path, lambda rank: (rank,), outside, calls)
    assert (finding.kind, finding.cause, finding.bytes) == (
        "hidden_memory",
        "communication",
        5 * GIB,
    )
    assert (finding.evidence["confidence"], finding.evidence["ranks"]) == (confidence, ranks)


@pytest.mark.parametrize(
    ("outside", "causes"),
    [
        (lambda rank: after(20 + 8 * rank, 5 * GIB), ["step"]),
        (lambda rank: after(3, GIB), []),
        (lambda rank: rising(20, 200), ["drift"]),
    ],
)
def test_jumps_apart_start_up_and_a_drift_are_not_put_down_to_communication(
    outside, causes, tmp_path
):
    assert [f.cause for f in on_gpus(tmp_path, lambda rank: (rank,), outside)] == causes
