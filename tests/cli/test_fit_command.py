"""`stormlog fit -- COMMAND`, on real jobs."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from commands import cli_here

from support import MIB, STORMLOG, cli, wait_until, write_job

# It notes each of its processes, and would save a checkpoint on any signal that it can catch.
ENDLESS = """
    import os, signal, sys, time
    from multiprocessing import shared_memory

    import stormlog

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD:
        signal.signal(number, lambda *_: is_started and open("checkpoint", "w"))
    is_started, size = False, int(sys.argv[1]) * 2**20
    shared = b"s" * 40 * 2**20
    block = shared_memory.SharedMemory(create=True, size=4096)
    with open("blocks", "a") as file:
        print(block.name, file=file)

    def work():
        own = b"o" * size
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        while True:
            time.sleep(0.05)
            if open("pids").read().count("\\n") % 3 == 0 and sys.argv[2:]:
                stormlog.step()

    if not (middle := os.fork()):
        os.setsid()
        if os.fork():
            os._exit(0)
        work()
    os.waitpid(middle, 0)
    if os.fork():
        time.sleep(0.05)
    is_started = True
    work()
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    return scratch


@pytest.fixture
def fit(tmp_path, scratch):
    def fit(*arguments, exit_code=0, **options):
        result = cli("fit", *arguments, cwd=tmp_path, **options)
        assert result.returncode == exit_code, result.stderr
        assert "Traceback" not in result.stderr.replace("| Traceback", "")
        assert not [*scratch.iterdir(), *tmp_path.glob("stormlog-runs")]
        return result

    return fit


def is_cleared_up(folder):
    pids, blocks = (Path(folder, name).read_text().split() for name in ("pids", "blocks"))
    left = [*filter(psutil.pid_exists, map(int, pids)), *os.listdir(folder / "scratch")]
    return not left and not any(Path("/dev/shm", name).exists() for name in blocks)


def test_a_brief_spike_counts_and_the_job_has_neither_our_input_nor_our_output(fit, tmp_path):
    source = """
        import sys
        assert not sys.stdin.read() and sys.argv[2] == "{}"
        print("from the job")
        rows = int(sys.argv[1].partition("=")[2])
        assert rows > 2, "a batch this small has no variance"
        b"x" * (rows * 2**19)
    """
    write_job(tmp_path, source)
    command = sys.executable, "job.py", "--batch-size={}", "{{}}"
    result = fit("--memory", "160MiB", "--format", "json", "--", *command, input="typed")
    found = json.loads(result.stdout)
    best = next(trial for trial in found["trials"] if trial["value"] == found["largest"])
    assert (found["parameter"], found["device"], best["end"]) == ("batch-size", "host", "ended")
    assert found["largest"] * MIB / 2 < best["peak_bytes"] <= 160 * MIB
    assert best["peak_bytes"] + 0.15 * found["largest"] * MIB / 2 > 160 * MIB
    assert len(found["trials"]) <= 7
    assert "  | AssertionError: a batch this small has no variance" in result.stderr
    assert f"batch-size={found['largest']}: " in result.stderr


def test_all_processes_count_and_none_is_left_or_saves_a_checkpoint(fit, tmp_path):
    write_job(tmp_path, ENDLESS)
    options = "--memory", "300MiB", "--step", "30", "--trial-seconds", "0.5"
    result = fit(
        *options, "--", "sh", "-c", f"{sys.executable} job.py {{}} steps; touch checkpoint"
    )
    # Three times 60 MiB of their own fit, and the 40 MiB that they share only if counted once.
    assert result.stdout.startswith("value=60 is the largest that fits in 300.0 MiB.")
    assert "stopped at the limit" in result.stdout
    assert "such as an evaluation" in " ".join(result.stdout.split())
    assert is_cleared_up(tmp_path)
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_when_fit_itself_is_stopped(start, tmp_path, scratch, number):
    write_job(tmp_path, ENDLESS)
    (pids := tmp_path / "pids").touch()
    process = start(STORMLOG, "fit", "--memory", "1GiB", "--to-end", "--", "job.py", "{}")
    wait_until(lambda: len(pids.read_text().split()) == 3)
    os.killpg(process.pid, number)
    assert process.wait() in (128 + number, -signal.SIGKILL)
    wait_until(lambda: is_cleared_up(tmp_path), 60 if number == signal.SIGKILL else 0)
    assert not (tmp_path / "checkpoint").exists()
    assert "Traceback" not in process.stderr.read()


def test_a_job_that_would_take_the_machine_down_is_stopped_and_nothing_fits(fit, tmp_path):
    source = """
        import time
        kept = []
        for _ in range(200):
            kept.append(b"x" * 10 * 2**20)
            time.sleep(0.01)
        open("finished", "w")
    """
    write_job(tmp_path, source)
    result = fit("--memory", "100MiB", "--", "job.py", "--size", "{}", exit_code=1)
    assert result.stdout.startswith("Even size=1 does not fit in 100.0 MiB: it took over ")
    assert not (tmp_path / "finished").exists()


def test_a_trial_that_is_killed_or_runs_out_of_memory_does_not_fit(fit):
    script = """case {} in
        [1-3]) ;; 4) kill -9 $$;; *) echo 'RuntimeError: std::bad_alloc' >&2; exit 1;;
    esac"""
    found = json.loads(fit("--memory", "1G", "--format=json", "--", "sh", "-c", script).stdout)
    ends = {trial["value"]: trial["end"] for trial in found["trials"]}
    assert (found["largest"], ends[3], ends[4], ends[16]) == (3, "ended", "killed", "oom")


def test_a_command_that_always_fails_is_told_once_with_the_end_of_its_output(fit):
    script = "seq 100000; printf '\\033[31mno such option\\n'; exit 3"
    result = fit("--memory", "1GiB", "--", "sh", "-c", script, "{}", exit_code=2)
    assert result.stderr.count("  | 100000\n  | \\x1b[31mno such option\n") == 1
    assert "failed, with exit code 3" in result.stderr
    assert not result.stdout
    assert len(result.stderr) < 1000


def test_trials_that_never_saw_the_value_used_give_no_answer(fit):
    options = (
        "--memory",
        "1GiB",
        "--trial-seconds",
        "0.01",
        "--step",
        "1000000",
        "--max",
        "16000000",
    )
    result = fit(*options, "--", "sh", "-c", "sleep 600; echo {}", exit_code=2)
    assert "The peak does not change with value" in result.stderr


def test_on_a_gpu_the_cache_and_the_context_count_and_the_host_does_not(fit, tmp_path, simulated):
    source = """
        import sys, time, torch

        rows = int(sys.argv[1])
        for size in rows // 2, rows:
            torch.empty(size * 2**20, dtype=torch.uint8, device="cuda")
        on_the_host = b"x" * 700 * 2**20
        time.sleep(2)
        free, total = torch.cuda.mem_get_info()
        open(f"used-{rows}", "w").write(str(total - free))
    """
    write_job(tmp_path, source)
    options = "--memory", "900MiB", "--step", "200", "--format", "json"
    found = json.loads(fit(*options, "--", "job.py", "{}", env=simulated).stdout)
    assert (found["device"], found["largest"]) == ("cuda:0", 200)
    assert found["trials"][0]["peak_bytes"] == int((tmp_path / "used-200").read_text())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "pyhton", "train.py", "{}"], "The command pyhton was not found"),
        (["--", "absent.py", "{}"], "The script absent.py does not exist"),
        (["--", "echo", "16"], "Write {} where the value goes"),
        (["--vary", "width", "--", "echo", "{}"], "--vary is only for a function"),
        (["--to-end", "job.py:step"], "--to-end is only for a command"),
        (["--trial-seconds", "nan", "--", "echo", "{}"], "must be a number above 0"),
    ],
)
def test_bad_input_is_explained(tmp_path, arguments, words):
    result = cli_here("fit", "--memory", "1GiB", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
