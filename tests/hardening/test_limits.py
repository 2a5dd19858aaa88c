"""Each limit in docs/tasks/other-files.md, tried with a cap on memory and CPU time."""

import bz2
import gzip
import json
import os
import pickle
import re
import resource
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest
from fuzz import seeds

from support import MIB, STORMLOG

GIB = 1024 * MIB
MOST_BYTES, MOST_CPU_S = 768 * MIB, 30
SNAPSHOT = b'{"segments": ['
OLD = b'[{"timestamp": 1, "memory_mb": 1, "metadata": '
PROFILE = seeds.profiles()[0]
# One process for all, since its start takes longer than any refusal.
ANALYSE_EACH = """
import json, sys, stormlog
for path in sys.argv[1:]:
    try:
        report = stormlog.analyze(path)
        print(json.dumps(f"peak of {report.peak_bytes}. {report.notes}"), flush=True)
    except stormlog.StormlogError as error:
        print(json.dumps(f"refused: {error}"), flush=True)
"""


def capped(*command):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_S, MOST_CPU_S))

    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    return subprocess.run(
        command, preexec_fn=cap, env=env, capture_output=True, text=True, timeout=300, check=False
    )


def holding(content):
    return lambda path: path.write_bytes(content)


def sparse(start, size_bytes):
    def make(path):
        path.write_bytes(start)
        os.truncate(path, size_bytes)

    return make


def bomb(start, module=gzip):
    """Streams that follow each other are one file, so 16 GiB take no time to make."""
    return module.compress(start) + module.compress(b" " * 8 * MIB) * 2048


def in_recording(name, make):
    def change(path):
        shutil.copytree(seeds.FORMAT_1 / "ranks", path)
        make(next(path.glob(f"watcher-*/{name}")))

    return change


def bundle_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("stormlog-machine.json", "{}")
        archive.writestr("block-1/samples-000001.csv", b"\n" * 40 * MIB)


def bundle_with_large_file(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("stormlog-machine.json", "{}")
    # The size that its header states.
    data = path.read_bytes()
    path.write_bytes(data[:22] + struct.pack("<I", GIB + 1) + data[26:])


def with_long_cell(characters):
    return holding(b"timestamp,memory_mb,message\n1,1," + b"x" * characters + b"\n")


def shared_stack():
    frames = [{"filename": "native.cc", "line": 1}] * 30_000
    block = {"size": 1, "state": "active_allocated", "frames": frames}
    return pickle.dumps([{"total_size": 30_000, "blocks": [block] * 30_000}])


def shared_location():
    location = seeds.field(4, b"\x08\2" + seeds.field(4, b"\x08\7") * 30_000)
    return PROFILE + location + seeds.field(2, seeds.field(1, b"\2" * 30_000))


def nested(levels):
    return b"[" * levels + b"]" * levels


UNPACKS = "refused: .* unpacks to more than the limit of 500 times its size"
TOO_DEEP = "refused: .* nested deeper than the limit of 100 levels"
CASES = {
    "gzip of a log": (lambda path: path.write_bytes(bomb(b"step 1\n")), UNPACKS),
    "bzip2 of a snapshot": (lambda path: path.write_bytes(bomb(SNAPSHOT, bz2)), UNPACKS),
    "gzip of gzip": (lambda path: path.write_bytes(gzip.compress(bomb(OLD), 1)), UNPACKS),
    "bundle": (bundle_bomb, UNPACKS),
    "three layers": (
        holding(gzip.compress(gzip.compress(gzip.compress(b"step 1")))),
        "refused: .* no other known kind",
    ),
    "large snapshot": (sparse(SNAPSHOT, 5 * GIB), "refused: .* limit of 4.0 GiB for a snapshot"),
    "large profile": (sparse(PROFILE, GIB), "refused: .* limit of 64.0 MiB for a profile"),
    "large 0.4 file": (sparse(OLD, 3 * GIB), "refused: .* limit of 2.0 GiB for a file of"),
    "large segment": (
        in_recording("samples-*", sparse(b"", 2 * GIB)),
        "refused: .* limit of 1.0 GiB for one file of a recording",
    ),
    "large file in a bundle": (bundle_with_large_file, "refused: .* limit of 1.0 GiB for one of a"),
    "long 0.4 cell": (with_long_cell(131_073), r"refused: .* line 2: .* limit \(131072\)"),
    "0.4 cell at the limit": (with_long_cell(131_072), f"peak of {MIB}"),
    "large manifest": (
        in_recording("manifest.json", sparse(b"{", GIB)),
        "peak .* manifest.json .it is larger than the limit of 16 MiB",
    ),
    "within the limit, but not the memory": (
        in_recording("samples-*", sparse(b"", GIB)),
        "refused: .* not enough memory",
    ),
    "deep snapshot": (holding(SNAPSHOT + nested(100_000) + b"]}"), TOO_DEEP),
    "deep 0.4 file": (holding(OLD + b'{"a": ' + nested(98) + b"}}]"), TOO_DEEP),
    "0.4 file at the limit": (
        holding(OLD + b'{"\\"[[[\\\\": ' + nested(97) + b"}}]"),
        f"peak of {MIB}",
    ),
    "deep event": (
        in_recording("events-*", holding(b'{"kind":"x","time_s":0,"x":' + nested(500) + b"}\n")),
        "peak .*Skipped 296 incomplete",
    ),
    "deep tuple as a key": (
        holding(b"\x80\x04}N" + b"\x85" * 300_000 + b"Ns."),
        "refused: .* pickle is damaged",
    ),
    "doubled tuple as a key": (
        holding(b"\x80\x04}N" + b"2\x86" * 90 + b"Ns."),
        "refused: .* pickle is damaged",
    ),
    "one stack for all blocks": (lambda path: path.write_bytes(shared_stack()), "peak of 30000"),
    "one location in all frames": (
        lambda path: path.write_bytes(shared_location()),
        "peak of 8192",
    ),
    "long row": (
        holding(b'index,memory.used\n0,5\n"' + b"0" * MIB + b"\n0,7\nx\n"),
        f"peak of {7 * MIB}.* 2 rows cut short or damaged, first on line 3",
    ),
    "endless figures": (
        holding((seeds.messages()[0][:80] + b"1" * 2500 + b"\n") * 100),
        "peak of None",
    ),
    "many GPUs": (
        holding(b"index,memory.used\n" + b"".join(b"%d,5\n" % n for n in range(5000))),
        "refused: .* limit of 4,096 GPUs",
    ),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    paths = [folder / str(number) for number in range(len(CASES))]
    for path, (make, _) in zip(paths, CASES.values(), strict=True):
        make(path)
    result = capped(sys.executable, "-c", ANALYSE_EACH, *paths)
    shutil.rmtree(folder)
    said = dict(zip(CASES, map(json.loads, result.stdout.splitlines()), strict=False))
    return lambda case: said.get(case, f"ended with {result.returncode}: {result.stderr}")


@pytest.mark.parametrize("case", CASES)
def test_a_file_past_a_limit_gets_a_clear_answer(answers, case):
    assert re.match(CASES[case][1], answers(case)), answers(case)


def test_the_command_refuses_with_exit_code_2_and_no_traceback(tmp_path):
    (tmp_path / "log.gz").write_bytes(bomb(b"step 1\n"))
    result = capped(STORMLOG, "analyze", tmp_path / "log.gz")
    assert result.returncode == 2
    assert "unpack it first" in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr
