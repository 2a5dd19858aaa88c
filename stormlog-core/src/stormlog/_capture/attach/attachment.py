"""Get a recorder into each of a job's Pythons, and out again."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from stormlog._base.errors import describe
from stormlog._base.version import __version__
from stormlog._capture.attach import debugger
from stormlog._capture.attach.targets import Refusal, Target, check, run_python
from stormlog._capture.attached import is_alive
from stormlog._isolation import dependency_folders
from stormlog._model.format import EVENTS, FORECAST_FILE, RETRIES_FILE, Closed
from stormlog._process.host.identity import birth_of
from stormlog._storage.rendezvous.claims import wait_for

_PACKAGE = sys.modules["stormlog"]
_REMOTE_EXEC = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"
_DISABLED = "Remote debugging is not enabled"
# How long the main thread may take before gdb is tried, and how long any thread may then take.
_MAIN_THREAD_S, _SAFE_POINT_S = 2.0, 15.0
_LOAD_S, _LEAVE_S, _UNDER_WAY_S = 60.0, 8.0, 0.2
_AT_ONCE = 4


class Attachment:
    """A `with` block, for the length of which the recorders stay."""

    def __init__(self, settings: dict[str, Any], longest_s: float) -> None:
        """`settings` are a recorder's. Each leaves after `longest_s`, even if it is not told to."""
        self._settings, self._longest_s = settings, longest_s
        self._cleanup, self._is_over = ExitStack(), False
        self.recorded: list[Target] = []
        # What the recorders have added to their processes.
        self.own_bytes: dict[int, int] = {}
        self._maps: dict[int, int] = {}

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_over = True
        self._cleanup.close()

    def enter(self, targets: list[Target]) -> dict[int, Refusal]:
        """Returns the reason for each that is still running, and has no recorder."""
        try:
            # Not in TMPDIR, where others may be free to rename it. Only we can open this folder.
            self._folder = Path(tempfile.mkdtemp(prefix="stormlog-attach-", dir="/tmp"))
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            # A recorder warns on the job's stderr, unless these say that another has done so.
            for name in (FORECAST_FILE, RETRIES_FILE):
                Path(self._settings["folder"], name).touch()
        except OSError as error:
            raise Refusal(f"{error.filename} cannot be written ({error.strerror})") from None
        self._cleanup.callback(self._close_maps)
        self._cleanup.callback(self._leave)
        pool = ThreadPoolExecutor(_AT_ONCE)
        self._cleanup.callback(pool.shutdown, cancel_futures=True)
        outcomes = zip(targets, pool.map(self._try, targets), strict=True)
        return {t.pid: refusal for t, refusal in outcomes if refusal and is_alive(t.process)}

    def _leave(self) -> None:
        for target in self.recorded:
            self._marker(target, "wanted").unlink(missing_ok=True)
        wait_for(lambda: not self.is_inside(), _LEAVE_S)
        for target in self.replaced():
            self._close_recording_of(target)

    def _close_maps(self) -> None:
        while self._maps:
            os.close(self._maps.popitem()[1])

    def _close_recording_of(self, target: Target) -> None:
        """Or it would count as still being written, for as long as the process lives."""
        written = f"recorder-*-{target.pid}-??????/{EVENTS.format('*')}"
        last = max(Path(self._settings["folder"]).glob(written), default=None)
        if last:
            with suppress(OSError), last.open("a") as events:
                print(json.dumps({"kind": Closed.kind, "time_s": 0.0}), file=events)

    def replaced(self) -> list[Target]:
        """Those that have lost their recorder by starting another program, with `exec`."""
        return [t for t in self.recorded if not self._is_there(t) and is_alive(t.process)]

    def _is_there(self, target: Target) -> bool:
        """The map of its memory, opened earlier, is empty once it has ended or called `exec`."""
        with suppress(OSError):
            return bool(os.pread(self._maps[target.pid], 1, 0))
        return False

    def is_inside(self) -> bool:
        """Whether any recorder is still at work."""
        running = filter(self._is_there, self.recorded)
        return any(not self._marker(target, "left").exists() for target in running)

    def _try(self, target: Target) -> Refusal | None:
        wanted = self._marker(target, "wanted")
        try:
            wanted.touch()
            self._enter(target)
        except (Refusal, psutil.Error, OSError, subprocess.SubprocessError) as error:
            # What we have sent may yet run, and must then do nothing.
            wanted.unlink(missing_ok=True)
            return error if isinstance(error, Refusal) else Refusal(describe(error))
        self.recorded.append(target)
        return None

    def _enter(self, target: Target) -> None:
        check(target, [str(self._folder), self._settings["folder"], *_PACKAGE.__path__])
        self._maps[target.pid] = os.open(f"/proc/{target.pid}/maps", os.O_RDONLY)
        if not (target.version >= (3, 14) and self._remote_exec(target)):
            source = self._source(target, "enter")
            debugger.start_thread(
                target, source, self._folder, _SAFE_POINT_S, lambda: self._is_over
            )
        if not self._await(target, ("recording", "failed"), _LOAD_S):
            if not self._is_there(target):
                raise Refusal("it has started another program in its place", "Attach again.")
            raise Refusal(f"the recorder did not start within {_LOAD_S:g} s", "Attach again.")
        if (failed := self._marker(target, "failed")).exists():
            error = failed.read_text("utf-8")
            cause = f"the recorder could not start in its Python {target.release} ({error})"
            if error.startswith(("ImportError", "ModuleNotFoundError")):
                raise Refusal(cause, "Attach with a Stormlog that is installed for that Python.")
            raise Refusal(cause)
        self.own_bytes[target.pid] = int(self._marker(target, "recording").read_text("utf-8"))

    def _remote_exec(self, target: Target) -> bool:
        """False if the main thread does not run it, as when it waits for others or has ended."""
        # Only a Python of the job's own version can ask it.
        python = target.python or (sys.version_info[:2] == target.version and sys.executable)
        if not python:
            return False
        script = self._folder / f"{target.pid}.py"
        script.write_text(self._source(target, "enter_from_the_main_thread"), "utf-8")
        if (asked := run_python(python, _REMOTE_EXEC, str(target.pid), str(script))).returncode:
            error = asked.stderr.strip().rpartition("\n")[2]
            if _DISABLED not in error:
                return False
            raise Refusal(
                f"Python refused ({error})",
                "Start the job without `-X disable-remote-debug`, or with `stormlog run`.",
            )
        wait_s = _MAIN_THREAD_S if shutil.which("gdb") else _SAFE_POINT_S
        if self._await(target, ("entered",), wait_s):
            return True
        # Or the job would one day look for our script, and complain on its stderr.
        run_python(python, _REMOTE_EXEC, str(target.pid), os.devnull)
        return self._await(target, ("entered",), _UNDER_WAY_S)

    def _source(self, target: Target, function: str) -> str:
        settings = self._settings | {
            "version": __version__,
            "package_file": _PACKAGE.__file__,
            "package_folders": list(_PACKAGE.__path__),
            "dependency_folders": dependency_folders(),
            "pid": target.pid,
            "resident_bytes": target.process.memory_info().rss,
            "wanted": str(self._marker(target, "wanted")),
            "markers": str(self._folder / str(target.pid)),
            "command": os.getpid(),
            "command_birth": birth_of(os.getpid()),
            "until_monotonic_s": time.monotonic() + self._longest_s,
        }
        entry = Path(__file__).with_name("entry.py").read_text("utf-8")
        return f"{entry}\n{function}({settings!a})\n"

    def _marker(self, target: Target, state: str) -> Path:
        """The command and the job tell each other how things stand by creating these."""
        return self._folder / f"{target.pid}.{state}"

    def _await(self, target: Target, states: tuple[str, ...], timeout_s: float) -> bool:
        def has_reported() -> bool:
            return any(self._marker(target, state).exists() for state in states)

        wait_for(
            lambda: has_reported() or self._is_over or not self._is_there(target),
            timeout_s,
        )
        return has_reported()
