"""Run a command beside empty simulated GPUs."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import simulated_gpu

parser = argparse.ArgumentParser(prog="python tests/simulated_gpu", description=__doc__)
parser.add_argument("--torch", default=simulated_gpu.TORCH, metavar="VERSION")
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("command", nargs=argparse.PARSER)
options = parser.parse_args()
if not simulated_gpu.is_installed(options.torch):
    parser.error(f"{simulated_gpu.BUILDS} has no PyTorch {options.torch}. See README.md.")
with tempfile.TemporaryDirectory() as folder:
    variables = simulated_gpu.environment(folder, torch=options.torch, gpus=options.gpus)
    sys.exit(subprocess.call(options.command, env=os.environ | variables))
