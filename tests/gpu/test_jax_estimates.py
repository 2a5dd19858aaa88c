"""JAX's estimates against the allocator's own peak, on a real CUDA GPU."""

import runpy
import shutil
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.gpu

BATCH_SIZES = {"mlp": (256, 1024, 4096), "convnet": (8, 32, 64), "transformer": (2, 4, 8)}


@pytest.fixture(scope="module")
def in_child():
    probe = [sys.executable, "-c", "import jax; jax.devices('cuda')"]
    if not shutil.which("nvidia-smi") or subprocess.run(probe, check=False).returncode:
        pytest.skip("JAX has no CUDA device here")
    with pytest.MonkeyPatch.context() as patch:
        # Autotuning allocates while it compiles, which would set the allocator's peak.
        patch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=0")
        yield runpy.run_path(str(ROOT / "benchmarks" / "estimates.py"))["in_child"]


@pytest.mark.parametrize(
    ("case", "batch_size"), [(case, size) for case, sizes in BATCH_SIZES.items() for size in sizes]
)
def test_the_estimate_is_within_a_tenth_of_the_real_peak(in_child, case, batch_size):
    (estimated,), *_ = in_child("jax", "estimate", (case, batch_size))
    (measured,), *_ = in_child("jax", "measure", (case, batch_size))
    assert estimated == pytest.approx(measured, rel=0.1)
