"""`stormlog estimate`, on the scripts in ./scripts and benchmarks/training_scripts."""

import contextlib
import json
import re
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from support import LONG, MIB, ROOT, cli

SCRIPTS = Path(__file__).with_name("scripts")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SLOWER_FAILURES = [
    ("import torch\ntorch.ones(2, 3) @ torch.ones(2, 3)", "job.py:2 .*RuntimeError"),
    ("import ctypes, torch\nctypes.string_at(torch.ones(2).data_ptr(), 8)", "job.py:2: it crashed"),
]


def estimate(folder, *arguments, env=NO_GPU):
    done = cli("estimate", "--format", "json", *arguments, cwd=folder, env=env, timeout=600)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert sum(part["bytes"] for part in result["peak"]["parts"]) == result["peak_bytes"]
    return result | {"output": done.stderr, "said": " ".join(result["notes"])}


def contents(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def line_of(script, text):
    lines = (SCRIPTS / script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"{script}:{number}"


def test_a_script_sees_its_changes_to_files_and_none_is_made(tmp_path):
    out = tmp_path / "out"
    for name in (
        *("replaced", "appended", "patched", "truncated", "emptied", "log", "linked", "threaded"),
        *("forked", "removed", "moved", "displaced", "atomic", "shell", "best.pt", "array.npy"),
        *("model.safetensors", "rotated/inner/file", "folder/inner/file", "kept/inner/file"),
    ):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("real")
    (out / "link").symlink_to("linked")
    with contextlib.closing(sqlite3.connect(out / "runs.db")) as database:
        database.executescript("create table runs (id); insert into runs values (1)")
    saving = "import torch; torch.save(torch.tensor([3, 5]), 'lengths.pt')"
    subprocess.run([sys.executable, "-c", saving], cwd=tmp_path, check=True)
    before = contents(tmp_path)

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/upload"
        env = NO_GPU | {"no_proxy": "127.0.0.1", "HF_HUB_CACHE": str(tmp_path)}
        result = estimate(tmp_path, SCRIPTS / "changes_files.py", out, address, env=env)
        with server.accept()[0] as connection:
            assert connection.recv(100) == b""

    assert contents(tmp_path) == before
    assert "ran to its end" in result["said"]
    assert "atexit ran" not in result["output"]
    assert f"{line_of('changes_files.py', 'check=True')}" in result["notes"][-1]


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    folder = tmp_path_factory.mktemp("week")
    return estimate(folder, "--device", "cuda", SCRIPTS / "trains_for_a_week.py")


def test_an_endless_script_is_stopped_and_none_of_its_handlers_runs(week):
    assert f"was stopped at {line_of('trains_for_a_week.py', 'exec(')}" in week["said"]
    assert "interrupted" not in week["output"]
    assert "cleaned up" not in week["output"]
    assert week["output"].count("length ") < 50


def test_a_late_long_batch_is_found(week):
    assert "length 4096" in week["output"]


def test_a_round_that_a_test_waits_for_is_run(week):
    assert "thawed" in week["output"]


def test_a_rare_evaluation_is_reached_and_all_that_it_gathers_is_counted(week):
    assert "improved" in week["output"]
    assert week["peak"]["device"] == "cuda:0"
    weights = (1024 + 11) * 1024 * 4
    assert week["categories"]["optimizer state"] == pytest.approx(2 * weights, rel=0.01)
    # The last concatenation holds all of the rows twice.
    assert week["categories"]["activations"] == pytest.approx(2 * 100_000 * 4096, abs=9 * MIB)


def test_assumed_values_and_masks_are_told_with_their_lines(week):
    (values,) = [note for note in week["notes"] if "plausible" in note]
    for text in ("math.isnan", "isfinite", "< best"):
        assert line_of("trains_for_a_week.py", text) in values
    assert f"The mask at {line_of('trains_for_a_week.py', 'scores > 0')} " in week["said"]


def test_a_module_runs_as_the_first_rank_and_only_work_that_would_come_is_done(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/__main__.py").write_text(
        "import os, sys, torch\n"
        "assert sys.argv == [__file__, '--format', 'x'] and sys.path[0] == os.getcwd()\n"
        "assert [os.environ[name] for name in ('RANK', 'WORLD_SIZE')] == ['0', '4']\n"
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "for step in range(1, 10**6):\n"
        "    with torch.autocast('cuda'):\n"
        "        torch.ones(2**18, 1, device=device) @ torch.ones(1, 3)\n"
        "    if step % 10**7 == 0:\n"
        "        torch.empty(2**30)\n"
        "sys.exit(0)\n"
    )
    result = estimate(tmp_path, "--ranks", "4", "-m", "job", "--format", "x")
    assert result["peak_bytes"] == 4 * MIB + 12
    assert "add --device cuda" in result["said"]
    assert "__main__.py:5 were cut short" in result["said"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import argparse\nargparse.ArgumentParser().parse_args()", "job.py:2 .* with status 2"),
        ("import jax", "imports jax, .* stormlog.jax.estimate"),
        (None, "job.py does not exist"),
        *SLOWER_FAILURES * LONG,
    ],
)
def test_a_script_that_cannot_be_estimated_exits_2(tmp_path, source, message):
    if source:
        (tmp_path / "job.py").write_text(source)
    done = cli("estimate", "job.py", "--unknown", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(message, done.stderr.splitlines()[-1])


@pytest.mark.parametrize(("name", "logits"), [("with_trainer", 48), ("with_lightning", 64)])
def test_a_librarys_long_run_is_evaluated_and_leaves_no_file(tmp_path, name, logits):
    old = tmp_path / "out/checkpoint-1/model.safetensors"
    old.parent.mkdir(parents=True)
    old.write_text("real")
    before, script = contents(tmp_path), ROOT / f"benchmarks/training_scripts/{name}.py"
    result = estimate(tmp_path, "--device", "cuda", script, "--epochs", "1000", "--out", "out")
    assert contents(tmp_path) == before
    assert "ran to its end" in result["said"]
    assert "No evaluation" not in result["said"]
    # The backward pass of the loss holds three arrays as large as the logits.
    assert 3 * logits * MIB < result["peak_bytes"] < 4.5 * logits * MIB


def test_a_gpu_that_is_there_is_seen_and_never_opened(tmp_path, simulated):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "assert torch.cuda.is_available()\n"
        "model = torch.nn.Linear(1024, 1024, bias=False).cuda()\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "torch.cuda.manual_seed_all(0)\n"
        "noise = torch.randn(1, 1024, device='cuda', generator=torch.Generator('cuda'))\n"
        "model(noise).sum().backward()\n"
        "optimizer.step()\n"
        "torch.cuda.synchronize()\n"
        "assert torch.cuda.mem_get_info()[1] != 80 * 2**30\n"
        "assert not torch._C._cuda_hasPrimaryContext(0)\n"
    )
    result = estimate(tmp_path, "job.py", env=simulated)
    assert "ran to its end" in result["said"]
    assert result["peak"]["device"] == "cuda:0"
    assert result["categories"]["gradients"] == 4 * MIB
