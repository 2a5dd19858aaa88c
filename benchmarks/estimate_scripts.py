"""Hold `stormlog estimate` against real runs of the unedited training scripts. Linux only.

    python benchmarks/estimate_scripts.py [cpu] [cuda] [--case NAME]

On the CPU, the real figure is how far a second run raises the process's resident memory, and ranks
talk over Gloo. For CUDA it comes from PyTorch's allocator on the simulated GPU, where the job is
also run with no more memory than the estimate's least, and with 3% less than that.
"""

import argparse
import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from estimates import MIB, peak_of

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

# The script and its options, the number of ranks, and the batch sizes.
CASES = {
    "plain": (["plain.py"], 1, (16, 48)),
    "Trainer": (["with_trainer.py"], 1, (24, 64)),
    "Lightning": (["with_lightning.py"], 1, (16, 48)),
    "DDP": (["with_ranks.py", "--strategy", "ddp"], 2, (8, 32)),
    "FSDP2": (["with_ranks.py", "--strategy", "fsdp"], 2, (8, 32)),
}
# DDP's reducer reads values back from the GPU, and the simulated one has none.
NOT_SIMULATED = {"DDP"}


def command(case, batch_size):
    script, *options = CASES[case][0]
    return [str(HERE / "training_scripts" / script), *options, "--batch-size", str(batch_size)]


def run_here(case, batch_size):
    sys.argv = command(case, batch_size)
    runpy.run_path(sys.argv[0], run_name="__main__")
    gc.collect()


def on_cpu(case, batch_size, rank):
    from torch import distributed

    if (ranks := CASES[case][1]) > 1:
        store = distributed.FileStore("ranks", ranks)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    # The first run loads code and starts threads, which are no part of the estimate.
    run_here(case, 1)
    return peak_of(lambda: run_here(case, batch_size))


def on_cuda(case, batch_size, limit_bytes):
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if (ranks := CASES[case][1]) > 1:
        os.environ["LOCAL_RANK"] = "0"
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    if case == "Trainer":
        from accelerate import Accelerator

        # For one process it pads nothing, but it would read each size from the GPU as zero.
        Accelerator.pad_across_processes = lambda _, tensor, *__, **___: tensor
    if limit_bytes:
        torch.cuda.set_per_process_memory_fraction((limit_bytes + 1) / torch.cuda.mem_get_info()[1])
    try:
        run_here(case, batch_size)
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def in_children(folder, variables, *calls):
    """Make the calls at once, each in a new process, and return the result of the first."""
    children = []
    for index, call in enumerate(calls):
        code = (
            f"import sys; sys.path.insert(0, {str(HERE)!r})\n"
            "import json, pathlib, estimate_scripts\n"
            f"pathlib.Path('result{index}').write_text(json.dumps(estimate_scripts.{call}))"
        )
        with open(Path(folder, f"log{index}"), "w") as log:
            options = {"cwd": folder, "env": os.environ | variables, "stdout": log, "stderr": log}
            children.append(subprocess.Popen([sys.executable, "-c", code], **options))
    for index, code in enumerate([child.wait() for child in children]):
        if code:
            raise RuntimeError(f"{calls[index]} failed:\n{Path(folder, f'log{index}').read_text()}")
    return json.loads(Path(folder, "result0").read_text())


def estimate(folder, case, batch_size, device):
    ranks = ["--ranks", str(CASES[case][1])] if CASES[case][1] > 1 else []
    options = ["--device", device, "--format", "json", *ranks, *command(case, batch_size)]
    child = subprocess.run(
        [sys.executable, "-m", "stormlog", "estimate", *options],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode:
        raise RuntimeError(f"The estimate of {case} failed:\n{child.stderr}")
    return json.loads(child.stdout)


def versus(estimated, measured):
    return f"{estimated / MIB:,.0f} | {measured / MIB:,.0f} | {estimated / measured - 1:+.1%}"


def cpu_row(folder, case, batch_size):
    # With a fixed threshold, glibc returns each freed array to the system at once.
    variables = {"MALLOC_MMAP_THRESHOLD_": "65536", "GLOO_SOCKET_IFNAME": "lo"}
    calls = (f"on_cpu({case!r}, {batch_size}, {rank})" for rank in range(CASES[case][1]))
    estimated = estimate(folder, case, batch_size, "cpu")["peak_bytes"]
    return versus(estimated, in_children(folder, variables, *calls))


def cuda_row(folder, case, batch_size):
    import simulated_gpu

    def measure(limit_bytes):
        call = f"on_cuda({case!r}, {batch_size}, {limit_bytes})"
        return in_children(folder, simulated_gpu.environment(folder), call)

    estimated, (allocated, reserved) = estimate(folder, case, batch_size, "cuda"), measure(None)
    least = estimated["least_reserved_bytes"]
    outcomes = ("runs" if measure(int(least * share)) else "fails" for share in (1, 0.97))
    figures = (
        versus(estimated["peak_bytes"], allocated),
        versus(estimated["reserved_bytes"], reserved),
    )
    return " | ".join([*figures, f"{least / MIB:,.0f}", *outcomes])


TABLES = {
    "cpu": (cpu_row, ["Estimated, MiB", "Measured, MiB", "Error"]),
    "cuda": (
        cuda_row,
        [
            *("Tensors, MiB", "Allocated, MiB", "Error", "Reserved, MiB", "Measured, MiB", "Error"),
            *("Least, MiB", "With that", "With 3% less"),
        ],
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("devices", nargs="*", help="cpu or cuda. Default: both")
    parser.add_argument("--case", action="append", choices=CASES, help="Can be repeated.")
    options = parser.parse_args()
    if unknown := set(options.devices) - set(TABLES):
        parser.error(f"unknown device: {', '.join(unknown)}")
    for device in options.devices or TABLES:
        row, titles = TABLES[device]
        print(f"\n| {device} | Batch | {' | '.join(titles)} |\n|---|--:|{'--:|' * len(titles)}")
        for case in options.case or CASES:
            for batch_size in () if device == "cuda" and case in NOT_SIMULATED else CASES[case][2]:
                with tempfile.TemporaryDirectory() as folder:
                    print(
                        f"| {case} | {batch_size} | {row(folder, case, batch_size)} |", flush=True
                    )


if __name__ == "__main__":
    main()
