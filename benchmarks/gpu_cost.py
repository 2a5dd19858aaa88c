"""What `stormlog run` costs a PyTorch job on a CUDA GPU.

    python benchmarks/gpu_cost.py [--seconds 2] [--pairs 3]

Each job trains for that long, with and without Stormlog in turn. The small model is bound by
Python, which is where a sample costs most. A second thread notes the longest that it was held up,
also while the job empties its cache with work queued on the device.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median


def longest_pause_s(work):
    pauses, is_done = [0.0], threading.Event()

    def tick():
        last_s = time.perf_counter()
        while not is_done.wait(0.002):
            pauses.append(time.perf_counter() - last_s)
            last_s = time.perf_counter()

    (ticking := threading.Thread(target=tick)).start()
    work()
    is_done.set()
    ticking.join()
    return max(pauses)


def job(seconds):
    import torch

    def step_ms(width, tokens):
        layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, device="cuda")
        model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        optimizer = torch.optim.AdamW(model.parameters())
        batch = torch.randn(tokens, 8, width, device="cuda")

        def train(for_s):
            steps, started_s = 0, time.perf_counter()
            while (spent_s := time.perf_counter() - started_s) < for_s:
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                torch.cuda.synchronize()
                steps += 1
            return 1000 * spent_s / steps

        train(seconds / 3)
        return train(seconds)

    def empty_the_cache():
        torch.cuda._sleep(2 * 10**9)
        torch.cuda.empty_cache()

    figures = {"Step of a small model": step_ms(64, 16), "Step of a large one": step_ms(1024, 512)}
    figures["Longest pause while freeing"] = 1000 * longest_pause_s(empty_the_cache)
    print(json.dumps([torch.cuda.get_device_name(), figures]))


def compare(seconds, pairs):
    script = [str(Path(__file__).resolve()), "--job", "--seconds", str(seconds)]
    runs = {"bare": [], "recorded": []}
    for _ in range(pairs):
        for name, start in zip(runs, ([], ["-m", "stormlog", "run"]), strict=True):
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, *start, *script]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            device, figures = json.loads(done.stdout)
            runs[name].append(figures)
            print(name, figures, file=sys.stderr, flush=True)
    if "FAKE_NVML" in os.environ:
        print("This is a rehearsal on the simulated GPU. None of these figures is a GPU's.")
    print(f"| {device}, in ms: median (range) | Bare | With Stormlog |\n|---|--:|--:|")
    for row in figures:
        columns = ([run[row] for run in each] for each in runs.values())
        cells = (f"{median(c):.2f} ({min(c):.2f} to {max(c):.2f})" for c in columns)
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job(options.seconds)
    else:
        compare(options.seconds, options.pairs)
