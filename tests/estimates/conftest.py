import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def outcomes_of(tmp_path_factory):
    """Importing a framework takes seconds, so one script works out what a whole file checks."""

    def run(script):
        folder = tmp_path_factory.mktemp("outcomes")
        child = subprocess.run(
            [sys.executable, Path(__file__).with_name(script)],
            cwd=folder,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_THRESHOLD_": "65536"},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert child.returncode == 0, child.stderr
        return json.loads(child.stdout.splitlines()[-1])

    return run
