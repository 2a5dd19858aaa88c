import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import attrs
import pytest
import simulated_gpu

import stormlog
from support import ROOT, write_job

# Importing PyTorch takes seconds, so it is done once, and each job runs in a fork.
_SERVER = """
import os, runpy, sys, traceback
import torch, torch._dynamo, stormlog

for line in sys.stdin:
    if not (pid := os.fork()):
        os.chdir(line.strip())
        for descriptor in (1, 2):
            os.dup2(os.open(f"output-{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
        code = 0
        try:
            runpy.run_path(os.path.abspath("job.py"), run_name="__main__")
        except BaseException:
            code = 1
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(code)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
_HEADER = """
import functools, os, stormlog, torch
from stormlog_torch.hardware import *
record = functools.partial(stormlog.record, "recording", interval_s=0.01, disable="cuda")
"""
_CUDA_HEADER = """
os.environ["FAKE_NVML"] = os.path.abspath("machine")
def take(mib, device=0):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=f"cuda:{device}")
"""


@attrs.frozen
class Recorded:
    output: str
    recording: stormlog.Recording
    report: stormlog.Report

    @property
    def accelerators(self):
        return {use.name: use for use in self.report.devices if use.name != "host"}

    def roles_with(self, series):
        return sorted(timeline.process.role for timeline in self.recording.timelines(series))

    def series_on(self, device):
        return {t.series.name: t.last for t in self.recording.timelines(device=device)}

    @property
    def notes(self):
        """Those that are not about this machine's host."""
        host = ("C heap", "total of the job's processes")
        return [note for note in self.report.notes if not any(mark in note for mark in host)]


@contextmanager
def _server(variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", _SERVER]
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as server:
        yield server


def _run(server, folder, source):
    write_job(folder, source)
    print(folder, file=server.stdin, flush=True)
    code = server.stdout.readline().strip()
    errors = (folder / "output-2").read_text()
    assert (code, errors) == ("0", ""), errors
    recording = stormlog.load(folder / "recording")
    return Recorded((folder / "output-1").read_text(), recording, stormlog.analyze(recording))


@pytest.fixture(scope="session")
def torch_server():
    with _server({"PYTHONPATH": str(ROOT / "tests")}) as server:
        yield server


@pytest.fixture(scope="session")
def cuda_server(tmp_path_factory):
    with _server(simulated_gpu.environment(tmp_path_factory.mktemp("server"))) as server:
        yield server


@pytest.fixture
def torch_job(torch_server, tmp_path):
    """Run a job that has a `with record():` in it, and that must write no error or warning."""
    return lambda source: _run(torch_server, tmp_path, _HEADER + textwrap.dedent(source))


@pytest.fixture
def cuda_job(cuda_server, tmp_path):
    """As `torch_job`, with the CUDA build and simulated GPUs. `take(mib, device)` allocates."""

    def run(source, gpus=1):
        simulated_gpu.machine(tmp_path, gpus)
        return _run(cuda_server, tmp_path, _HEADER + _CUDA_HEADER + textwrap.dedent(source))

    return run
