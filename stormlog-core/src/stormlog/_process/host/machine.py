"""The host's limits, and how near the job is to them."""

import sys
from contextlib import suppress
from pathlib import Path

from stormlog._model import series_names
from stormlog._model.records import HOST, Device, Series
from stormlog._process.host.cgroup import find_cgroup, read_number
from stormlog._process.host.process import HAS_PROC
from stormlog._process.originals import os

if not HAS_PROC:
    import psutil
if sys.platform != "win32":
    import resource

_FREE = Series(series_names.FREE, scope="device")
_CGROUP_USED = Series(series_names.CGROUP_USED, scope="device")
_CGROUP_FREE = Series(series_names.CGROUP_FREE, scope="device")
_SHM_USED = Series(series_names.SHM_USED, scope="device")
_SHM_FREE = Series(series_names.SHM_FREE, scope="device")
_OOM_KILLS = Series(series_names.OOM_KILLS, scope="device", unit="count", kind="counter")


class Machine:
    def __init__(self, pid: int, root: Path = Path("/")) -> None:
        self._root = root
        self.cgroup = find_cgroup(pid, root)

    @property
    def device(self) -> Device:
        ram = self._ram("MemTotal", "total")
        limit = self.cgroup and self.cgroup.limit_bytes
        if limit and (ram is None or limit < ram):
            return Device(name=HOST, capacity_bytes=limit, model="cgroup limit")
        return Device(name=HOST, capacity_bytes=ram, model="RAM")

    def _ram(self, field: str, portable_field: str) -> int | None:
        if not HAS_PROC:
            return int(getattr(psutil.virtual_memory(), portable_field))
        kib = read_number(self._root / "proc/meminfo", field)
        return None if kib is None else kib * 1024

    def free_bytes(self) -> int | None:
        return self._ram("MemAvailable", "available")

    def read(self) -> dict[Series, float | None]:
        readings: dict[Series, float | None] = {_FREE: self.free_bytes()}
        kills = self.cgroup.oom_kills() if self.cgroup else None
        # The root cgroup keeps no count of its own.
        readings[_OOM_KILLS] = (
            read_number(self._root / "proc/vmstat", "oom_kill") if kills is None else kills
        )
        if self.cgroup and self.cgroup.limit_bytes:
            used = readings[_CGROUP_USED] = self.cgroup.used_bytes()
            readings[_CGROUP_FREE] = (
                None if used is None else max(self.cgroup.limit_bytes - used, 0)
            )
        with suppress(OSError, AttributeError):
            shm = os.statvfs(self._root / "dev/shm")
            readings[_SHM_USED] = (shm.f_blocks - shm.f_bfree) * shm.f_frsize
            readings[_SHM_FREE] = shm.f_bavail * shm.f_frsize
        return readings


def address_space_limit() -> int | None:
    """This process's `ulimit -v`, if it has one."""
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit
