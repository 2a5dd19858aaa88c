"""`stormlog runs` lists and prunes recordings, and deletes nothing else."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from commands import cli_here

from stormlog._model.events import Raised
from stormlog._model.observations import OutOfMemory
from stormlog._process.host.identity import birth_of, boot_id, host_name
from stormlog.plugin import Series
from stormlog.testing import RecordingBuilder
from support import STORMLOG, wait_until


def made(path, *, days_ago=0, command="train.py", exit_code=0):
    builder = RecordingBuilder(path, command=command).samples(Series("rss_bytes"), [1, 2])
    builder.finish(exit_code=exit_code)
    for file in path.rglob("*"):
        os.utime(file, (time.time() - days_ago * 86400,) * 2)
    return path


def everything(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_recordings_are_listed_oldest_first_and_text_stays_text(tmp_path):
    assert "0 recordings" in cli_here("runs", cwd=tmp_path).stdout
    made(tmp_path / "stormlog-runs/z", exit_code=3, command="\x1b[31m[bold]x.py")
    made(tmp_path / "stormlog-runs/a")
    (tmp_path / "stormlog-runs/notes").mkdir()
    listed = json.loads(cli_here("runs", "--format", "json", cwd=tmp_path).stdout)
    assert [(run["path"], run["state"], run["exit_code"]) for run in listed] == [
        ("stormlog-runs/z", "ended", 3),
        ("stormlog-runs/a", "ended", 0),
    ]
    shown = cli_here("runs", "stormlog-runs", cwd=tmp_path).stdout
    assert r"\x1b[31m[bold]x.py" in shown and "exit 3" in shown


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["--keep", "1"], {"new"}),
        (["--keep", "5"], {"old", "middle", "new"}),
        (["--older-than", "7d"], {"middle", "new"}),
        (["--max-total", "40KiB"], {"middle", "new"}),
        (["--keep", "0", "--dry-run"], {"old", "middle", "new"}),
    ],
)
def test_each_limit_removes_the_oldest(tmp_path, options, left):
    for name, days_ago in (("old", 10), ("middle", 5), ("new", 0)):
        made(tmp_path / name, days_ago=days_ago)
    assert cli_here("runs", "prune", ".", *options, cwd=tmp_path).returncode == 0
    assert set(os.listdir(tmp_path)) == left


def test_nothing_else_is_ever_deleted(tmp_path):
    root, outside = tmp_path / "runs", made(tmp_path / "outside")
    builder = RecordingBuilder(root / "mixed").samples(Series("rss_bytes"), [1])
    (writer,) = (root / "mixed").glob("block-*")
    evidence = (f"{writer.name}/oom.pickle", "../../outside/stormlog-run.json", "notes.txt")
    error = Raised(type="MemoryError", message="")
    builder.event(OutOfMemory(error=error, caught=True, files=evidence)).finish()
    (writer / "oom.pickle").touch()
    ours = {f"runs/mixed/{name}" for name in everything(root / "mixed")}

    shutil.copytree(writer, root / "mixed" / f"{writer.name}.bak")
    made(root / "mixed/nested")
    (made(root / "newer") / "stormlog-run.json").write_text('{"format_version": 99}')
    (made(root / "damaged") / "stormlog-run.json").write_text("mine")
    (root / "plain/members").mkdir(parents=True)
    (root / "mixed/block-diagrams").mkdir()
    for name in ("notes.txt", "mixed/notes.txt", "mixed/samples-000001.csv", "plain/manifest.json"):
        (root / name).write_text("mine")
    (writer / "samples-final.csv").write_text("mine")
    (writer / "events-000009.jsonl").symlink_to(root / "notes.txt")
    (writer / "inbox").symlink_to(outside)
    (root / "link").symlink_to(outside)
    (root / "mixed/members").symlink_to(root / "plain/members")
    (root / "plain/members/summary-0").touch()
    (root / "mixed/block-test-1-abcdef").symlink_to(next(outside.glob("block-*")))

    before = everything(tmp_path)
    result = cli_here("runs", "prune", root, "--keep", "0", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert before - everything(tmp_path) == ours - {f"runs/mixed/{writer.name}"}
    assert "but not the other files in it" in result.stdout


def test_what_a_kill_leaves_half_made_goes_too(tmp_path):
    (writer,) = made(tmp_path / "killed").glob("block-*")
    for name in ("draft.tmp", "allocator-snapshot.pickle", "allocator-snapshot.pickle.part"):
        (writer / name).write_text("half")
    for name in ("recorder-node-7-0a1b2c", "recorder-node-8-0a1b2c", "members"):
        (tmp_path / "killed" / name).mkdir()
    for name in ("recorder-node-7-0a1b2c/manifest.json", "members/seat-0-0-1"):
        (tmp_path / "killed" / name).touch()
    cli_here("runs", "prune", ".", "--keep", "0", cwd=tmp_path)
    assert everything(tmp_path) == set()


def test_a_running_job_is_spared_until_it_ends(tmp_path):
    prune = ("runs", "prune", "--keep", "0", "--older-than", "0s")
    command = [STORMLOG, "run", "--", "cat"]
    env = {**os.environ, "STORMLOG_JOB": "shared"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdin=subprocess.PIPE):
        wait_until(lambda: list(tmp_path.glob("*/*/watcher-*/samples-*")))
        before = everything(tmp_path)
        assert "1 recording kept, 1 still running" in cli_here(*prune, cwd=tmp_path).stdout
        assert before <= everything(tmp_path)
    cli_here(*prune, cwd=tmp_path)
    assert everything(tmp_path) == {"stormlog-runs"}


def test_a_job_on_another_host_counts_as_running_while_it_has_written_lately(tmp_path):
    for name, minutes_ago in (("live", 5), ("killed", 60)):
        RecordingBuilder(tmp_path / name).samples(Series("rss_bytes"), [1])
        for file in (tmp_path / name).rglob("*"):
            os.utime(file, (time.time() - 60 * minutes_ago,) * 2)
    cli_here("runs", "prune", ".", "--keep", "0", cwd=tmp_path)
    assert os.listdir(tmp_path) == ["live"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's birth")
def test_a_silent_job_in_a_container_is_known_by_its_birth_and_not_by_its_id(tmp_path):
    for name, pid, birth in (("paused", 2**23, birth_of(os.getpid())), ("killed", 1, 2**60)):
        RecordingBuilder(tmp_path / name).samples(Series("rss_bytes"), [1])
        (file,) = (tmp_path / name).glob("*/manifest.json")
        here = {"host": host_name(), "boot_id": boot_id(), "pid": pid, "birth": birth}
        file.write_text(json.dumps(json.loads(file.read_text()) | here))
        for file in (tmp_path / name).rglob("*"):
            os.utime(file, (time.time() - 10,) * 2)
    cli_here("runs", "prune", ".", "--keep", "0", cwd=tmp_path)
    assert os.listdir(tmp_path) == ["paused"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["prune", "."], "Say which to remove"),
        (["prune", ".", "--older-than", "7"], "not an age"),
        (["prune", "one", "--keep", "0"], "is a recording"),
        (["missing"], "Cannot read missing"),
    ],
)
def test_bad_input_removes_nothing(tmp_path, arguments, words):
    before = everything(made(tmp_path / "one", days_ago=99))
    result = cli_here("runs", *arguments, cwd=tmp_path)
    assert result.returncode == 2 and words in result.stderr
    assert everything(tmp_path / "one") == before
