"""Time `stormlog analyze` on a 1 GB log and on a snapshot with a million trace entries.

    python benchmarks/readers.py [--scale 0.1]

Exits 1 if the snapshot takes more than 15 s of CPU time, or the log's memory grows with its size.
"""

import argparse
import json
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MIB = 2**20
MOST_SNAPSHOT_S = 15.0
MOST_GROWTH_MIB = 10.0
FRAMES_IN_STACK = 30

ERROR = (
    "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a"
    " total capacity of 40.00 GiB of which 1.00 GiB is free. Of the allocated memory 38.00 GiB is"
    " allocated by PyTorch, and 100.00 MiB is reserved by PyTorch but unallocated.\n"
)


def write_log(path, size_bytes):
    """Every line is coloured and speaks of memory, as many training logs do."""
    lines = "".join(
        f"[rank{step % 8}]: 2025-01-01 10:00:00,123 \x1b[32mINFO\x1b[0m step {step} loss"
        f" {random.random():.4f} grad_norm 1.25 max memory allocated: 31,{step % 1000:03} MiB\n"
        for step in range(10_000)
    )
    with open(path, "w") as file:
        for _ in range(int(size_bytes) // len(lines) + 1):
            file.write(lines)
        file.write(ERROR)


def write_snapshot(path, entries):
    """As PyTorch writes them: each call has a list of its own, of frames that all calls share."""
    library = [
        {"filename": f"/venv/site-packages/torch/nn/m{n}.py", "line": n, "name": "forward"}
        for n in range(FRAMES_IN_STACK - 1)
    ]
    own = [{"filename": "/job/train.py", "line": n, "name": "step"} for n in range(1, 200)]
    trace, live = [], []
    while len(trace) < entries:
        if len(live) < 2000 or random.random() < 0.5:
            live.append((len(trace) * MIB, random.randrange(1, 2048) * 512))
            actions, (address, size) = ["alloc"], live[-1]
        else:
            actions = ["free_requested", "free_completed"]
            address, size = live.pop(random.randrange(len(live)))
        frames = [*library, random.choice(own)]
        for action in actions:
            fields = {"addr": address, "size": size, "stream": 0, "time_us": len(trace) * 50}
            trace.append({"action": action, **fields, "frames": frames})
    segments = [
        {
            "device": 0,
            "address": address,
            "total_size": size,
            "allocated_size": size,
            "blocks": [{"address": address, "size": size, "state": "active_allocated"}],
        }
        for address, size in live
    ]
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": [trace]}, protocol=4))


def measure(label, write, path, amount):
    # A child's peak memory starts at its parent's, so this process must stay small.
    writer = multiprocessing.Process(target=write, args=(path, amount))
    writer.start()
    writer.join()
    command = [sys.executable, "-m", "stormlog", "analyze", str(path), "--format", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        report = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    if not report["findings"] or report["file"]["partial"]:
        sys.exit(f"{label} was not read: {report['notes']}")
    cpu_s, peak_mib = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    size_mb = path.stat().st_size / 1e6
    print(f"{label:<10}{size_mb:8,.0f} MB{cpu_s:8.1f} s of CPU{peak_mib:8,.0f} MiB at the peak")
    path.unlink()
    return cpu_s, peak_mib


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=float, default=1.0, help="Shrink or grow both inputs.")
    scale = parser.parse_args().scale
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        _, small_mib = measure("small log", write_log, path, 1e7 * scale)
        _, large_mib = measure("large log", write_log, path, 1e9 * scale)
        snapshot_s, _ = measure("snapshot", write_snapshot, path, 1e6 * scale)
    sys.exit(snapshot_s > MOST_SNAPSHOT_S or large_mib - small_mib > MOST_GROWTH_MIB)


if __name__ == "__main__":
    main()
