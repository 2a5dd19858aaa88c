"""JAX's estimates against the allocator's own peak, on a real CUDA GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from gpu.devices import require

from support import ROOT

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def cuda():
    if not find_spec("optax"):
        pytest.skip("the models need optax")
    require("jax")


@pytest.mark.parametrize("case", [("mlp", 1024), ("convnet", 32), ("transformer", 4)], ids=str)
def test_the_estimate_is_within_a_tenth_of_the_real_peak(case):
    # A process for each, since the allocator's peak cannot be reset.
    code = f"import estimates_jax as cases; print(cases.measure{case}, cases.estimate{case})"
    # Autotuning allocates while it compiles, which would set that peak.
    environment = os.environ | {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, "-c", code]
    printed = subprocess.check_output(command, cwd=ROOT / "benchmarks", env=environment, text=True)
    measured, estimated = map(int, printed.split()[-2:])
    assert estimated == pytest.approx(measured, rel=0.1)
