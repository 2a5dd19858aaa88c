"""Save what this machine's driver and frameworks answer, for test_answers.py to read anywhere.

    python -m gpu.answers FOLDER

Each framework fills the first GPU under `stormlog run`, which leaves a recording, a log with the
real error, and the framework's own figures. The machine's name is replaced throughout.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pynvml
from gpu.devices import finds_a_gpu, is_real

from support import cli, write_job

_FILL = """
import json, os, sys
from gpu.answers import of_the_driver
from gpu.waiting import await_readings
{}
kept = [block(2**30)]
await_readings()
try:
    while True:
        kept.append(block(2**32))
finally:
    await_readings()
    print(json.dumps({{"pid": os.getpid(), "driver": of_the_driver(), **figures()}}, default=str))
"""
_TORCH = """
import torch
from stormlog.torch import _locks
def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")
staging = torch.empty(2**25, pin_memory=True)
def figures():
    native = torch.cuda.get_allocator_backend() == "native"
    return {
        "version": torch.__version__,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "properties": torch.cuda.get_device_properties(0),
        "memory_stats": torch.cuda.memory_stats_as_nested_dict(0),
        "host_memory_stats": getattr(torch.cuda, "host_memory_stats", dict)(),
        "lock_is_found": bool(_locks._lock_states(torch)) if native else None,
    }
"""
_JAX = """
import jax
def block(size):
    return jax.numpy.ones(size // 4).block_until_ready()
def figures():
    stats = jax.local_devices()[0].memory_stats()
    return {"version": jax.__version__, "peak_bytes": stats["peak_bytes_in_use"], "stats": stats}
"""
JOBS = {
    "torch": (_TORCH, {}),
    "torch-expandable": (_TORCH, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "torch-async": (_TORCH, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "jax": (_JAX, {}),
    "jax-async": (_JAX, {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}),
}
_SMI = {
    "nvidia-smi.txt": [],
    "nvidia-smi.csv": ["--query-gpu=timestamp,index,memory.used,memory.total", "--format=csv"],
}


def of_the_driver():
    """NVML's answers for the first GPU, with the error in place of any that it refuses."""

    def ask(function, *arguments, **options):
        try:
            answer = function(pynvml.nvmlDeviceGetHandleByIndex(0), *arguments, **options)
        except pynvml.NVMLError as error:
            return {"error": str(error)}
        if fields := getattr(answer, "_fields_", None):
            return {name: getattr(answer, name) for name, _ in fields}
        return list(map(vars, answer)) if isinstance(answer, list) else answer

    pynvml.nvmlInit()
    return {
        "name": ask(pynvml.nvmlDeviceGetName),
        "memory": ask(pynvml.nvmlDeviceGetMemoryInfo),
        "memory_v2": ask(pynvml.nvmlDeviceGetMemoryInfo, version=pynvml.nvmlMemory_v2),
        "processes": ask(pynvml.nvmlDeviceGetComputeRunningProcesses),
        "status": Path("/proc/self/status").read_text().splitlines(),
    }


def save_job(name, folder, variables):
    source, settings = JOBS[name]
    with tempfile.TemporaryDirectory() as work:
        write_job(work, _FILL.format(source))
        run = cli("run", "-o", "recording", "job.py", cwd=work, env=variables | settings)
        shutil.copytree(Path(work, "recording"), folder / "recording")
    # Stormlog's summary quotes no error, but a reader of the log should not depend on that.
    (folder / "job.log").write_text(run.stderr.rpartition("\nStormlog: ")[0] or run.stderr)
    (folder / "figures.json").write_text(run.stdout)
    _rename_the_host(folder)


def _rename_the_host(folder):
    host = socket.gethostname()
    for path in list(folder.glob("recording/*-*/")):
        path.rename(path.with_name(path.name.replace(f"-{host}-", "-node1-")))
    for path in folder.glob("recording/**/*.json*"):
        text = path.read_text().replace(f'"{host}"', '"node1"')
        path.write_text(text.replace(f"-{host}-", "-node1-"))


def save(folder):
    folder.mkdir(parents=True)
    system = os.uname()
    about = {"is_real": is_real({}), "kernel": system.release, "processor": system.machine}
    (folder / "machine.json").write_text(json.dumps(about | {"driver": of_the_driver()}, indent=1))
    for name, arguments in _SMI.items():
        with suppress(FileNotFoundError):
            (folder / name).write_bytes(subprocess.check_output(["nvidia-smi", *arguments]))
    for name in JOBS:
        if finds_a_gpu(name.partition("-")[0]):
            save_job(name, folder / name, {})
            print(f"Saved {name}", flush=True)


if __name__ == "__main__":
    save(Path(sys.argv[1]).resolve())
