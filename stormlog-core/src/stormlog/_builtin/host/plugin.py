"""The built-in `host` plugin."""

import os
from collections.abc import Iterator

from stormlog._builtin.host.collectors import CHeap, HostLimits, OwnMemory, TreeMemory
from stormlog._builtin.host.limits import device_of
from stormlog._model.interfaces import Collector
from stormlog._model.records import Device
from stormlog._plugins.hookspecs import hookimpl
from stormlog._process import free_threading
from stormlog._process.host import heap
from stormlog._process.host.machine import Machine
from stormlog._process.host.process import read_memory, read_share


@hookimpl
def stormlog_collectors() -> list[Collector]:
    own = OwnMemory()
    return [own, CHeap(), HostLimits(), TreeMemory(own)]


@hookimpl
def stormlog_devices() -> list[Device]:
    return [device_of(Machine(os.getpid()))]


@hookimpl
def stormlog_limitations() -> Iterator[str]:
    memory, machine = read_memory(os.getpid()), Machine(os.getpid())
    if memory is None or memory.peak_bytes is None:
        yield "The system shows no high-water mark, so a spike between two samples can be missed."
    if read_share(os.getpid()) is None:
        yield "The system does not say which pages are shared, so several processes have no total."
    if machine.cgroup is None:
        yield "No memory cgroup is visible, so a container's or scheduler's limit is unknown."
    if reason := heap.unreadable_reason():
        yield f"The C heap cannot be read: {reason}."
    if free_threading.IS_FREE_THREADED:
        yield f"{free_threading.REASON}. Memory is recorded, but a leak gets no holder or line."
