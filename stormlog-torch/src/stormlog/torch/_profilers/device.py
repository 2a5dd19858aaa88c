"""PyTorch's accelerators: which one is meant, its meter and collector, and what is known of it."""

import functools
import math
import pickle
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stormlog._profilers.profiling import require, series_names
from stormlog._profilers.profiling.collectors import (
    DeviceMemoryCapabilities,
    DeviceMemoryCollector,
    DeviceMemorySample,
    MeterCollector,
)
from stormlog._profilers.profiling.meters import DeviceMeter, Source
from stormlog.plugin import Readings, StormlogError
from stormlog.torch._allocators import Allocators
from stormlog.torch._devices import describe
from stormlog.torch._locks import statistics
from stormlog.torch._snapshots import with_snapshot

_LONGEST_SNAPSHOT_S = 60.0


def detect_torch_runtime_backend() -> str:
    """What PyTorch can use here: "cuda", "rocm", "mps" or "cpu"."""
    torch = require("torch")
    if torch.cuda.is_available():
        return "rocm" if torch.version.hip else "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _resolve(device: Any) -> Any:
    torch, backend = require("torch"), detect_torch_runtime_backend()
    kind = "cuda" if backend == "rocm" else backend
    instead = "For the process's memory, use CPUMemoryProfiler or CPUMemoryTracker."
    wanted = None
    if device is not None:
        try:
            wanted = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"Unknown device {device!r}: {error}") from None
        if wanted.type not in ("cuda", "mps"):
            raise ValueError(f"Only CUDA, ROCm and MPS are supported, not {wanted}. {instead}")
    if kind == "cpu":
        raise RuntimeError(f"No supported accelerator is available. {instead}")
    index = wanted.index if wanted is not None else None
    if index is None:
        index = torch.cuda.current_device() if kind == "cuda" else 0
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if index >= count or (wanted is not None and wanted.type != kind):
        raise ValueError(f"Unknown device {device!r}: PyTorch has {count} of type {kind}.")
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


@functools.cache
def _source(kind: str) -> Source:
    # Whoever asks for a figure gets it, however long the allocator is locked.
    return Source(Allocators({kind}, patience_s=None))


class TorchMeter(DeviceMeter):
    device: Any

    def __init__(self, device: Any) -> None:
        self.torch, self.device = require("torch"), _resolve(device)
        kind, index = self.device.type, self.device.index or 0
        super().__init__(_source(kind), [f"{kind}:{index}"], detect_torch_runtime_backend(), index)
        described = describe(self.torch, kind, index)
        self._source.capacities[described.name] = described.capacity_bytes
        self.is_cuda = kind == "cuda"
        self.is_native = self.is_cuda and self.torch.cuda.get_allocator_backend() == "native"
        if not self.is_native:
            self.gauges = (series_names.ALLOCATED, series_names.RESERVED)
        self.wait = self._synchronize

    def _synchronize(self) -> None:
        if not self.is_cuda:
            self.torch.mps.synchronize()
        elif not self.torch.cuda.is_current_stream_capturing():
            self.torch.cuda.synchronize(self.device)

    def details(self) -> dict[str, int]:
        """`active` now, and the bytes ever `allocated` and `freed`. Only one allocator has them."""
        if not (self.is_native and (stats := statistics(self.torch, "cuda", self.device_id, None))):
            return {}
        totals = stats["allocated_bytes"]["all"]
        active = stats["active_bytes"]["all"]["current"]
        return {"active": active, "allocated": totals["allocated"], "freed": totals["freed"]}


class TorchCollector(MeterCollector):
    meter: TorchMeter

    def __init__(self, device: Any) -> None:
        meter = TorchMeter(device)
        super().__init__(meter, f"stormlog.{meter.backend}_tracker")
        self._keeps_history = False

    def sample_of(self, readings: Readings) -> DeviceMemorySample:
        meter, sample = self.meter, super().sample_of(readings)
        if not meter.is_cuda:
            return sample
        free, total = meter.torch.cuda.mem_get_info(meter.device_id)
        sample = replace(sample, used_bytes=total - free, free_bytes=free, total_bytes=total)
        return replace(sample, active_bytes=meter.details().get("active"))

    def capabilities(self) -> DeviceMemoryCapabilities:
        return replace(
            super().capabilities(),
            supports_device_free=self.meter.is_cuda,
            supports_allocator_active=self.meter.is_native,
            supports_native_allocator_history=self.meter.is_native,
        )

    def start_history(self, max_entries: int) -> None:
        torch = self.meter.torch
        # A second call would replace the job's own settings, and stopping would erase its history.
        if not getattr(torch._C, "_cuda_isHistoryEnabled", bool)():
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=max_entries)
            self._keeps_history = True

    def stop_history(self) -> None:
        if self._keeps_history:
            self._keeps_history = False
            self.meter.torch.cuda.memory._record_memory_history(enabled=None)

    def save_history(self, bundle: Path) -> None:
        def save(snapshot: dict[str, Any]) -> None:
            (bundle / "cuda_allocator_snapshot.pickle").write_bytes(pickle.dumps(snapshot))

        torch = self.meter.torch
        if not self._keeps_history:
            # The job's own history may have C++ stacks. It asked for the file, with a copy or not.
            with suppress(StormlogError):
                with_snapshot(torch, save, longest_s=_LONGEST_SNAPSHOT_S, most_entries=math.inf)
                return
        save(torch.cuda.memory._snapshot())


def build_device_memory_collector(device: Any = None) -> DeviceMemoryCollector:
    """The collector for one of PyTorch's accelerators. With none, it raises RuntimeError."""
    return TorchCollector(device)


def get_gpu_info(device: Any = None) -> dict[str, Any]:
    """A CUDA device's model, capacity and use, or `{"error": ...}` if there is no CUDA."""
    torch = require("torch")
    if not torch.cuda.is_available():
        return {"error": "CUDA is not available"}
    meter = TorchMeter(device)
    properties, readings = torch.cuda.get_device_properties(meter.device_id), meter.read()
    return {
        "device_id": meter.device_id,
        "device_name": properties.name,
        "device_capability": (properties.major, properties.minor),
        "total_memory": properties.total_memory,
        "multiprocessor_count": properties.multi_processor_count,
        "cuda_version": torch.version.cuda,
        "pytorch_version": str(torch.__version__),
        "allocated_memory": meter.level(readings),
        "reserved_memory": meter.total(readings, series_names.RESERVED),
        "max_memory_allocated": meter.total(readings, series_names.ALLOCATED_PEAK),
        "max_memory_reserved": meter.total(readings, series_names.RESERVED_PEAK),
    }
