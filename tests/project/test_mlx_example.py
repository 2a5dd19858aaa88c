"""A third party's plugin for a framework, installed by pip, with the real MLX."""

import os
import re
import subprocess
import sys

import pytest

from support import ROOT

EXAMPLE = ROOT / "examples" / "stormlog-mlx"


def test_it_uses_only_the_public_interface():
    source = (EXAMPLE / "src" / "stormlog_mlx.py").read_text()
    assert re.findall(r"(?:from|import) (stormlog[\w.]*)", source) == ["stormlog.plugin"]


def test_its_own_tests_pass(tmp_path):
    pytest.importorskip("mlx")
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", EXAMPLE]
    for arguments in (install, ["pytest", "-p", "no:cacheprovider", EXAMPLE]):
        process = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert process.returncode == 0, process.stdout + process.stderr
