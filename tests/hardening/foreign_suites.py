"""Run other projects' test suites with and without Stormlog, and compare each test's outcome.

From the folder `tests`, with the three frameworks installed:

    python -m hardening.foreign_suites FOLDER [torch] [jax] [tensorflow]

The suites are installed into FOLDER, and the recordings are left there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from support import STORMLOG

# What to install without its requirements, and the modules that hold the tests.
SUITES = {
    "torch": (["einops==0.8.2"], ["einops.tests"]),
    "jax": (
        ["optax==0.2.9", "chex", "toolz", "absl-py"],
        [f"optax.{name}" for name in ("schedules", "tree_utils", "losses._regression_test")],
    ),
    "tensorflow": (
        ["dm-sonnet==2.0.2", "dm-tree", "tabulate"],
        [f"sonnet.src.{name}_test" for name in ("base", "batch_norm", "conv", "linear", "utils")],
    ),
}


def _outcomes(launcher, modules, folder, environment):
    report = Path(folder, "outcomes.xml")
    report.unlink(missing_ok=True)
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", f"--junitxml={report}", "--pyargs"]
    process = subprocess.run(
        [*launcher, "-m", "pytest", *options, *modules],
        cwd=folder,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment},
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert report.exists(), process.stdout + process.stderr
    outcomes = {
        f"{case.get('classname')}.{case.get('name')}": next((p.tag for p in case), "passed")
        for case in ElementTree.parse(report).iter("testcase")
    }
    return process.returncode, outcomes


def both_ways(modules, folder, environment):
    """The exit code and each test's outcome, bare and then watched. It records in `folder`."""
    launchers = [sys.executable], [STORMLOG, "run", "-o", "recording"]
    return [_outcomes(launcher, modules, folder, environment) for launcher in launchers]


def _agrees(framework, folder):
    packages, modules = SUITES[framework]
    target = folder / framework
    if not target.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", target, *packages]
        subprocess.run([sys.executable, "-m", *install], check=True)
    environment = {"PYTHONPATH": str(target), "EINOPS_TEST_BACKENDS": "numpy,torch"}
    place = tempfile.mkdtemp(prefix=f"{framework}-", dir=folder)
    (bare_code, bare), (code, watched) = both_ways(modules, place, environment)
    print(f"{packages[0]}, in {place}")
    print(f"  bare:    exit code {bare_code}, {dict(Counter(bare.values()))}")
    print(f"  watched: exit code {code}, {dict(Counter(watched.values()))}", flush=True)
    for name in sorted(bare.keys() | watched.keys()):
        if bare.get(name) != watched.get(name):
            print(f"  {name}: {bare.get(name)} -> {watched.get(name)}")
    return (bare_code, bare) == (code, watched) and "passed" in bare.values()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("frameworks", nargs="*", default=list(SUITES))
    given = parser.parse_args()
    agreed = [_agrees(framework, given.folder) for framework in given.frameworks]
    sys.exit(not all(agreed))
