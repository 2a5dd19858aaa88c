"""The processes that descend from this one: their memory, and how to end them all."""

import os
import re
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stormlog._process.host import shm
from stormlog._process.host.listing import arguments_of, newest_pid
from stormlog._process.host.process import read_memory, read_share

_PR_SET_CHILD_SUBREAPER = 36
_RELIST_S = 0.1
# To tell which pages are shared is slow, so the answer is kept for so many times what it took.
_SHARES_REST = 30
# These remove the job's files in /dev/shm once the rest is gone, and then end by themselves.
_CLEANERS = re.compile(r"\.resource_tracker import main; ?main\(\d|^\S*/torch_shm_manager$")
_CLEANING_S = 15.0
# A driver can take this long to get its memory back, and the next trial needs it.
_DYING_S = 30.0


def adopt_orphans() -> None:
    """So that a daemon stays our descendant."""
    if sys.platform == "linux":
        with suppress(ImportError):  # a Python that was built without libffi
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Family:
    """The watcher's readings of it are rationed, and reach the disk too late to stop a job."""

    def __init__(self) -> None:
        # Parents come before their children.
        self._members: list[psutil.Process] = []
        self._newest: bytes | None = None
        self._listed_s = 0.0
        self._own_arguments = arguments_of(os.getpid())
        self._marks: dict[int, int] = {}
        self._older_files, self._shm_at_start = shm.named(), _shm_bytes()
        self._shared_bytes, self._shared_until_s = 0, 0.0
        self.peak_bytes = 0

    def _relist(self) -> list[psutil.Process]:
        # Not every system gives us the orphans, so those that were seen once are kept.
        found = [*self._members, *psutil.Process().children(recursive=True)]
        self._members = [process for process in dict.fromkeys(found) if process.is_running()]
        return self._members

    def cpu_s(self) -> float:
        total_s = 0.0
        for process in self._members:
            with suppress(psutil.Error):
                total_s += sum(process.cpu_times()[:4])
        return total_s

    def measure(self) -> None:
        newest, now_s = newest_pid(), time.monotonic()
        if (newest is None or newest != self._newest) and now_s > self._listed_s + _RELIST_S:
            self._newest, self._listed_s = newest, now_s
            self._relist()
        # Until the job's program starts, it is a copy of us.
        pids = [p.pid for p in self._members if arguments_of(p.pid) != self._own_arguments]
        memories = {pid: memory for pid in pids if (memory := read_memory(pid))}
        earlier = self._marks
        self._marks = {pid: m.peak_bytes or m.rss_bytes for pid, m in memories.items()}
        self.peak_bytes = max([self.peak_bytes, *self._marks.values()])
        # Between vfork and exec a child shows all of its parent's pages as its own.
        levels = {pid: memory.rss_bytes for pid, memory in memories.items() if pid in earlier}
        # A mark that has moved is a spike since the last reading, on top of what the others hold.
        spikes = (self._marks[p] - rss for p, rss in levels.items() if self._marks[p] > earlier[p])
        spike = max(spikes, default=0)
        most = sum(levels.values()) + spike + max(_shm_bytes() - self._shm_at_start, 0)
        # Writing to a shared page moves no level, so an old reading of what is shared is renewed.
        is_known = now_s < self._shared_until_s and earlier.keys() == levels.keys()
        if most - (self._shared_bytes if is_known else 0) > self.peak_bytes * 1.01:
            started_s = time.thread_time()
            if total := self._total(levels):
                self.peak_bytes = max(self.peak_bytes, total + spike)
                self._shared_bytes = most - spike - total
                self._shared_until_s = now_s + _SHARES_REST * (time.thread_time() - started_s)

    def _total(self, levels: dict[int, int]) -> int:
        """With shared pages once, where the system tells which they are."""
        total, files = 0, shm.files_of(levels, ignored=self._older_files)
        unmapped = sum(files.values())
        for pid, rss_bytes in levels.items():
            share, memory = read_share(pid), read_memory(pid)
            # If one has ended meanwhile, its pages are counted again in those that shared them.
            if memory is None:
                return 0
            # What it has gained since the spike was worked out is a part of that spike.
            total += share.pss_bytes - max(memory.rss_bytes - rss_bytes, 0) if share else rss_bytes
            unmapped -= min(shm.mapped_bytes(pid, files), share.shmem_bytes) if share else 0
        return total + max(unmapped, 0) if all(map(read_memory, levels)) else 0

    def kill(self) -> None:
        """All are frozen first, so that none reacts to another's death, as with a checkpoint."""
        frozen: list[psutil.Process] = []
        while new := [p for p in self._relist() if p not in frozen and not _is_cleaner(p)]:
            for process in new:
                with suppress(psutil.Error):
                    process.suspend()
            frozen += new
        folders = [folder for process in frozen for folder in _socket_folders(process)]
        # Children first, since the system wakes a frozen process group that loses its parent.
        for process in reversed(frozen):
            with suppress(psutil.Error):
                process.kill()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def end(self) -> None:
        """Kill them and wait until they are gone. Nobody else may be waiting for a child."""
        self.kill()
        for process in psutil.wait_procs(self._relist(), _CLEANING_S)[1]:
            with suppress(psutil.Error):
                process.kill()
        until_s = time.monotonic() + _DYING_S
        while any(map(_is_dying, self._relist())) and time.monotonic() < until_s:
            psutil.wait_procs(self._members, _RELIST_S)


def _shm_bytes() -> int:
    return (shm.used_and_free() or (0, 0))[0]


def _is_cleaner(process: psutil.Process) -> bool:
    return bool(_CLEANERS.search(" ".join(arguments_of(process.pid))))


def _is_dying(process: psutil.Process) -> bool:
    """Not if it is another user's, which we could not kill."""
    with suppress(psutil.Error):
        process.kill()
        return True
    return False


def _socket_folders(process: psutil.Process) -> set[Path]:
    """Those that `multiprocessing` would have removed at its exit. Each loader worker has one."""
    with suppress(psutil.Error, ValueError):
        # It was renamed in psutil 6.
        sockets = (getattr(process, "net_connections", None) or process.connections)("unix")
        folders = {Path(str(socket.laddr)).parent for socket in sockets}
        return {folder for folder in folders if folder.name.startswith("pymp-")}
    return set()
