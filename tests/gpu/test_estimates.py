"""PyTorch's estimates against `max_memory_allocated` on a real CUDA GPU."""

import runpy
import shutil
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.gpu

# Large enough that the workspaces of cuBLAS and cuDNN, which are left out, are a small share.
BATCH_SIZES = {"mlp": (16384, 32768, 65536), "convnet": (256, 384, 512), "distilgpt2": (1, 4, 8)}


@pytest.fixture(scope="module")
def in_child():
    probe = "import sys, torch, transformers; sys.exit(not torch.cuda.is_available())"
    if not shutil.which("nvidia-smi") or subprocess.call([sys.executable, "-c", probe]):
        pytest.skip("PyTorch has no CUDA device here, or Transformers is not installed")
    return runpy.run_path(str(ROOT / "benchmarks/estimates.py"))["in_child"]


@pytest.mark.parametrize(
    ("case", "batch_size"), [(case, size) for case in BATCH_SIZES for size in BATCH_SIZES[case]]
)
def test_the_estimate_is_within_a_tenth_of_the_real_peak(in_child, case, batch_size):
    (estimated,), _, _ = in_child("torch", "estimate", (case, batch_size, "cuda"))
    (measured,), _, _ = in_child("torch", "measure", (case, batch_size, "cuda"))
    assert estimated == pytest.approx(measured, rel=0.1)
