"""Choose the processes to attach to, and say why the system would not allow it."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import attrs
import psutil

from stormlog._base.errors import StormlogError
from stormlog._process.host.listing import environment_of
from stormlog._process.host.mappings import mapped_by
from stormlog._process.host.process import is_census, status_field

_OLDEST = (3, 10)
_VERSION = re.compile(r"(?:lib)?python(\d)\.(\d+)")
_ASK_VERSION = "import sys; print('python%d.%d' % sys.version_info[:2])"
_ASK_TIMEOUT_S = 10
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_CAP_SYS_PTRACE = 1 << 19
_START_IT = "Start the job with `stormlog run` next time."
_GRANT_IT = "In a container, add the capability SYS_PTRACE, as with `docker run --cap-add`."


class Refusal(StormlogError):
    """Stormlog cannot get into a process."""

    def __init__(self, cause: str, remedy: str = _START_IT) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


@attrs.frozen
class Target:
    process: psutil.Process
    version: tuple[int, int]
    # None if another program embeds the interpreter.
    python: str | None

    @property
    def pid(self) -> int:
        return int(self.process.pid)

    @property
    def release(self) -> str:
        return "{}.{}".format(*self.version)


def is_users(process: psutil.Process) -> bool:
    """Root is a user like any other here."""
    return os.name != "posix" or set(process.uids()) == {os.getuid()} == {os.geteuid()}


def own_processes(root: psutil.Process) -> list[psutil.Process]:
    """Of a process and its descendants, those of this user's, largest first."""
    found, is_foreign = [], False
    with suppress(psutil.NoSuchProcess):
        for member in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                if not is_users(member):
                    is_foreign = True
                elif member.pid != os.getpid() and not is_census(member.pid):
                    found.append((member.memory_info().rss, member))
    if is_foreign and not found:
        raise StormlogError(
            f"Process {root.pid} is another user's, and Stormlog attaches only to your own. Run"
            f" this as that user, or look from outside with `stormlog watch {root.pid}`."
        )
    return [member for _, member in sorted(found, key=lambda each: -each[0])]


def targets_among(processes: list[psutil.Process]) -> list[Target]:
    """The Pythons that are part of the job."""
    if sys.platform != "linux":
        raise Refusal("attaching works only on Linux")
    targets, denied = [], None
    for process in processes:
        try:
            if not _only_serves(process.cmdline()) and (target := _as_python(process)):
                targets.append(target)
        except (psutil.AccessDenied, PermissionError):
            denied = _forbidden()
        except (psutil.Error, OSError):  # it has ended
            continue
    if not targets:
        raise denied or Refusal(
            "neither it nor any of its children runs Python",
            "Give the id of the job's Python process, or of the command that started it.",
        )
    return targets


def _only_serves(command: list[str]) -> bool:
    """Stormlog's own commands, and multiprocessing's bookkeeping, hold nothing of the job's."""
    is_ours = "stormlog" in map(os.path.basename, command[1:2]) or command[1:3] == [
        "-m",
        "stormlog",
    ]
    return is_ours or any("multiprocessing.resource_tracker" in word for word in command)


def _as_python(process: psutil.Process) -> Target | None:
    program = os.path.basename(path := process.exe())
    python = path if re.fullmatch(r"python[\d.]*[dt]*", program) else None
    names = [program, *(os.path.basename(os.fsdecode(f.path)) for f in mapped_by(process.pid))]
    found = next(filter(None, map(_VERSION.match, names)), None)
    if python and not found and _sees(process.pid, python):
        with suppress(subprocess.SubprocessError):
            found = _VERSION.match(run_python(python, _ASK_VERSION).stdout)
    return Target(process, (int(found[1]), int(found[2])), python) if found else None


def run_python(python: str, code: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """With nothing of the environment's or the site's."""
    return subprocess.run(
        [python, "-I", "-S", "-c", code, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_ASK_TIMEOUT_S,
        check=False,
        # Out of the reach of Ctrl+C.
        start_new_session=True,
    )


def check(target: Target, shared: Iterable[str]) -> None:
    """Raise the reason why it cannot be entered. It must see the `shared` folders as we do."""
    pid = target.pid
    if not (target.process.is_running() and is_users(target.process)):
        raise Refusal("it has ended, or become another user's")
    if target.version < _OLDEST:
        raise Refusal(f"it runs Python {target.release}", "Stormlog needs Python 3.10 or later.")
    if target.process.status() == psutil.STATUS_STOPPED:
        raise Refusal("it is suspended", f"Resume it with `kill -CONT {pid}`, and attach again.")
    if environment_of(pid).get("PYTHON_DISABLE_REMOTE_DEBUG"):
        raise Refusal(
            "it was started with PYTHON_DISABLE_REMOTE_DEBUG, which forbids that",
            "Start it without that variable, or with `stormlog run`.",
        )
    try:
        # The kernel allows this to exactly those who may trace the process.
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        raise _forbidden() from None
    if not all(_sees(pid, path) for path in (*shared, "/proc/self/ns/pid")):
        raise Refusal(
            "it is in a container or namespace of its own, and does not see this command's files",
            "Install Stormlog there, and attach from inside, as with `docker exec` or"
            f" `nsenter --all --target {pid}`.",
        )


def _sees(pid: int, path: str) -> bool:
    own = path.startswith("/proc/self/")
    theirs = path.replace("self", str(pid)) if own else f"/proc/{pid}/root{os.path.realpath(path)}"
    try:
        return os.path.samefile(path, theirs)
    except OSError:
        return not os.path.exists(path)


def _forbidden() -> Refusal:
    scope = 0
    with suppress(OSError, ValueError):
        scope = int(_YAMA.read_text())
    may_trace = int(status_field(b"CapEff") or b"0", 16) & _CAP_SYS_PTRACE
    return forbidden_by(scope, may_trace=bool(may_trace))


def forbidden_by(scope: int, *, may_trace: bool) -> Refusal:
    """`scope` is Yama's, and `may_trace` says that we have CAP_SYS_PTRACE."""
    setting = f"kernel.yama.ptrace_scope is {scope}, which forbids that"
    if scope >= 3:
        return Refusal(f"{setting} until the machine restarts")
    if may_trace:
        return Refusal("a security policy, such as SELinux, AppArmor or seccomp, forbids that")
    if scope:
        allow = "An administrator can allow it with `sysctl kernel.yama.ptrace_scope=0`."
        return Refusal(setting, f"{allow} {_GRANT_IT}")
    return Refusal(
        "the system forbids that without CAP_SYS_PTRACE, as it does for a process that has another"
        " group, has more capabilities or is not dumpable",
        f"Attach with the job's group and capabilities. {_GRANT_IT}",
    )
