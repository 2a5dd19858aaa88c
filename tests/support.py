"""Run real jobs through the real command line."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import attrs

import stormlog

MIB = 2**20
# The longer form of the seeded tests, to run by hand.
LONG = bool(os.environ.get("STORMLOG_LONG_TESTS"))
ROOT = Path(__file__).parent.parent
# A job's first line. TensorFlow and Keras import these if they can, which takes seconds.
TENSORFLOW_ALONE = "import sys; sys.modules.update(dict.fromkeys(['jax', 'matplotlib', 'scipy']))"
KERAS_EXTRAS = ("jax", "matplotlib", "scipy", "pandas", "IPython", "sklearn")
STORMLOG = str(Path(sys.executable).with_name("stormlog"))
# Below those that the kernel hands out, and apart for each of pytest's workers.
FIRST_PORT = 20_000 + os.getpid() % 600 * 20
UNUSED_PORTS = iter(range(FIRST_PORT, FIRST_PORT + 20))


def cli(*arguments, cwd, env=None, timeout=180, **options):
    return subprocess.run(
        [STORMLOG, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )


def without(*packages):
    """Variables that hide these from a job, for one whose source is not the test's to change."""
    path = os.pathsep.join(str(ROOT / folder) for folder in ("tests/without", "tests"))
    return {"PYTHONPATH": path, "WITHOUT_PACKAGES": " ".join(packages)}


def write_job(folder, source, name="job.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


@attrs.frozen
class Run:
    """A finished `stormlog run job.py`, and what `stormlog analyze` says of it."""

    process: subprocess.CompletedProcess
    script: Path
    folder: Path
    report: dict

    @property
    def recording(self):
        return stormlog.load(self.folder)

    @property
    def alarms(self):
        serious = ("medium", "high", "critical")
        return [finding for finding in self.report["findings"] if finding["severity"] in serious]

    def line_of(self, text):
        """The number of the job's one line that contains `text`."""
        lines = self.script.read_text().splitlines()
        (number,) = [number for number, line in enumerate(lines, 1) if text in line]
        return number


def run_job(folder, source, *options, env=None, exit_code=0):
    script = write_job(folder, source)
    process = cli("run", "-o", "recording", *options, "job.py", cwd=folder, env=env)
    assert process.returncode == exit_code, process.stderr
    return Run(process, script, Path(folder, "recording"), analysis(Path(folder, "recording")))


def analysis(recording):
    # Only a new process finds the plugins that a test has put on PYTHONPATH.
    if "PYTHONPATH" not in os.environ:
        return json.loads(json.dumps(stormlog.analyze(recording).to_dict()))
    result = cli("analyze", recording, "--format", "json", cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def in_a_fork(work):
    """There no other thread takes memory, and what is taken is given back."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(work()))
    process.start()
    process.join()
    assert process.exitcode == 0
    return ours.recv()


def free_port():
    """One that is still free when a framework binds it, seconds from now."""
    for port in UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
