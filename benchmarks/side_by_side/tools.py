"""Install the peers, start a job under each tool, and check that the tool recorded it."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil

OLD_VERSION = "0.4.3"
GUESTS = Path(__file__).with_name("guests")

_WHICH = """
import compileall, stormlog
for folder in stormlog.__path__:
    compileall.compile_dir(folder, quiet=2)
print(stormlog.__version__)
"""


class NotMeasured(Exception):
    """A tool that failed to record must not look cheap."""


def attempt(measure, *arguments):
    try:
        return measure(*arguments)
    except NotMeasured as error:
        return error


def in_turns(names, rounds, measure):
    """Each name's results. The order rotates, so that the machine's drift falls on all alike."""
    results = {name: [] for name in names}
    for start in range(rounds):
        for name in (names[(start + offset) % len(names)] for offset in range(len(names))):
            if isinstance(results[name], list):
                result = attempt(measure, name)
                failed = isinstance(result, NotMeasured)
                results[name] = result if failed else [*results[name], result]
    return results


def derived(results, figure):
    """The `figure` of each tool's results, where it has any."""
    return {
        tool: attempt(figure, found) if isinstance(found, list) else found
        for tool, found in results.items()
    }


def output_of(*command):
    process = subprocess.run(command, capture_output=True, text=True, cwd=GUESTS)
    if process.returncode:
        raise NotMeasured(_last_line(process.stderr))
    return process.stdout


def _last_line(text):
    """A whole traceback would show a peer's source."""
    return (text.strip().splitlines() or ["it said nothing"])[-1][:200]


@dataclass(eq=False)
class Bench:
    environment: Path
    scratch: Path
    quick: bool
    jobs: list[str]
    guests: list["Guest"] = field(default_factory=list)

    def __post_init__(self):
        packages = Path(sysconfig.get_path("purelib", vars={"base": self.environment}))
        if not (link := packages / "frameworks.pth").exists():
            subprocess.run([sys.executable, "-m", "venv", self.environment], check=True)
            wanted = (f"stormlog=={OLD_VERSION}", "memray", f"numpy=={version('numpy')}")
            install = [self.program("0.4.3", "pip"), "install", "--quiet", *wanted]
            subprocess.run(install, check=True, stdout=sys.stderr)
            # The peers get our frameworks. It comes after their own packages on their path.
            link.write_text(sysconfig.get_path("purelib"))

    def program(self, tool, name="python"):
        is_peer = tool.startswith(("0.4.3", "memray"))
        return (self.environment / "bin" if is_peer else Path(sys.executable).parent) / name

    def versions(self):
        # It also compiles ours, as an install does and a checkout may not.
        ours, old = (output_of(self.program(t), "-c", _WHICH).strip() for t in ("ours", "0.4.3"))
        if old != OLD_VERSION or ours == OLD_VERSION:
            sys.exit(f"Each side must import its own Stormlog, but they have {ours} and {old}.")
        memray = output_of(self.program("memray", "memray"), "--version").strip()
        return f"Stormlog {ours} and {old}, memray {memray}, PyTorch {version('torch')}"

    def start(self, tool, *arguments, script="job.py"):
        self.guests.append(Guest(self, tool, script, arguments))
        return self.guests[-1]

    def end_guests(self):
        while self.guests:
            self.guests.pop().kill()


class Guest:
    """A script from guests/ under a tool. It answers each line that it is sent with one of JSON."""

    def __init__(self, bench, tool, script, arguments):
        self._bench, self.tool = bench, tool
        self.folder = Path(tempfile.mkdtemp(dir=bench.scratch))
        self.output = self.folder / "output"
        self.is_watched = tool == "ours" and script != "calls.py"
        launcher = [bench.program(tool)]
        if self.is_watched:
            launcher = [bench.program(tool, "stormlog"), "run", "-o", self.output]
        elif tool == "memray":
            launcher += ["-m", "memray", "run", "--quiet", "--no-compress", "-o", self.output]
        self.started_s = time.monotonic()
        with open(self.folder / "stderr", "w") as stderr:
            self.process = subprocess.Popen(
                [*launcher, GUESTS / script, tool, *arguments],
                cwd=self.folder,
                env=os.environ | {"PYTHONHASHSEED": "0", "TF_CPP_MIN_LOG_LEVEL": "3"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                start_new_session=True,
            )

    def send(self, request):
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{request}\n".encode())

    def receive(self):
        if not (line := self.process.stdout.readline()):
            raise self._failure()
        return json.loads(line)

    def ask(self, request):
        self.send(request)
        return self.receive()

    def _failure(self):
        return NotMeasured(_last_line((self.folder / "stderr").read_text()))

    def own_processes(self, job_pid):
        """The tool's processes, beside the job."""
        if not self.is_watched:
            return []
        watcher = psutil.Process(self.process.pid)
        return [watcher, *(child for child in watcher.children() if child.pid != job_pid)]

    def end(self):
        self.process.stdin.close()
        if self.process.wait():
            raise self._failure()

    def recorded(self):
        """What the tool's file holds, once the job has ended. Other tools are asked in the job."""
        if self.tool not in ("ours", "memray"):
            return {}
        python = self._bench.program(self.tool)
        return json.loads(output_of(python, "check.py", self.tool, self.output))

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()
