"""List the host's processes. Each answer is empty for one that is gone, or not ours to read.

On Linux it does without psutil, which would call what a job under `record()` has mocked in `os`.
"""

from contextlib import suppress

from stormlog._process.host.process import HAS_PROC, read_file, read_whole, stat_fields
from stormlog._process.originals import os

if not HAS_PROC:
    import psutil


def all_pids() -> set[int]:
    return set(map(int, filter(str.isdecimal, os.listdir("/proc"))) if HAS_PROC else psutil.pids())


def newest_pid() -> bytes | None:
    """It changes whenever a process or a thread is started."""
    with suppress(OSError, IndexError):
        # Sandboxes such as gVisor always say 0.
        return read_file("/proc/loadavg").split()[-1].lstrip(b"0") or None
    return None


def exists(pid: int) -> bool:
    return os.access(f"/proc/{pid}", os.F_OK) if HAS_PROC else psutil.pid_exists(pid)


def parent_of(pid: int) -> int | None:
    with suppress(OSError, IndexError) if HAS_PROC else suppress(psutil.Error):
        return int(stat_fields(pid)[1]) if HAS_PROC else psutil.Process(pid).ppid()
    return None


def arguments_of(pid: int) -> list[str]:
    if not HAS_PROC:
        with suppress(psutil.Error):
            return psutil.Process(pid).cmdline()
        return []
    # A process that has set its own title has written one line over its arguments.
    text = os.fsdecode(read_whole(pid, "cmdline")).rstrip("\0")
    return text.split("\0") if "\0" in text else text.split()


def environment_of(pid: int) -> dict[str, str]:
    """The one that it was started with."""
    if not HAS_PROC:
        with suppress(psutil.Error):
            return psutil.Process(pid).environ()
        return {}
    lines = os.fsdecode(read_whole(pid, "environ")).split("\0")
    return dict(line.partition("=")[::2] for line in lines if line)
