"""Measure the page-locked host memory that PyTorch holds, which it keeps once it has taken it."""

from typing import Any

from stormlog.plugin import FrameworkCollector, Readings, Series, series_names
from stormlog.torch import _watched_calls

_PINNED = Series(series_names.PINNED)
# Every job pins a few bytes, to copy single numbers.
_LEAST_BYTES = 2**20


class PinnedMemory(FrameworkCollector):
    module_name, measures = "torch", "PyTorch's pinned memory"
    every_s = 0.25

    _is_used = _is_fork = False

    def forked(self) -> None:
        self._is_used, self._is_fork = False, True

    def read(self, torch: Any) -> Readings | None:
        # It is not counted before 2.7.
        statistics = getattr(torch._C, "_cuda_hostMemoryStats", None)
        # A fork has its parent's figures, and perhaps a lock that was copied shut.
        is_inherited = self._is_fork and not torch.cuda.is_initialized()
        if not statistics or is_inherited or _watched_calls.emptying.is_on_another_thread():
            return None
        stats = statistics()
        # From 2.10 the second name means what the first did.
        held_bytes = (stats.get("reserved_bytes") or stats["allocated_bytes"])["current"]
        self._is_used |= held_bytes >= _LEAST_BYTES
        return {_PINNED: held_bytes} if self._is_used else None
