"""Run a suite in a real pytest, and read what became of each test."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from support import write_job


class Suite(NamedTuple):
    process: subprocess.CompletedProcess
    # By name, the message of each test that did not pass, and None for one that did.
    messages: dict
    folder: Path


def run_suite(folder, source, *options, launcher=(sys.executable,)):
    write_job(folder, source, "test_suite.py")
    # Other installed plugins cost seconds. Ours is still found by its entry point.
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    own = ("-p", "stormlog", "--strict-markers", "--junitxml=results.xml", "--tb=short")
    process = subprocess.run(
        [*launcher, "-m", "pytest", *own, *options],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert (folder / "results.xml").exists(), process.stdout + process.stderr
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    messages = {c.get("name"): next((part.get("message") for part in c), None) for c in cases}
    return Suite(process, messages, folder)
