"""Give a CPU build of PyTorch accelerators, by standing in for its C functions.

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
_STATISTICS = {
    "xpu": ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"),
    "cuda": (
        *("allocation", "segment", "active", "inactive_split", "allocated_bytes"),
        *("reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
    ),
}


def _zeros():
    return dict.fromkeys(("current", "peak", "allocated", "freed"), 0)


class Accelerator:
    """Devices of one kind, listed by their UUIDs, with a caching allocator."""

    def __init__(self, kind, uuids, *, allocator="native", model="Stand-in", hip=False):
        self.kind, self.uuids, self.allocator, self.model = kind, uuids, allocator, model
        self.trespasses = []
        self.contexts = set()
        self.before_reading = lambda: None
        self.stats = [self._new_stats() for _ in uuids]
        self._pid = None
        if kind == "mps":
            self._install_mps()
            return
        self.backend = backend = getattr(torch, kind)
        if kind == "cuda":
            setattr(torch.version, *(("hip", "7.1") if hip else ("cuda", "13.0")))
        torch._C._has_xpu = kind == "xpu"
        backend._is_in_bad_fork = lambda: self._pid not in (None, os.getpid())
        backend._get_device_properties = self._properties
        backend._lazy_init = lambda: backend.is_initialized() or self._trespass("initialised")
        functions = {
            "getDeviceCount": lambda: len(uuids) if self._pid else self._trespass("counted"),
            "hasPrimaryContext": self.contexts.__contains__,
            "getAllocatorBackend": lambda: self.allocator,
            "memoryStats": self._read,
            "resetPeakMemoryStats": self._reset_peaks,
        }
        for name, function in functions.items():
            setattr(torch._C, f"_{kind}_{name}", function)

    def _install_mps(self):
        def current(name):
            if not self._pid:
                self._trespass("started Metal")
            return self.stats[0][name]["all"]["current"]

        def is_initialized():
            if self.allocator == "old":
                raise RuntimeError("Allocator for mps is not a DeviceAllocator.")
            return bool(self._pid)

        torch._C._has_mps = True
        torch._C._accelerator_isAllocatorInitialized = is_initialized
        torch._C._accelerator_getDeviceStats = self._read
        torch._C._mps_currentAllocatedMemory = lambda: current("allocated_bytes")
        torch._C._mps_driverAllocatedMemory = lambda: current("reserved_bytes")
        torch._C._mps_recommendedMaxMemory = lambda: CAPACITY

    def _new_stats(self):
        pools = ("all", "small_pool", "large_pool")
        names = _STATISTICS.get(self.kind, _STATISTICS["xpu"])
        stats = {name: {pool: _zeros() for pool in pools} for name in names}
        if self.kind == "cuda":
            stats |= {"num_alloc_retries": 0, "num_ooms": 0, "max_split_size": -1}
            stats |= {"oversize_allocations": _zeros(), "oversize_segments": _zeros()}
        return stats

    def _trespass(self, what):
        self.trespasses.append(what)
        return 0

    def _properties(self, index):
        return SimpleNamespace(name=self.model, total_memory=CAPACITY, uuid=self.uuids[index])

    def _read(self, index):
        if self._pid != os.getpid():
            self._trespass("read a device that this process has not initialised")
        self.before_reading()
        if self.allocator == "pluggable":
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
        return self.stats[index]

    def _reset_peaks(self, index):
        self._trespass("reset the peaks")
        for name in ("allocated_bytes", "reserved_bytes"):
            stat = self.stats[index][name]["all"]
            stat["peak"] = stat["current"]

    def initialise(self, *indices):
        self._pid = os.getpid()
        self.contexts.update(indices)
        if self.kind != "mps":
            self.backend._initialized = True

    def allocate(self, index, size, *, spike=0):
        """Take `size` more. For no time at all, `spike` is taken on top of that."""
        self.initialise(index)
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
