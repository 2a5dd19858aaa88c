import os
import signal
import subprocess
import threading
from contextlib import suppress

import pytest

from support import write_job


@pytest.fixture
def start(tmp_path):
    """Start a command in a process group of its own, which ends with the test."""
    started = []

    def end_all():
        for process in started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    # Tests block on these processes' output, and must fail rather than wait for ever.
    watchdog = threading.Timer(60, end_all)
    watchdog.start()

    def start(*command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=tmp_path,
            text=True,
            start_new_session=True,
            **pipes | options,
        )
        started.append(process)
        return process

    yield start
    watchdog.cancel()
    end_all()
    for process in started:
        with suppress(BrokenPipeError), process:
            pass


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a distribution, with a plugin if there is source, for the commands that tests run."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))

    def install(name, source=None, *, plugin=None):
        info = site / f"{name.replace('-', '_')}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
        if source is not None:
            (info / "entry_points.txt").write_text(f"[stormlog]\n{plugin or name} = {name}_hooks\n")
            path = write_job(site, source, f"{name}_hooks.py")
            path.write_text(
                f"import os, sys, time\nfrom stormlog.plugin import *\n{path.read_text()}"
            )

    return install
