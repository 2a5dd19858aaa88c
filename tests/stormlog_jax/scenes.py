"""Starting JAX or TensorFlow takes seconds, so one job plays many scenes, each recorded apart."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import attrs

import stormlog
from stormlog._model.events import PluginFault
from stormlog.plugin import Compilation
from support import write_job

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
# For a job that uses TensorFlow alone.
JAX_AND_SCIPY = ("jax", "scipy")
UUID = "abababab-abab-abab-abab-ababababab0"
_HEADER = """
import functools, gc, os, sys, time, weakref
# A framework imports these if it can, which takes longer than most scenes.
sys.modules.update(dict.fromkeys({unneeded}))
import numpy as np
import stormlog
scene = functools.partial(stormlog.record, interval_s=0.05, disable=("cuda", "escalation"))
"""


@attrs.frozen
class Scenes:
    script: Path
    output: str

    def recording(self, scene):
        recording = stormlog.load(self.script.with_name(scene))
        assert recording.events(PluginFault) == []
        return recording

    def compilations(self, scene):
        return self.recording(scene).events(Compilation)

    def report(self, scene):
        return stormlog.analyze(self.recording(scene))

    def recompilations(self, scene):
        """Those that raise an alarm."""
        findings = self.report(scene).findings
        return [f for f in findings if f.kind == "recompilation" and f.severity != "low"]

    def printed(self, label):
        lines = (line.partition(" ") for line in self.output.splitlines())
        (text,) = [text for first, _, text in lines if first == label]
        return text

    def line_of(self, text):
        lines = self.script.read_text().splitlines()
        (number,) = [number for number, line in enumerate(lines, 1) if text in line]
        return number


def cuda_driver(folder):
    """A line that loads a stand-in for the CUDA driver, as a framework with a GPU would."""
    source, library = Path(__file__).with_name("libcuda.c"), folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    return f"import ctypes; ctypes.CDLL({str(library)!r})\n"


def play(folder, source, without=(), **environment):
    """Run a job that has `with scene(NAME):` blocks in it."""
    header = _HEADER.format(unneeded=["IPython", "matplotlib", "pandas", *without])
    script = write_job(folder, header + textwrap.dedent(source))
    process = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=os.environ | ON_THE_CPU | environment,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return Scenes(script, process.stdout)
