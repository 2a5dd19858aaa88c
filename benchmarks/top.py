"""What `stormlog top` costs in a terminal of 80x24, while its recording grows.

    python benchmarks/top.py [--seconds 120] [RANKSxHOURS ...]

The recordings are those of benchmarks/ranks.py, which go on at ten samples a second. The share is
CPU time over wall time, from the first screen on. It exits 1 if any is over 3% of a core.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pexpect
import psutil
from ranks import GIB, INTERVAL_S, MIB, generate

MOST_SHARE = 0.03
FLUSH_S = 0.5


def reopen(folder, length_s):
    """Make a finished recording one that has run until now. Returns when it started."""
    started_s = time.time() - length_s
    for file in folder.glob("*/manifest.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"started_unix_s": started_s}))
    for file in folder.glob("*/events-*"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text(
            "".join(x for x in lines if json.loads(x)["kind"] not in ("closed", "ended"))
        )
    return started_s


def grow(files, time_s, random):
    for file in files:
        levels = [4, 3, 24, 30] if file.parent.name.startswith("recorder") else [32]
        rows = (
            f"{moment_s:.3f},{number},{level * GIB + random.integers(64 * MIB)}\n"
            for moment_s in np.arange(time_s - FLUSH_S, time_s, INTERVAL_S)
            for number, level in enumerate(levels, 1)
        )
        with file.open("a") as samples:
            samples.writelines(rows)


def measure(folder, length_s, seconds):
    """The CPU time until the first screen, the share after it, the updates and the memory."""
    files = [file for file in folder.glob("*/samples-*") if file.stat().st_size > 100]
    started_s, random = reopen(folder, length_s), np.random.default_rng(0)
    command = ["-m", "stormlog", "top", str(folder)]
    environment = os.environ | {"TERM": "xterm-256color"}
    top = pexpect.spawn(sys.executable, command, dimensions=(24, 80), env=environment)
    process, first, updates = psutil.Process(top.pid), None, 0
    while not first or time.monotonic() < first[0] + seconds:
        grow(files, time.time() - started_s, random)
        time.sleep(FLUSH_S)
        with suppress(pexpect.TIMEOUT):
            drawn = b""
            while True:
                drawn += top.read_nonblocking(2**16, timeout=0)
        if b"still running" in drawn:
            first = first or (time.monotonic(), sum(process.cpu_times()[:2]))
            updates += 1
    share = (sum(process.cpu_times()[:2]) - first[1]) / (time.monotonic() - first[0])
    resident_bytes = process.memory_info().rss
    top.close(force=True)
    return first[1], share, updates, resident_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=["1x0.02", "1x6", "8x2", "128x0.25"])
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    print("ranks  hours  on disk  CPU to start  share  an update every  memory")
    shares = []
    for case in options.cases:
        ranks, hours = map(float, case.split("x"))
        with tempfile.TemporaryDirectory() as name:
            folder, samples = Path(name), int(hours * 3600 / INTERVAL_S)
            generate(folder, int(ranks), samples, leaking=0)
            on_disk = sum(file.stat().st_size for file in folder.glob("*/*"))
            start_s, share, updates, memory = measure(folder, samples * INTERVAL_S, options.seconds)
        shares.append(share)
        print(
            f"{ranks:5.0f} {hours:6g} {on_disk / MIB:4.0f} MiB {start_s:11.1f} s {share:6.1%}"
            f" {options.seconds / updates:14.1f} s {memory / MIB:4.0f} MiB",
            flush=True,
        )
    sys.exit(max(shares) > MOST_SHARE)


if __name__ == "__main__":
    main()
