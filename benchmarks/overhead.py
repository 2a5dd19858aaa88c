"""Measure what Stormlog costs a healthy job, against its targets. Exits 1 if one is missed."""

import argparse
import compileall
import importlib.util
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stormlog

MOST_CORE_SHARE = 0.01
MOST_ADDED_S = 0.6
HEAVY = {"torch", "jax", "tensorflow", "keras", "pynvml", "numpy", "typer", "rich"}

# A framework's collectors have nothing to read until the job has used it.
FIRST_USE = {
    "numpy": "import numpy",
    "torch": "import torch; torch.ones(8, device='cuda' if torch.cuda.is_available() else 'cpu')",
    "jax": "import jax; jax.numpy.ones(8).block_until_ready()",
    "tensorflow": "import tensorflow; tensorflow.ones(8) + 1",
}

# The job's work is all on its main thread, so its other threads' time is the recorder's. Its
# memory changes between samples, since a value that stays the same is cheaper to store.
STEADY_JOB = """
import itertools, mmap, sys, time
import psutil

def work(seconds):
    end = time.monotonic() + seconds
    for pages in itertools.cycle(range(100, 800, 100)):
        with mmap.mmap(-1, pages * 4096, mmap.MAP_PRIVATE) as block:
            block.write(bytes(len(block)))
            time.sleep(0.03)
        if time.monotonic() > end:
            return

def clocks():
    watcher_s = sum(psutil.Process().parent().cpu_times()[:2])
    return time.monotonic(), watcher_s, time.process_time() - time.thread_time()

work(3)
start = clocks()
work(float(sys.argv[1]))
print(*(after - before for before, after in zip(start, clocks())))
"""
SHORT_JOB = "import time; time.sleep(0.5)"
IMPORT_JOB = """
import sys, time
before, start = set(sys.modules), time.perf_counter()
import stormlog
print(time.perf_counter() - start, *set(sys.modules) - before)
"""


def run(source, *arguments, profiled):
    """Run a job to its end. Return its output, and the wall and CPU time of all its processes."""
    launcher = [Path(sys.executable).with_name("stormlog"), "run"] if profiled else [sys.executable]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(source)
        start_s, start_cpu_s = time.perf_counter(), children_cpu_s()
        process = subprocess.run(
            [*launcher, "job.py", *map(str, arguments)], cwd=folder, capture_output=True, text=True
        )
        wall_s, cpu_s = time.perf_counter() - start_s, children_cpu_s() - start_cpu_s
        if process.returncode or (profiled and not was_recorded(folder)):
            sys.exit(f"The job failed, or was not recorded in full:\n{process.stderr}")
    return process.stdout, wall_s, cpu_s


def children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def was_recorded(folder):
    """A recorder that never started, or a plugin that was set aside, would look cheap."""
    (path,) = Path(folder, "stormlog-runs").iterdir()
    recording = stormlog.load(path)
    failed = any("failed" in note for note in stormlog.analyze(recording).notes)
    return recording.timeline("python_modules") is not None and not failed


def verdict(met):
    return "met" if met else "MISSED"


def spread(values):
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.3f} s (quartiles {low:.3f} to {high:.3f})"


def measure_cpu(frameworks, seconds):
    print(
        f"\nCPU at the default rate, over {seconds:g} s (target: {MOST_CORE_SHARE:.0%} of a core)"
    )
    shares = []
    for name in frameworks:
        output, _, _ = run(FIRST_USE[name] + STEADY_JOB, seconds, profiled=True)
        wall_s, watcher_s, recorder_s = map(float, output.split()[-3:])
        shares.append((watcher_s + recorder_s) / wall_s)
        print(
            f"  {name:<11} watcher {watcher_s / wall_s:.2%} + recorder {recorder_s / wall_s:.2%}"
            f" = {shares[-1]:.2%}  {verdict(shares[-1] <= MOST_CORE_SHARE)}"
        )
    return max(shares) <= MOST_CORE_SHARE


def measure_added_time(pairs):
    print(f"\nTime that `run` adds, median of {pairs} pairs (target: {MOST_ADDED_S} s)")
    run(SHORT_JOB, profiled=True)  # fills the file cache
    added_s, added_cpu_s = [], []
    for pair in range(pairs):
        # Taking turns to go first spreads a busy machine's drift over both.
        order = (False, True) if pair % 2 else (True, False)
        times = {profiled: run(SHORT_JOB, profiled=profiled)[1:] for profiled in order}
        added_s.append(times[True][0] - times[False][0])
        added_cpu_s.append(times[True][1] - times[False][1])
    met = statistics.median(added_s) <= MOST_ADDED_S
    print(f"  wall        {spread(added_s)}  {verdict(met)}\n  CPU         {spread(added_cpu_s)}")
    return met


def measure_import(repeats):
    print("\n`import stormlog` (target: no framework, numpy, typer or rich)")
    answers = [run(IMPORT_JOB, profiled=False)[0].split() for _ in range(repeats)]
    modules = answers[-1][1:]
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    met = not packages & HEAVY
    print(f"  wall        {spread([float(answer[0]) for answer in answers])}")
    print(f"  loads       {len(modules)} modules, of the standard library and", *sorted(packages))
    print(f"  heavy       {', '.join(sorted(packages & HEAVY)) or 'none'}  {verdict(met)}")
    return met


def main():
    installed = [name for name in FIRST_USE if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of each CPU measurement")
    parser.add_argument("--pairs", type=int, default=15, help="of bare and profiled runs")
    parser.add_argument("--frameworks", nargs="+", choices=installed, default=installed)
    args = parser.parse_args()
    if args.pairs < 2 or not args.seconds > 0:
        parser.error("--pairs must be at least 2, and --seconds above 0")
    # As an install does. A checkout under PYTHONDONTWRITEBYTECODE compiles them at every start.
    for folder in stormlog.__path__:
        compileall.compile_dir(folder, quiet=2)

    print(
        f"Stormlog {stormlog.__version__}, Python {platform.python_version()},"
        f" {platform.system()} {platform.machine()}, {os.cpu_count()} cores,"
        f" load {os.getloadavg()[0]:.1f}"
    )
    met = [
        measure_cpu(args.frameworks, args.seconds),
        measure_added_time(args.pairs),
        measure_import(args.pairs),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
