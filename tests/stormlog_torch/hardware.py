"""Stand in for the C functions of an Intel or an Apple GPU, which have no simulation.

PyTorch's own Python layer runs on top of them. What would touch the job's devices is recorded in
`Accelerator.trespasses`.
"""

import os
import time
from types import SimpleNamespace

import torch

MIB = 2**20
CAPACITY = 16_000 * MIB
_SEGMENT = 20 * MIB


def _new_stats():
    def zeros():
        return dict.fromkeys(("current", "peak", "allocated", "freed"), 0)

    names = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    return {name: {pool: zeros() for pool in ("all", "small_pool", "large_pool")} for name in names}


class Accelerator:
    """Devices of the kind "xpu" or "mps", listed by their UUIDs, with a caching allocator."""

    def __init__(self, kind, uuids, *, is_old=False):
        self.kind, self.uuids, self.is_old = kind, uuids, is_old
        self.trespasses = []
        self.stats = [_new_stats() for _ in uuids]
        self._pid = None
        getattr(self, f"_install_{kind}")()

    def _install_xpu(self):
        xpu, functions = torch.xpu, torch._C
        xpu._is_in_bad_fork = lambda: self._pid not in (None, os.getpid())
        xpu._get_device_properties = self._properties
        xpu._lazy_init = lambda: xpu.is_initialized() or self._trespass("initialised")
        functions._has_xpu = True
        functions._xpu_getDeviceCount = self._count
        functions._xpu_memoryStats = self._read
        functions._xpu_resetPeakMemoryStats = self._reset_peaks

    def _install_mps(self):
        def current(name):
            if not self._pid:
                self._trespass("started Metal")
            return self.stats[0][name]["all"]["current"]

        def is_initialized():
            if self.is_old:
                raise RuntimeError("Allocator for mps is not a DeviceAllocator.")
            return bool(self._pid)

        torch._C._has_mps = True
        torch._C._accelerator_isAllocatorInitialized = is_initialized
        torch._C._accelerator_getDeviceStats = self._read
        torch._C._mps_currentAllocatedMemory = lambda: current("allocated_bytes")
        torch._C._mps_driverAllocatedMemory = lambda: current("reserved_bytes")
        torch._C._mps_recommendedMaxMemory = lambda: CAPACITY

    def _trespass(self, what):
        self.trespasses.append(what)
        return 0

    def _count(self):
        return len(self.uuids) if self._pid else self._trespass("counted")

    def _properties(self, index):
        return SimpleNamespace(name="Stand-in", total_memory=CAPACITY, uuid=self.uuids[index])

    def _read(self, index):
        if self._pid != os.getpid():
            self._trespass("read a device that this process has not initialised")
        return self.stats[index]

    def _reset_peaks(self, index):
        self._trespass("reset the peaks")
        for name in ("allocated_bytes", "reserved_bytes"):
            stat = self.stats[index][name]["all"]
            stat["peak"] = stat["current"]

    def initialise(self):
        self._pid = os.getpid()
        torch.xpu._initialized = self.kind == "xpu"

    def allocate(self, index, size, *, spike=0):
        """Take `size` more. For no time at all, `spike` is taken on top of that."""
        self.initialise()
        allocated, reserved = (
            self.stats[index][name]["all"] for name in ("allocated_bytes", "reserved_bytes")
        )
        highest = allocated["current"] + size + spike
        reserved["current"] = max(reserved["current"], -(-highest // _SEGMENT) * _SEGMENT)
        reserved["peak"] = reserved["current"]
        allocated["peak"] = max(allocated["peak"], highest)
        allocated["current"] += size


def await_samples(count=2):
    """Of two samples, the second began after the latest change."""
    from stormlog._capture.recorder import active

    taken, deadline = [], time.monotonic() + 60
    active[-1].sampler.observers.append(lambda time_s, readings: taken.append(time_s))
    while len(taken) < count:
        assert time.monotonic() < deadline, "the recorder took no sample"
        time.sleep(0.005)
