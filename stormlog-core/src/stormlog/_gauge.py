"""Read this process's memory on the calling thread, whether or not it is being recorded."""

import functools
import os
import time
from pathlib import Path

from stormlog._capture.recorder import active
from stormlog._capture.sampler import DEFAULT_INTERVAL_S, Sampler
from stormlog._interfaces import Collector, Readings
from stormlog._plugins import discover
from stormlog._storage.format import Manifest


class Nowhere:
    """A sampler's destination that keeps nothing."""

    folder = Path(os.devnull)

    def __init__(self, interval_s: float = DEFAULT_INTERVAL_S) -> None:
        self.manifest = Manifest(
            run_id="",
            writer="recorder",
            host="",
            pid=os.getpid(),
            interval_s=interval_s,
            started_unix_s=time.time(),
            started_monotonic_s=time.monotonic(),
        )

    def add_samples(self, *samples: object, **options: object) -> None:
        """They are dropped."""

    add_event = flush = add_samples


def read_now() -> Readings:
    """The levels and high-water marks that are quick to read. No device is started or awaited."""
    return (active[0].sampler if active else _idle_sampler(os.getpid())).read_inline()


@functools.cache
def _idle_sampler(pid: int) -> Sampler:
    """It is never started, so it has no thread. A fork gets its own."""
    sampler = Sampler(Nowhere())
    for plugin in discover():
        for collector in plugin.gather("stormlog_collectors", Collector):
            if collector.inline and collector.runs_in == "job":
                sampler.add(plugin.name, collector)
    return sampler
