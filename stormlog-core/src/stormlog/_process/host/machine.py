"""The host's limits, and how near the job is to them."""

import sys
from pathlib import Path

from stormlog._process.host.cgroup import find_cgroup, read_number
from stormlog._process.host.process import HAS_PROC

if not HAS_PROC:
    import psutil
if sys.platform != "win32":
    import resource


class Machine:
    def __init__(self, pid: int, root: Path = Path("/")) -> None:
        self.root = root
        self.cgroup = find_cgroup(pid, root)

    def _ram(self, field: str, portable_field: str) -> int | None:
        if not HAS_PROC:
            return int(getattr(psutil.virtual_memory(), portable_field))
        kib = read_number(self.root / "proc/meminfo", field)
        return None if kib is None else kib * 1024

    def total_bytes(self) -> int | None:
        return self._ram("MemTotal", "total")

    def free_bytes(self) -> int | None:
        return self._ram("MemAvailable", "available")


def address_space_limit() -> int | None:
    """This process's `ulimit -v`, if it has one."""
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit
