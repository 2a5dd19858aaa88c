import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import simulated_gpu

from stormlog._census import roots
from support import ROOT, write_job

# Started last, one of these would leave the other workers idle for minutes. Those of the census
# copy their worker, which is smallest at the start.
LONGEST_FILES = (
    "tests/project/test_examples.py",
    "tests/census/test_holders.py",
    "tests/census/test_copy.py",
    "tests/census/test_harmless.py",
    "tests/capture/test_cases.py",
    "tests/project/test_install.py",
    "tests/profilers/files/test_commands.py",
    "tests/hardening/",
    "tests/capture/test_flight.py",
    "tests/integrations/callbacks/",
    "tests/stormlog_torch/test_estimate_command.py",
    "tests/stormlog_jax/",
    "tests/stormlog_torch/test_steps.py",
    "tests/stormlog_torch/test_compilations.py",
    "tests/stormlog_tf/test_keras.py",
    "tests/stormlog_tf/test_traces.py",
    "tests/stormlog_torch/test_remedies.py",
    "tests/stormlog_torch/test_estimates.py",
    "tests/stormlog_tf/test_estimates.py",
    "tests/stormlog_torch/test_cuda.py",
    "tests/gpu/",
    "tests/stormlog_torch/test_history.py",
)
# What `--quick` runs: these folders and files, less the slow ones among them.
QUICK = [
    "analysis",
    "base",
    "readers",
    "reports",
    "storage",
    "profilers/files",
    "census/test_holders.py",
    "cli/test_runs.py",
    "cli/test_settings.py",
    "cli/test_users_text.py",
    "hardening/test_format_1.py",
    "plugins/test_export.py",
    "plugins/test_kit.py",
    "plugins/test_testing.py",
    "process/test_levels.py",
    "profilers/classes/test_trackers.py",
    "project/test_packaging.py",
]
SLOW = [
    "analysis/diff/test_changes.py",
    "analysis/ledger/test_stand_ins.py",
    "analysis/ranks/test_frameworks.py",
    "analysis/ranks/test_torchrun.py",
    "analysis/test_ending.py",
    "analysis/test_passes.py",
    "profilers/files/test_commands.py",
    "profilers/files/test_upgrade.py",
    "reports/test_browser.py",
    "reports/test_commands.py",
    "readers/test_diagnose.py",
    "storage/test_cap.py",
    "storage/test_one_folder.py",
    "storage/test_submitted.py",
]
_RUNNER = ("_pytest.", "pluggy.", "xdist.", "execnet.", __name__)


@pytest.fixture(scope="session", autouse=True)
def signals_as_in_a_terminal():
    """A shell's `&` and nohup leave signals ignored, and the tests' jobs would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no framework, and few processes")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.name.startswith("test_"):
        name = collection_path.relative_to(ROOT / "tests").as_posix()
        if name in SLOW or not name.startswith(tuple(QUICK)):
            return True
    return None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(name) for name in LONGEST_FILES])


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


@pytest.fixture
def simulated(tmp_path):
    """The variables that give a job PyTorch's CUDA build and an empty simulated GPU."""
    return simulated_gpu.environment(tmp_path)


@pytest.fixture(scope="module")
def outcomes_of(tmp_path_factory, request):
    """Importing a framework takes seconds, so one script works out what a whole file checks."""

    def run(script, **env):
        folder = tmp_path_factory.mktemp("outcomes")
        child = subprocess.run(
            [sys.executable, request.path.with_name(script)],
            cwd=folder,
            env={
                **os.environ,
                "CUDA_VISIBLE_DEVICES": "",
                "MALLOC_MMAP_THRESHOLD_": "65536",
                **env,
            },
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert child.returncode == 0, child.stderr
        return json.loads(child.stdout.splitlines()[-1])

    return run


@pytest.fixture
def without_the_other_tests(monkeypatch, request):
    """To walk the whole suite would take each census in this process most of a second."""
    running, is_users, own = roots.running_frames, roots.Roots._is_users, request.module.__name__

    def is_the_tests(frame):
        return not str(frame.f_globals.get("__name__")).startswith(_RUNNER)

    def is_wanted(self, name):
        return (name == own or not name.startswith("tests.")) and is_users(self, name)

    monkeypatch.setattr(roots, "running_frames", lambda: list(filter(is_the_tests, running())))
    monkeypatch.setattr(roots.Roots, "_is_users", is_wanted)
    # Or each copy would work out anew which of thousands of modules are the user's.
    roots.Roots()
