import os
import subprocess
import sys
import textwrap

import attrs
import pytest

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


@attrs.frozen
class Recorded:
    output: str
    recording: stormlog.Recording
    report: stormlog.Report

    @property
    def accelerators(self):
        return {use.name: use for use in self.report.devices if use.name != "host"}

    @property
    def notes(self):
        """Those that are not about this machine's host."""
        host = ("C heap", "total of the job's processes")
        return [note for note in self.report.notes if not any(mark in note for mark in host)]


@pytest.fixture(scope="session")
def torch_server():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", _SERVER], env=environment, text=True, **pipes
    ) as server:
        yield server


@pytest.fixture
def torch_job(torch_server, tmp_path):
    """Run a job that has a `with record():` in it, and that must write no error or warning."""

    def run(source):
        write_job(tmp_path, _HEADER + textwrap.dedent(source))
        print(tmp_path, file=torch_server.stdin, flush=True)
        code = torch_server.stdout.readline().strip()
        assert (code, (tmp_path / "output-2").read_text()) == ("0", "")
        recording = stormlog.load(tmp_path / "recording")
        return Recorded((tmp_path / "output-1").read_text(), recording, stormlog.analyze(recording))

    return run
