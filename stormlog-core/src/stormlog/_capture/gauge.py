"""Read this process's memory on the calling thread, whether or not it is being recorded.

Every such reading is a collector's: `sample`, or `quick_sample` where it is taken very often.
"""

import functools
import os

from stormlog._capture.recorder import active
from stormlog._model.interfaces import Collector, Readings
from stormlog._plugins.discovery import discover, extra_plugins
from stormlog._sampling.null_writer import NullWriter
from stormlog._sampling.sampler import Sampler


def read_now(*, every_plugin: bool = False) -> Readings:
    """The levels and high-water marks that are quick to read. No device is started or awaited.

    A recording under way decides which plugins are read, unless `every_plugin` is set.
    """
    if active and not every_plugin:
        return active[0].sampler.read_now()
    return _idle_sampler(os.getpid(), *map(id, extra_plugins.values())).read_now()


@functools.lru_cache(maxsize=1)
def _idle_sampler(*identity: int) -> Sampler:
    """It is never started, so it has no thread. A fork, or another plugin, makes a new one."""
    sampler = Sampler(NullWriter())
    for plugin in discover():
        for collector in plugin.gather("stormlog_collectors", Collector):
            if collector.inline and collector.runs_in == "job":
                sampler.add(plugin.name, collector)
    return sampler
