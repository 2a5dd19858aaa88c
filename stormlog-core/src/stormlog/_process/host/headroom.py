"""How much more this process can take on the host, and which limit says so."""

from typing import NamedTuple

from stormlog._process.host.machine import Machine, address_space_limit
from stormlog._process.host.process import read_memory
from stormlog._process.originals import os


class Limit(NamedTuple):
    free_bytes: int
    name: str
    # The cgroup's folder, as two of the job's processes may be in different ones.
    group: str = ""


class Headroom:
    # Not a cached_property, whose lock a fork can inherit.
    _machine: Machine | None = None

    def ram_bytes(self) -> int | None:
        """What an integrated GPU can still take. No cgroup counts its memory."""
        self._machine = self._machine or Machine(os.getpid())
        return self._machine.free_bytes()

    def shared(self) -> Limit | None:
        """The nearer of the limits that other processes count against too."""
        limits = []
        self._machine = self._machine or Machine(os.getpid())
        if (free := self._machine.free_bytes()) is not None:
            limits.append(Limit(free, "the host's RAM"))
        cgroup = self._machine.cgroup
        if cgroup and cgroup.limit_bytes and (used := cgroup.used_bytes()) is not None:
            free = max(cgroup.limit_bytes - used, 0)
            limits.append(Limit(free, "the cgroup's memory", cgroup.name))
        return min(limits, default=None)

    def own(self) -> Limit | None:
        limit = address_space_limit()
        memory = read_memory(os.getpid()) if limit else None
        if limit is None or memory is None or memory.virtual_bytes is None:
            return None
        return Limit(max(limit - memory.virtual_bytes, 0), "the address space (ulimit -v)")

    def on_host(self) -> Limit | None:
        return min(filter(None, (self.shared(), self.own())), default=None)
