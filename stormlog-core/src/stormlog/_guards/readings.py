"""Read the test process's memory, and clear away what would blur the reading."""

import ctypes
import functools
import os
import sys

from stormlog import _plugins, _series
from stormlog._capture.sampler import Sampler
from stormlog._gauge import Nowhere
from stormlog._host.collectors import OwnMemory
from stormlog._host.holding_gil import read_holding_gil
from stormlog._host.process import read_memory
from stormlog._interfaces import Collector, Readings
from stormlog._records import HOST, Series

_ON_HOST = (
    Series(_series.RSS),
    Series(_series.RSS_PEAK, kind="peak"),
    Series(_series.ANONYMOUS),
    Series(_series.WRITABLE),
)


class Gauges:
    """It never lets go of the GIL, so a thread that gets a turn sees what was alive in it."""

    def __init__(self) -> None:
        self._devices = _devices(os.getpid(), tuple(map(id, _plugins.extra_plugins.values())))

    def read(self) -> Readings:
        memory = read_memory(os.getpid(), read_holding_gil)
        # TensorFlow can count its part of the host, which is in the process's figure already.
        readings = {s: v for s, v in self._devices.read_inline().items() if s.device != HOST}
        return readings | dict(zip(_ON_HOST, memory or (), strict=False))


@functools.lru_cache(maxsize=1)
def _devices(pid: int, extra_plugins: object) -> Sampler:
    """A fork needs its own, and so does a test that has registered a plugin."""
    sampler = Sampler(Nowhere())
    for plugin in _plugins.discover():
        for collector in plugin.gather("stormlog_collectors", Collector):
            if collector.inline and not isinstance(collector, OwnMemory):
                sampler.add(plugin.name, collector)
    return sampler


def release_free_heap() -> None:
    """glibc keeps freed pages resident, and whoever reuses them would seem to take nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
