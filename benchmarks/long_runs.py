"""What a long run costs: a simulated month on disk, and 30 real minutes at 100 Hz in memory.

python benchmarks/long_runs.py month [--days 30] [--interval 5] [--cap 64MiB]
python benchmarks/long_runs.py memory [--minutes 30] [--cap 1MB]

Each prints its figures, and exits 1 if a promise of docs/tasks/always-on.md is broken.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attrs
import numpy as np
import psutil

import stormlog
from stormlog._model.events import Ended, PhasePeak, PhaseRuns
from stormlog._model.format import Closed, Manifest
from stormlog._model.records import Series
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.retention.cap import Capped, cap_bytes
from stormlog._storage.write.writer import Writer

MIB, GIB, DAY_S = 2**20, 2**30, 86400
LEAK_PER_DAY = 32 * MIB
MOST_GROWTH_BYTES = MIB // 2

LEVELS = [Series(name) for name in ("rss_bytes", "anonymous_bytes", "heap_used_bytes")]
ALLOCATED, RESERVED = Series("allocated_bytes", "gpu:0"), Series("reserved_bytes", "gpu:0")
STEPS, MODULES = Series("steps", unit="count", kind="counter"), Series("python_modules")

# It has a series that changes at each sample, a phase at each step, and a new worker each second.
JOB = """
import os, sys, time, stormlog
from stormlog._capture.recorder import active
from stormlog.plugin import Collector, Series

class Clock(Collector):
    def sample(self):
        return {Series("clock", unit="ns"): time.monotonic_ns()}

active[0].sampler.add("benchmark", Clock())
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    if not (worker := os.fork()):
        time.sleep(0.8)
        os._exit(0)
    for step in range(50):
        with stormlog.phase("step"):
            batch = bytearray((33 + step % 5) * 2**20) if step % 10 == 0 else None
            time.sleep(0.02)
        stormlog.step()
    os.waitpid(worker, 0)
    with open("/proc/self/status") as status:
        print(next(line.split()[1] for line in status if "RssAnon" in line), flush=True)
"""


def disk_use(folder):
    """Bytes as `du` counts them, and files."""
    total = count = 0
    for parent, _, names in os.walk(folder):
        for path in (parent, *(os.path.join(parent, name) for name in names)):
            try:
                total, count = total + os.lstat(path).st_blocks * 512, count + 1
            except FileNotFoundError:
                continue
    return total, count


@attrs.frozen
class Month:
    report: stormlog.Report
    true_peak_bytes: int
    readings: int
    most_disk_bytes: int
    most_files: int


def simulate(path, *, days, interval_s, cap, leak_per_day=LEAK_PER_DAY):
    """The real writer and cap, on a made-up clock. No high-water mark shows the one spike."""
    folder, noise = claim(path, "month"), random.Random(0)
    manifest = Manifest(
        run_id=folder.run_id,
        writer="block",
        host="simulated",
        pid=1,
        interval_s=interval_s,
        started_unix_s=time.time() - days * DAY_S,
        started_monotonic_s=0.0,
    )
    writer = Capped(Writer(folder.path, manifest), cap)
    count = int(days * DAY_S / interval_s)
    spike, true_peak, readings, most = count // 10 + 7, 0, 0, (0, 0)
    for index in range(count):
        time_s = index * interval_s
        # A sawtooth of six hours that is eight days' leak high, and noise of two days'.
        tooth = int(time_s % 21600 / 21600 * 8 * LEAK_PER_DAY)
        level = 2 * GIB + int(leak_per_day * time_s / DAY_S) + tooth
        sample = {series: level + noise.randrange(2 * LEAK_PER_DAY) for series in LEVELS}
        allocated = 20 * GIB + noise.randrange(8 * GIB) + 30 * GIB * (index == spike)
        sample |= {ALLOCATED: allocated, RESERVED: allocated + GIB, STEPS: index, MODULES: 900}
        true_peak, readings = max(true_peak, allocated), readings + len(sample)
        writer.add_samples(time_s, "simulated", sample, repeat=True)
        if index % 50 == 49:
            peaks = (PhasePeak(device="gpu:0", peak_bytes=20 * GIB, exact=False),)
            runs = PhaseRuns(path=("train",), count=50, duration_s=50 * interval_s, peaks=peaks)
            writer.add_event(time_s, None, runs)
            writer.flush(time_s)
        if index % 250 == 249:
            most = tuple(map(max, most, disk_use(folder.path)))
    for event in (Ended(exit_code=0), Closed()):
        writer.add_event(time_s, None, event)
        writer.flush(time_s)
    return Month(stormlog.analyze(folder.path), true_peak, readings, *most)


def month(options, scratch):
    cap, started_s = cap_bytes(options.cap), time.process_time()
    result = simulate(scratch / "month", days=options.days, interval_s=options.interval, cap=cap)
    report, kept = result.report, result.report.retention
    leaks = [finding for finding in report.findings if finding.kind == "leak"]
    rates = [leak.evidence["bytes_per_s"] * DAY_S / MIB for leak in leaks]
    print(f"{result.readings:,} readings in {time.process_time() - started_s:.0f} s of CPU")
    print(f"at most {result.most_disk_bytes / MIB:.1f} of {cap / MIB:.0f} MiB", end=" ")
    print(f"in {result.most_files} files; {kept}")
    print(f"peak {report.peak_bytes:,} bytes, true peak {result.true_peak_bytes:,}")
    print(f"leaks of {rates} MiB a day, planted {LEAK_PER_DAY / MIB:.0f}")
    return (
        result.most_disk_bytes <= cap
        and report.peak_bytes == result.true_peak_bytes
        and kept.readings_kept + kept.readings_rolled_up == result.readings
        and len(leaks) == 1
    )


def memory(options, scratch):
    (scratch / "job.py").write_text(JOB)
    cap = cap_bytes(options.cap or "1MB")
    command = [sys.executable, "-m", "stormlog", "run", "-o", "run", "--interval", "0.01"]
    command += ["--max-disk", str(cap), "job.py", str(options.minutes * 60)]
    levels, most = {"watcher": [], "job and recorder": []}, (0, 0)
    with subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE) as watcher:
        process = psutil.Process(watcher.pid)
        for line in watcher.stdout:
            info = process.memory_info()
            levels["watcher"].append(info.rss - info.shared)
            levels["job and recorder"].append(int(line) * 1024)
            most = tuple(map(max, most, disk_use(scratch / "run")))
    flat = True
    for name, values in levels.items():
        # By the third fifth the cap has been reached, and every buffer has been full once.
        size = len(values) // 5
        fifths = [statistics.median(values[n * size : (n + 1) * size]) for n in range(5)]
        print(f"{name}: {' '.join(f'{level / MIB:.2f}' for level in fifths)} MiB in each fifth")
        flat &= fifths[-1] - fifths[2] < MOST_GROWTH_BYTES
    report = stormlog.analyze(scratch / "run")
    print(f"at most {most[0] / MIB:.2f} of {cap / MIB:.0f} MiB in {most[1]} files")
    gaps_s = np.diff(stormlog.load(scratch / "run").timeline("clock").times_s[-1000:])
    print(f"median interval {np.median(gaps_s) * 1000:.1f} ms")
    print(f"{len(levels['watcher'])} workers", report.pools, report.retention, sep="\n")
    return flat and most[0] <= cap and watcher.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=("month", "memory"))
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--interval", type=float, default=5)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--cap")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        benchmark = month if arguments.which == "month" else memory
        sys.exit(not benchmark(arguments, Path(temporary)))
