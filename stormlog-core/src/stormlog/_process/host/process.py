"""Read one process's memory: from /proc, or through psutil where there is none."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from stormlog._process.descriptors import open_aside
from stormlog._process.originals import open, os

HAS_PROC = os.path.exists("/proc/self/status")
if not HAS_PROC:
    import psutil

CENSUS_NAME = b"stormlog-census"

_STATUS = re.compile(rb"\n(VmHWM|VmRSS|VmSize|VmData|RssAnon|RssShmem|VmSwap):\s+(\d+)")
_ROLLUP = re.compile(rb"\n(Pss|Pss_Shmem|Private_Dirty):\s+(\d+)")


class Memory(NamedTuple):
    rss_bytes: int
    peak_bytes: int | None = None
    # What no file backs, in RAM or in swap. Unlike RSS, reading a mapped data set does not add.
    anonymous_bytes: int | None = None
    # Private writable mappings, touched or not, and shared memory.
    writable_bytes: int | None = None
    virtual_bytes: int | None = None


class Share(NamedTuple):
    pss_bytes: int
    private_bytes: int
    # The part of `pss_bytes` that is shared memory. Before Linux 5.3, all that it could be.
    shmem_bytes: int


def read_file(path: str) -> bytes:
    """Read a small kernel file, with as few system calls as there can be."""
    descriptor = open_aside(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


def read_whole(pid: int, name: str) -> bytes:
    """One of a process's files, of any length. It is empty if it is gone, or not ours to read."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", 0, opener=open_aside) as file:
        return file.readall()
    return b""


class FirstFileKeptOpen:
    """Reads as `read_file` does. The file that it is given first is never opened again."""

    def __init__(self) -> None:
        self._path: str | None = None

    def read(self, path: str) -> bytes:
        if self._path is None:
            self._descriptor, self._path = os.open(path, os.O_RDONLY), path
        return os.pread(self._descriptor, 16384, 0) if path == self._path else read_file(path)


def read_memory(pid: int, read: Callable[[str], bytes] = read_file) -> Memory | None:
    """None if the process is gone."""
    if not HAS_PROC:
        try:
            return Memory(psutil.Process(pid).memory_info().rss)
        except psutil.Error:
            return None
    try:
        kib = dict(_STATUS.findall(read(f"/proc/{pid}/status")))
    except TimeoutError:  # never the kernel's, but a job's own alarm where a phase starts or ends
        raise
    except OSError:
        return None
    if b"VmRSS" not in kib:
        return None
    anonymous = None
    if b"RssAnon" in kib:
        anonymous = int(kib[b"RssAnon"]) + int(kib.get(b"RssShmem", 0)) + int(kib.get(b"VmSwap", 0))
    return Memory(
        int(kib[b"VmRSS"]) * 1024,
        int(kib[b"VmHWM"]) * 1024 if b"VmHWM" in kib else None,
        None if anonymous is None else anonymous * 1024,
        (int(kib[b"VmData"]) + int(kib.get(b"RssShmem", 0))) * 1024 if b"VmData" in kib else None,
        int(kib[b"VmSize"]) * 1024 if b"VmSize" in kib else None,
    )


def read_share(pid: int) -> Share | None:
    """The process's share of the pages that it maps. The kernel walks them all, so it is slow."""
    try:
        kib = dict(_ROLLUP.findall(read_file(f"/proc/{pid}/smaps_rollup")))
        figures = kib[b"Pss"], kib[b"Private_Dirty"], kib.get(b"Pss_Shmem", kib[b"Pss"])
        return Share(*(int(figure) * 1024 for figure in figures))
    except (OSError, KeyError):
        return None


def stat_fields(pid: int | str) -> list[bytes]:
    """From the state on. The name before it may hold spaces and brackets."""
    return read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def status_field(field: bytes, task: int | str = "self") -> bytes:
    """Of a process or a thread. It is empty if the system does not give it, or another has gone."""
    try:
        status = read_file(f"/proc/{task}/status")
    except OSError:
        if task == "self":
            raise
        return b""
    return status.partition(b"\n%s:" % field)[2].partition(b"\n")[0].strip()


def status_number(field: bytes, task: int | str = "self") -> int:
    """0 where `status_field` is empty."""
    return int((status_field(field, task) or b"0").split()[0])


def is_census(task: int) -> bool:
    """Whether it is a frozen copy of a process, or the thread that waits for one."""
    with suppress(OSError):
        return read_file(f"/proc/{task}/comm").rstrip() == CENSUS_NAME
    return False


def census_of(pid: int) -> int | None:
    """The id of its thread that has a frozen copy just now, if any has."""
    with suppress(OSError):
        return next(filter(is_census, map(int, os.listdir(f"/proc/{pid}/task"))), None)
    return None


def unclaimed_returncode(pid: int) -> int | None:
    """Only its parent is told how a process ended, but Linux shows it until the parent asks."""
    with suppress(OSError, ValueError, IndexError):
        fields = stat_fields(pid)
        # To another user the field reads 0, which would pass for success.
        is_ours = b"\nUid:\t%d\t" % os.getuid() in read_file(f"/proc/{pid}/status")
        if is_ours and fields[0] == b"Z":
            return os.waitstatus_to_exitcode(int(fields[49]))
    return None
