"""Jobs that depend on prompt finalization, beside back-to-back censuses."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from long_tests import long_case

from support import LONG, ROOT


@pytest.mark.parametrize("options", [[], long_case(["--torch"])], ids=["plain", "torch"])
def test_output_and_exit_code_are_those_of_the_bare_job(options):
    if options and not find_spec("torch"):
        pytest.skip("torch is not installed")
    runs = 200 if LONG else 2
    command = [sys.executable, "-m", "hardening.census_stress", str(runs), *options]
    process = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert process.stdout + process.stderr == f"{runs} of {runs} runs were clean.\n"
