"""Time `stormlog analyze` on recordings of one and of ten million samples.

    python benchmarks/analysis.py [--millions 1 10] [--keep FOLDER]

A sample is one row. Exits 1 if a million take more than 2 s of CPU time or 300 MiB.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MIB, GIB = 2**20, 2**30
MOST_S, MOST_MIB = 2.0, 300
REPEATS = 3
# Each tick of 0.1 s writes this many rows, and every fifth writes the totals of three phases.
ROWS_IN_TICK = 10
PHASES = (("train",), ("train", "forward"), ("train", "backward"))


def write(folder, rows, leaks):
    """A training job on one GPU, written as a recorder does with no cap on the disk."""
    from stormlog._model.events import PhasePeak, PhaseRuns
    from stormlog.plugin import Device, DeviceSeen, Series
    from stormlog.testing import RecordingBuilder

    builder, noise = RecordingBuilder(folder), random.Random(0).randrange
    builder.event(DeviceSeen(device=Device(name="host", capacity_bytes=256 * GIB)))
    builder.event(DeviceSeen(device=Device(name="cuda:0", capacity_bytes=80 * GIB)))
    series = [
        Series("steps", unit="count", kind="counter"),
        *map(Series, ("rss_bytes", "anonymous_bytes")),
        *(Series(name, scope="device") for name in ("job_bytes", "free_bytes")),
        *(Series(f"{name}_bytes", "cuda:0") for name in ("allocated", "reserved", "driver")),
        *(Series(name, "cuda:0", scope="device") for name in ("used_bytes", "free_bytes")),
    ]
    ticks = rows // ROWS_IN_TICK
    for tick in range(ticks):
        time_s, leaked = tick / 10, leaks * 20 * GIB * tick // ticks
        host, live = 4 * GIB + leaked + noise(8 * MIB), 10 * GIB + leaked + tick % 7 * GIB
        reserved = 17 * GIB + leaked
        used = reserved + GIB // 2
        values = (tick // 2, host, host, host, 250 * GIB - host, live, reserved, used, used)
        writer = builder._writer(1, time_s)
        readings = dict(zip(series, (*values, 80 * GIB - used), strict=True))
        writer.add_samples(time_s, "testing", readings, repeat=True)
        for path in PHASES if tick % 5 == 0 else ():
            peaks = tuple(
                PhasePeak(device=device, peak_bytes=peak, exact=False)
                for device, peak in (("host", host), ("cuda:0", live))
            )
            writer.add_event(
                time_s, None, PhaseRuns(path=path, count=2, duration_s=0.2, peaks=peaks)
            )
        if tick % 1000 == 0:
            writer.flush(time_s)
    builder.finish()


def analyze(folder, leaks):
    command = [sys.executable, "-m", "stormlog", "analyze", str(folder), "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        report = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    if report["notes"] or any(f["kind"] == "leak" for f in report["findings"]) != leaks:
        sys.exit(f"{folder} got the wrong verdict: {report['findings']} {report['notes']}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(parent, millions, leaks):
    label = "leaking" if leaks else "healthy"
    folder = Path(parent, f"{label}-{millions:g}")
    if not folder.exists():
        # A child's peak memory starts at its parent's, so this process must stay small.
        writer = multiprocessing.Process(target=write, args=(folder, int(millions * 1e6), leaks))
        writer.start()
        writer.join()
    cpu_s, peaks_mib = zip(*(analyze(folder, leaks) for _ in range(REPEATS)), strict=True)
    print(
        f"{label:<8}{millions:4g} million samples{statistics.median(cpu_s):7.2f} s of CPU"
        f" ({min(cpu_s):.2f} to {max(cpu_s):.2f}){max(peaks_mib):7,.0f} MiB at the peak"
    )
    scale = max(millions, 1)
    return statistics.median(cpu_s) <= MOST_S * scale and max(peaks_mib) <= MOST_MIB * scale


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--keep", help="Keep the recordings here, and use those that are there.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = [
            measure(args.keep or scratch, millions, leaks)
            for millions in args.millions
            for leaks in (False, True)
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
