"""Time `stormlog analyze` on generated recordings of many ranks, one of which leaks on its GPU.

    python benchmarks/ranks.py [--samples 10000] [RANKS ...]

Each host has a watcher, a launcher and eight ranks. A rank's sample has its resident, anonymous and
allocated bytes, all of which change every time, and once a second its reserved bytes and steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attrs
import numpy as np

from stormlog._model.events import DeviceSeen, Ended, Joined, ProcessSeen
from stormlog._model.format import (
    EVENTS,
    MANIFEST_FILE,
    SAMPLES,
    SAMPLES_HEADER,
    Closed,
    Manifest,
    Placement,
    SeriesDeclared,
    converter,
)
from stormlog._model.records import Device, Series
from stormlog._storage.rendezvous.folder import claim

MIB, GIB = 2**20, 2**30
PER_HOST = 8
INTERVAL_S = 0.1
# Writing the text takes longer than analysing it, so healthy ranks share this many sets of samples.
KINDS = 16


def rows(levels):
    """`levels` has, for each series, its values and after how many samples it is written again."""
    lines = [
        (tick, f"{tick * INTERVAL_S:.3f},{number},{value}\n")
        for number, (values, every) in enumerate(levels, 1)
        for tick, value in list(enumerate(values.astype(int).tolist()))[::every]
    ]
    return SAMPLES_HEADER + "".join(line for _, line in sorted(lines, key=lambda pair: pair[0]))


def rank_rows(samples, seed, leak_bytes=0):
    random, ticks = np.random.default_rng(seed), np.arange(samples)
    host = 3 * GIB + random.integers(0, 64 * MIB, samples)
    live = (
        20 * GIB
        + random.integers(0, 8 * GIB, samples) * (ticks % 7 > 0)
        + random.integers(0, MIB, samples)
    )
    leaked = leak_bytes * np.clip((ticks - 0.3 * samples) / (0.7 * samples), 0, None)
    levels = [(host + GIB, 1), (host, 1), (live + leaked, 1), (30 * GIB + leaked, 10)]
    return rows([*levels, (ticks // 7, 10)])


def write(folder, manifest, series, text, events, end_s):
    folder = folder / f"{manifest.writer}-{manifest.host}-{manifest.pid}"
    folder.mkdir()
    (folder / MANIFEST_FILE).write_text(json.dumps(converter.unstructure(manifest)))
    declared = [SeriesDeclared(id=number, series=each) for number, each in enumerate(series, 1)]
    records = [*declared, *events, Closed(time_s=end_s)]
    lines = (json.dumps({"kind": each.kind, **converter.unstructure(each)}) for each in records)
    (folder / EVENTS.format("000001")).write_text("\n".join(lines) + "\n")
    (folder / SAMPLES.format("000001")).write_text(text)


def generate(folder, ranks, samples, leaking):
    run_id, end_s = claim(folder, "train").run_id, samples * INTERVAL_S
    healthy = [rank_rows(samples, seed) for seed in range(KINDS)]
    job = Series("job_bytes", scope="device")
    job_rows = rows([(np.full(samples, 32 * GIB), 10)])
    for first in range(0, ranks, PER_HOST):
        watcher = Manifest(
            run_id=run_id,
            writer="watcher",
            host=f"node{first // PER_HOST}",
            pid=1,
            command="torchrun train.py",
            interval_s=INTERVAL_S,
            started_unix_s=1.7e9,
            started_monotonic_s=0.0,
        )
        launcher = attrs.evolve(watcher, writer="recorder", pid=2, parent_pid=1)
        write(folder, launcher, [], SAMPLES_HEADER, [], end_s)
        seen = [ProcessSeen(pid=2, parent_pid=1, command=watcher.command)]
        for local, rank in enumerate(range(first, min(first + PER_HOST, ranks))):
            place = Placement(rank=rank, world_size=ranks, local_rank=local, given_by="RANK")
            manifest = attrs.evolve(
                launcher, pid=10 + local, parent_pid=2, rank=rank, placement=place
            )
            gpu = Device(name=f"cuda:{local}", capacity_bytes=80 * GIB, uuid=f"GPU-{rank}")
            series = [Series("rss_bytes"), Series("anonymous_bytes")]
            series += [Series(name, gpu.name) for name in ("allocated_bytes", "reserved_bytes")]
            series += [Series("steps", unit="count", kind="counter")]
            text = rank_rows(samples, rank, 10 * GIB) if rank == leaking else healthy[rank % KINDS]
            events = [DeviceSeen(device=gpu), Joined(rank=rank, world_size=ranks)]
            write(folder, manifest, series, text, events, end_s)
            seen.append(ProcessSeen(pid=manifest.pid, parent_pid=2, command="python train.py"))
        write(folder, watcher, [job], job_rows, [*seen, Ended(exit_code=0, time_s=end_s)], end_s)


def measure(folder):
    """The report, and the command's wall time, CPU time and highest resident memory."""
    command = [sys.executable, "-m", "stormlog", "analyze", folder, "--format", "json"]
    started_s = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return report, time.monotonic() - started_s, usage.ru_utime + usage.ru_stime, peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ranks", nargs="*", type=int, default=[128, 256, 512, 1024])
    parser.add_argument("--samples", type=int, default=10_000)
    options = parser.parse_args()
    print("ranks  on disk  wall time  CPU time  CPU a rank  peak memory  leaking  named")
    all_right = True
    for ranks in options.ranks:
        leaking = ranks * 5 // 7
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder), ranks, options.samples, leaking)
            on_disk = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
            report, wall_s, cpu_s, peak_bytes = measure(folder)
        named = sorted((f["kind"], f["process"]["rank"]) for f in report["findings"])
        all_right &= named == [("imbalance", leaking), ("leak", leaking)] and not report["notes"]
        all_right &= wall_s <= 60 and peak_bytes <= 2 * GIB
        print(
            f"{ranks:5} {on_disk / MIB:4.0f} MiB {wall_s:8.1f} s {cpu_s:7.1f} s"
            f" {1000 * cpu_s / ranks:8.1f} ms {peak_bytes / MIB:8.0f} MiB {leaking:8}  {named}",
            *report["notes"],
            flush=True,
        )
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main())
