"""PyTorch's real CUDA build on a machine with no GPU. README.md says what is simulated."""

import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from simulated_gpu import libraries

MIB = 2**20
TOTAL, RESERVE, CONTEXT = 81_559 * MIB, 480 * MIB, 520 * MIB
TORCH = "2.11.0"
# scripts/environment.sh puts each build of PyTorch in a folder named for its version.
BUILDS = Path(sys.prefix, "simulated-gpu")


def is_installed(torch=TORCH):
    return (BUILDS / torch / "site-packages" / "torch").is_dir()


def machine(folder, gpus=1):
    """The variables that give a process these empty GPUs, whose state is kept in `folder`."""
    path = Path(folder, "machine")
    path.write_text("".join(f"gpu {id} {TOTAL} {RESERVE} 0 0 0 0\n" for id in range(gpus)))
    return {"FAKE_NVML": str(path)}


def environment(folder, *, torch=TORCH, gpus=1):
    """The variables with which this Python imports that CUDA build, and finds a `machine`."""
    if not is_installed(torch):
        pytest.skip(f"the CUDA build of PyTorch {torch} is not installed")
    packages = BUILDS / torch / "site-packages"
    return machine(folder, gpus) | {
        "PYTHONPATH": os.pathsep.join([str(packages), str(libraries.SOURCES.parent)]),
        "LD_LIBRARY_PATH": str(_libraries(packages)),
        # cuBLASLt would have to find an algorithm.
        "DISABLE_ADDMM_CUDA_LT": "1",
    }


def _libraries(packages):
    sources = [*sorted(libraries.SOURCES.glob("*.c")), Path(libraries.__file__)]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    folder = packages.with_name(f"libraries-{digest[:12]}")
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=packages.parent))
        libraries.build(packages / "torch", draft)
        # Another of pytest's workers may have been quicker.
        with suppress(OSError):
            draft.rename(folder)
        shutil.rmtree(draft, ignore_errors=True)
    return folder
