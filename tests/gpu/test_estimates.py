"""PyTorch's estimates against `max_memory_allocated` on a CUDA GPU, real or simulated."""

import json
import os
import subprocess
import sys

import pytest
from gpu.devices import gpu_for, require

from support import ROOT

pytestmark = pytest.mark.gpu

# Large enough that the workspaces of cuBLAS and cuDNN, which are left out, are a small share.
BATCH_SIZES = {"mlp": (16384, 65536), "convnet": (256, 512), "small_gpt2": (4, 8)}
COMPARE = """
import gc, json, sys, torch, estimates_torch as cases
def measure(size):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return cases.measure(case, size, "cuda")
case, sizes = json.loads(sys.argv[1])
print(json.dumps([[cases.estimate(case, size, "cuda"), measure(size)] for size in sizes]))
"""


@pytest.mark.parametrize("case", BATCH_SIZES)
def test_the_estimate_is_within_a_tenth_of_the_real_peak(case, tmp_path):
    if case != "mlp":
        require("torch", "the kernels' own choice of algorithm decides the peak")
    command = [sys.executable, "-c", COMPARE, json.dumps([case, BATCH_SIZES[case]])]
    environment = os.environ | gpu_for("torch", tmp_path)
    printed = subprocess.check_output(command, cwd=ROOT / "benchmarks", env=environment, text=True)
    estimated, measured = zip(*json.loads(printed.splitlines()[-1]), strict=True)
    assert estimated == pytest.approx(measured, rel=0.1)
