"""Give each test of this folder a real GPU if there is one, and otherwise a simulated one."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
import simulated_gpu

from support import LONG, ROOT

_PROBES = {
    "torch": "import torch; torch.zeros(1, device='cuda')",
    "jax": "import jax; jax.devices('cuda')",
    "tensorflow": "import tensorflow as tf; tf.config.list_physical_devices('GPU')[0]",
}


def _succeeds(*command):
    return not subprocess.run(command, capture_output=True, check=False).returncode


@functools.cache
def _has_a_driver():
    return bool(shutil.which("nvidia-smi")) and _succeeds("nvidia-smi", "-L")


@functools.cache
def finds_a_gpu(framework):
    """As this process is set up, which in a rehearsal is beside a simulated one."""
    if not (_has_a_driver() or "FAKE_NVML" in os.environ):
        return False
    # Asked in a child, so that this process holds none of the GPU.
    return framework is None or _succeeds(sys.executable, "-c", _PROBES[framework])


long_if_simulated = pytest.mark.skipif(
    not (LONG or finds_a_gpu(None)),
    reason="needs a real GPU or STORMLOG_LONG_TESTS=1: cheaper tests simulate the same",
)


def is_real(variables):
    return "FAKE_NVML" not in {*os.environ, *variables}


def require(framework, why=None):
    """Skip unless the framework, or with None the driver, has real hardware."""
    if not (is_real({}) and finds_a_gpu(framework)):
        pytest.skip(f"needs a real GPU: {why or f'{framework} is not simulated'}")


def gpu_for(framework, folder, gpus=1):
    """The variables for a job that uses the framework, or with None only the driver."""
    if framework in ("torch", None) and not finds_a_gpu(framework):
        return simulated_gpu.environment(folder, gpus=gpus)
    if framework not in ("torch", None):
        require(framework)
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")])
    return {"PYTHONPATH": os.pathsep.join(paths)}
