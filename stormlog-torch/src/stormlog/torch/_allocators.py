"""Read the counters of PyTorch's allocators, on the devices that the job has used."""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

from stormlog.plugin import (
    AllocatorSeen,
    DeviceSeen,
    FrameworkCollector,
    Readings,
    Series,
    Unmeasured,
    read_before_reset,
)
from stormlog.torch import _locks, _watched_calls
from stormlog.torch._capture_mode import relaxed
from stormlog.torch._devices import built_for, describe, open_devices
from stormlog.torch._dynamo import keep_from_compiling, uncompiled
from stormlog.torch._history_switch import switch_of

NO_CPU_COUNTERS = "the framework has no counters for the CPU, so the process's total is used"
_MPS_NEEDS_A_STEP = "this version can be read only once an optimizer has stepped there"
_NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"
_RESETS = ("_cuda_resetPeakMemoryStats", "_xpu_resetPeakMemoryStats", "_accelerator_resetPeakStats")
# The first that is set wins.
_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")

# Series name: its kind, its unit, and its path in `memory_stats_as_nested_dict`.
_Figures = dict[str, tuple[Literal["gauge", "peak", "counter"], str, tuple[str, ...]]]
_BASIC: _Figures = {
    "allocated_bytes": ("gauge", "bytes", ("allocated_bytes", "all", "current")),
    "allocated_peak_bytes": ("peak", "bytes", ("allocated_bytes", "all", "peak")),
    "reserved_bytes": ("gauge", "bytes", ("reserved_bytes", "all", "current")),
    "reserved_peak_bytes": ("peak", "bytes", ("reserved_bytes", "all", "peak")),
}
# Allocators other than CUDA's native one leave these at 0 whatever happens.
_NATIVE: _Figures = {
    **_BASIC,
    "inactive_split_bytes": ("gauge", "bytes", ("inactive_split_bytes", "all", "current")),
    "alloc_retries": ("counter", "count", ("num_alloc_retries",)),
    "ooms": ("counter", "count", ("num_ooms",)),
}
_MPS_ALLOCATED = Series("allocated_bytes", "mps:0")
_MPS_ALLOCATED_PEAK = Series("allocated_peak_bytes", "mps:0", kind="peak")
_MPS_RESERVED = Series("reserved_bytes", "mps:0")


class Allocators(FrameworkCollector):
    module_name, measures = "torch", "PyTorch's own memory"
    inline = True

    def __init__(
        self,
        trained_on: Collection[str],
        patience_s: float | None = _locks.BRIEF_S,
        pass_on: Callable[[int, Any], None] = lambda index, stats: None,
    ) -> None:
        """`trained_on` fills with the device types on which the job takes optimizer steps.

        An allocator that stays locked for longer than `patience_s` is left out of that sample.
        `pass_on` is given each reading of CUDA's native allocator, with the device's index.
        """
        self._trained_on, self._patience_s, self._pass_on = trained_on, patience_s, pass_on
        self._forked = False
        self._mps_needs_a_step = False
        # For each device in use, the series to read and where the statistics keep each.
        self._used: dict[tuple[str, int], dict[Series, tuple[str, ...]]] = {}

    def attach(self, torch: Any) -> None:
        self._built_for = built_for(torch)
        _watched_calls.watch(torch)
        with self.needed_for("snapshots of PyTorch's allocator"):
            # It must see the job's own use of the history, even if nothing is traced.
            switch_of(torch)
        self.undo.callback(self._declare_at_end)
        with self.needed_for("a peak that the job resets between two samples"):
            for name in _RESETS:
                if wrapper := read_before_reset(torch._C, name, partial(_before_reset, torch)):
                    keep_from_compiling(torch, wrapper.__code__)

    def read(self, torch: Any) -> Readings:
        readings: dict[Series, float | None] = {}
        for kind, index in open_devices(torch):
            readings.update(self._read_device(kind, index))
        if self._built_for == "MPS" and not self._forked:
            readings.update(self._read_mps())
        # Such a build cannot change its mind, and the job may be killed before `stop`.
        if self._trained_on and not self._built_for:
            self._explain_absence()
        return readings

    def _allocator(self, kind: str) -> str:
        return str(self.module.cuda.get_allocator_backend() if kind == "cuda" else kind.upper())

    def _read_device(self, kind: str, index: int) -> Readings:
        paths = self._used.get((kind, index))
        if paths == {}:
            return {}
        if _locks.may_deadlock(self.module, kind):
            self._give_up(kind, index, _watched_calls.OWN_ALLOCATOR)
            return {}
        allocator = self._allocator(kind)
        try:
            with relaxed(self.module) if allocator == "cudaMallocAsync" else nullcontext():
                stats = _locks.statistics(self.module, kind, index, self._patience_s)
        except (RuntimeError, AttributeError) as error:
            # A pluggable allocator raises, and XPU had no statistics before PyTorch 2.6.
            if paths or allocator == "native":
                raise
            why = f": {error}" if allocator == "cudaMallocAsync" else ""
            self._give_up(kind, index, f"the {allocator} allocator gives no statistics{why}")
            return {}
        if stats is None:
            return {}
        if paths is None:
            # One of these is the total ever reserved, which outlasts a reset of the peaks.
            if not (any(stats["reserved_bytes"]["all"].values()) or stats.get("num_ooms")):
                if allocator == "native" and os.environ.get(_NO_CACHING, "0") != "0":
                    self._give_up(kind, index, f"{_NO_CACHING} bypasses the allocator")
                return {}
            paths = self._used[kind, index] = self._first_use(kind, index)
        if allocator == "native":
            self._pass_on(index, stats)
        return {series: _follow(stats, path) for series, path in paths.items()}

    def _give_up(self, kind: str, index: int, reason: str) -> None:
        self.sink.declare(Unmeasured(what=f"PyTorch's memory on {kind}", reason=reason))
        self._used[kind, index] = {}

    def _first_use(self, kind: str, index: int) -> dict[Series, tuple[str, ...]]:
        device = describe(self.module, kind, index)
        self.sink.declare(DeviceSeen(device=device))
        self._declare_settings(device.name)
        allocator = self._allocator(kind)
        if allocator != "native":
            what = f"split blocks, allocation retries and caught out-of-memory errors on {kind}"
            reason = f"the {allocator} allocator does not count them"
            self.sink.declare(Unmeasured(what=what, reason=reason))
        figures = _NATIVE if allocator == "native" else _BASIC
        return {
            Series(name, device.name, kind=series_kind, unit=unit): path
            for name, (series_kind, unit, path) in figures.items()
        }

    def _declare_settings(self, device: str) -> None:
        # Newer versions also tell what the job has set in its code.
        latest = getattr(self.module._C, "_accelerator_getAllocatorSettings", str)()
        name = next((name for name in _SETTINGS if name in os.environ), _SETTINGS[-1])
        values = ",".join(filter(None, dict.fromkeys((os.environ.get(name), latest))))
        self.sink.declare(AllocatorSeen(device=device, settings=values and f"{name}={values}"))

    def _read_mps(self) -> Readings:
        """Any of `torch.mps`'s own calls would start Metal, after which a fork may crash."""
        torch, peak_bytes = self.module, None
        try:
            if not torch._C._accelerator_isAllocatorInitialized():
                return {}
            peak_bytes = torch._C._accelerator_getDeviceStats(0)["allocated_bytes"]["all"]["peak"]
        except (RuntimeError, AttributeError):
            # In older versions, an optimizer is the only safe sign that MPS is in use.
            self._mps_needs_a_step = True
            if "mps" not in self._trained_on:
                return {}
        allocated_bytes = torch.mps.current_allocated_memory()
        if ("mps", 0) not in self._used:
            if not (allocated_bytes or peak_bytes):
                return {}
            self.sink.declare(DeviceSeen(device=describe(torch, "mps", 0)))
            self._used["mps", 0] = {}
        return {
            _MPS_ALLOCATED: allocated_bytes,
            _MPS_ALLOCATED_PEAK: peak_bytes or None,
            _MPS_RESERVED: torch.mps.driver_allocated_memory(),
        }

    def _explain_absence(self) -> None:
        trained_on = set(self._trained_on)
        for kind in trained_on - {"cpu", "meta", "cuda", "xpu", "mps"}:
            reason = "Stormlog does not know this backend"
            self.sink.declare(Unmeasured(what=f"PyTorch's memory on {kind}", reason=reason))
        if self._mps_needs_a_step and not (trained_on or self._forked):
            self.sink.declare(Unmeasured(what="PyTorch's memory on mps", reason=_MPS_NEEDS_A_STEP))
        # A GPU job's launcher and workers use no GPU either, but they take no steps.
        on_cpu = trained_on == {"cpu"} or not (trained_on or self._built_for or self._forked)
        if on_cpu and not (self._used or self._has_added_backend()):
            self.sink.declare(Unmeasured(what=self.measures, reason=NO_CPU_COUNTERS))

    def _has_added_backend(self) -> bool:
        """Packages such as torch_npu and torch_xla give a CPU build an accelerator."""
        added = self.module._C._get_privateuse1_backend_name() != "privateuseone"
        return added or "torch_xla" in sys.modules

    def forked(self) -> None:
        self._forked = True
        self._used = {}

    def _declare_at_end(self) -> None:
        self._explain_absence()
        for (kind, index), paths in list(self._used.items()):
            if paths:
                self._declare_settings(f"{kind}:{index}")


def _before_reset(torch: Any, read: Callable[[], object]) -> Callable[..., None]:
    def wait_and_read() -> None:
        # The reset is about to wait for the lock in any case.
        for kind, index in open_devices(torch):
            _locks.is_free(torch, kind, index, _locks.LONG_S)
        read()

    return uncompiled(torch, wait_and_read)


def _follow(stats: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        stats = stats.get(key)
        if stats is None:
            break
    return stats
