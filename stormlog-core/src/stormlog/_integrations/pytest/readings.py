"""Read the test process's memory, and clear away what would blur the reading."""

import ctypes
import sys

from stormlog._base.lazy import loaded
from stormlog._capture.gauge import read_now
from stormlog._model import series_names
from stormlog._model.interfaces import Readings
from stormlog._model.records import HOST

_ALLOCATORS = (series_names.ALLOCATED, series_names.ALLOCATED_PEAK)


def read() -> Readings:
    """The host's figures, and those of each accelerator that the process has started."""
    readings = read_now(every_plugin=True)
    # TensorFlow can count its part of the host, which is in the process's figure already.
    return {s: v for s, v in readings.items() if s.device != HOST or s.name not in _ALLOCATORS}


def release_free_heap() -> None:
    """Allocators keep freed pages resident, and whoever reuses them would seem to take nothing."""
    if arrow_pool := loaded("pyarrow", "default_memory_pool"):
        arrow_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
