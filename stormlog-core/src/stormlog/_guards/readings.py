"""Read the test process's memory, and clear away what would blur the reading."""

import ctypes
import functools
import os
import sys

from stormlog import _plugins, _series
from stormlog._capture.sampler import Sampler
from stormlog._gauge import _idle_sampler
from stormlog._interfaces import Readings
from stormlog._records import HOST

_ALLOCATORS = (_series.ALLOCATED, _series.ALLOCATED_PEAK)


def read() -> Readings:
    """The host's figures, and those of each accelerator that the process has started."""
    plugins = tuple(map(id, _plugins.extra_plugins.values()))
    readings = _sampler(os.getpid(), plugins).read_inline()
    # TensorFlow can count its part of the host, which is in the process's figure already.
    return {s: v for s, v in readings.items() if s.device != HOST or s.name not in _ALLOCATORS}


@functools.lru_cache(maxsize=1)
def _sampler(pid: int, extra_plugins: object) -> Sampler:
    """A fork needs its own, and so does a test that has registered a plugin."""
    return _idle_sampler.__wrapped__(pid)


def release_free_heap() -> None:
    """glibc keeps freed pages resident, and whoever reuses them would seem to take nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
