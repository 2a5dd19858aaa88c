"""Measure what lies unused in private pools, as CUDA graphs have, where no other request can go."""

from collections import defaultdict
from time import monotonic
from typing import Any

from stormlog.plugin import (
    FrameworkCollector,
    Readings,
    Series,
    StormlogError,
    Unmeasured,
    series_names,
    spawn,
)
from stormlog.torch import _locks, _snapshots, _watched_calls
from stormlog.torch._devices import open_devices

_LONGEST_S = 10.0
# Only a snapshot tells the pools apart. The next waits this many times as long as the last took,
# or less if the allocator has taken or released memory since.
_REST, _REST_AFTER_A_CHANGE = 2000, 50


class PrivatePools(FrameworkCollector):
    module_name, measures = "torch", "PyTorch's private pools"

    def attach(self, torch: Any) -> None:
        self._latest: dict[Series, int] = {}
        self._is_looking = False
        self._reserved: list[object] = []
        self._looked_s = self._took_s = 0.0

    def is_started(self, torch: Any) -> bool:
        return bool(self._latest or self._is_looking)

    def read(self, torch: Any) -> Readings | None:
        if not (_watched_calls.private_pool.were_made and _snapshots.is_possible(torch)):
            return None
        if not self._is_looking and self._is_due(torch):
            # A copy of the process may take longer than a sample can.
            self._is_looking = True
            spawn(lambda: self._look(torch), self._failed)
        return self._latest

    def _is_due(self, torch: Any) -> bool:
        rested_s = monotonic() - self._looked_s
        if rested_s < _REST_AFTER_A_CHANGE * self._took_s:
            return False
        stats = [_locks.statistics(torch, *device, 0) for device in open_devices(torch)]
        if None in stats:
            return False
        before, self._reserved = self._reserved, [each["reserved_bytes"]["all"] for each in stats]
        return before != self._reserved or rested_s > _REST * self._took_s

    def _look(self, torch: Any) -> None:
        started_s = monotonic()
        try:
            found = _snapshots.with_snapshot(
                torch, _unused, longest_s=_LONGEST_S, longest_history=0
            )
            now = {Series(name, f"cuda:{index}"): size for (name, index), size in found.items()}
            self._latest = dict.fromkeys(self._latest, 0) | now
        finally:
            self._looked_s = monotonic()
            self._took_s, self._is_looking = self._looked_s - started_s, False

    def _failed(self, error: BaseException) -> None:
        reason = str(error) if isinstance(error, StormlogError) else type(error).__name__
        self._latest = {}
        self.sink.declare(Unmeasured(what=self.measures, reason=reason))


def _unused(snapshot: dict[str, Any]) -> dict[tuple[str, int], int]:
    """By the series' name and the device."""
    sums: dict[tuple[str, int], int] = defaultdict(int)
    for segment in snapshot["segments"]:
        if any(segment["segment_pool_id"]):
            device, active = segment["device"], segment["active_size"]
            unused = segment["total_size"] - active
            sums[series_names.PRIVATE_POOLS, device] += unused
            # As PyTorch counts them among its split blocks.
            is_split = active and not segment["is_expandable"]
            sums[series_names.PRIVATE_SPLIT, device] += unused if is_split else 0
    return sums
