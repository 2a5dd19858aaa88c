"""Read the counters of XLA's allocators, once the job has started a backend."""

import atexit
import os
from typing import Any, Literal

from stormlog.jax._devices import accelerators, describe, is_asynchronous, statistics
from stormlog.plugin import (
    AllocatorSeen,
    DeviceSeen,
    FrameworkCollector,
    Readings,
    Series,
    Unmeasured,
)

NO_CPU_COUNTERS = "the framework has no counters for the CPU, so the process's total is used"
NO_COUNTERS = "its allocator keeps no statistics (see XLA_PYTHON_CLIENT_ALLOCATOR)"
_NO_POOL = "CUDA's asynchronous allocator has no limit, and XLA does not report its size"
_PAGED = "with unified memory, the driver moves its pages between the GPU and the host"

_UNIFIED = "TF_FORCE_UNIFIED_MEMORY"
_PREALLOCATE, _ALLOCATOR = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_SETTINGS = (_PREALLOCATE, _ALLOCATOR, *_FRACTIONS, _UNIFIED)

# XLA's `bytes_reserved` is something else: the memory that it holds is its pool.
_FIGURES: dict[str, tuple[str, Literal["gauge", "peak"]]] = {
    "bytes_in_use": ("allocated_bytes", "gauge"),
    "peak_bytes_in_use": ("allocated_peak_bytes", "peak"),
    "pool_bytes": ("reserved_bytes", "gauge"),
    "peak_pool_bytes": ("reserved_peak_bytes", "peak"),
}


class Allocators(FrameworkCollector):
    module_name, measures = "jax", "JAX's own memory"
    inline = True

    def __init__(self) -> None:
        self._series: dict[str, dict[str, Series]] = {}
        self._at_exit: Readings | None = None

    def attach(self, jax: Any) -> None:
        self.sink.watch_errors(jax.errors.JaxRuntimeError)
        # Registered after JAX's own handler, which destroys the backends, so it runs before it.
        self.undo.callback(atexit.unregister, atexit.register(self.guard(self._read_last)))

    def _read_last(self) -> None:
        self._at_exit = self.sample()

    def is_started(self, jax: Any) -> bool:
        return bool(self._at_exit or jax._src.xla_bridge._backends)

    def read(self, jax: Any) -> Readings:
        if self._at_exit is not None:
            return self._at_exit
        bridge = jax._src.xla_bridge
        # Every public call would start the backends, or wait minutes while the job starts them.
        if bridge._backend_lock.locked():
            return {}
        backends = dict(bridge._backends)
        if list(backends) == ["cpu"] and not bridge._backend_lock.locked():
            self.sink.declare(Unmeasured(what=self.measures, reason=NO_CPU_COUNTERS))
        readings: dict[Series, float | None] = {}
        for name, device in accelerators(backends):
            if name not in self._series:
                self._series[name] = self._first_seen(name, device)
            if wanted := self._series[name]:
                stats = statistics(device)
                readings |= {series: stats.get(key) for key, series in wanted.items()}
        return readings

    def _first_seen(self, name: str, device: Any) -> dict[str, Series]:
        stats = statistics(device)
        self.sink.declare(DeviceSeen(device=describe(name, device)))
        self.sink.declare(seen := _allocator(name, stats))
        if "bytes_in_use" not in stats:
            self.sink.declare(Unmeasured(what=f"JAX's memory on {name}", reason=NO_COUNTERS))
            return {}
        if is_asynchronous(name, stats):
            self.sink.declare(Unmeasured(what="the growth of JAX's pool", reason=_NO_POOL))
        if seen.unified:
            what = "how much of JAX's memory is on the GPU"
            self.sink.declare(Unmeasured(what=what, reason=_PAGED))
        return {key: Series(figure, name, kind=kind) for key, (figure, kind) in _FIGURES.items()}


def _allocator(name: str, stats: dict[str, int]) -> AllocatorSeen:
    limit, has_pool = stats.get("bytes_limit") or None, "pool_bytes" in stats
    grows = is_asynchronous(name, stats)
    preallocated = has_pool or bool(grows and limit)
    preallocated &= os.getenv(_PREALLOCATE) not in ("false", "False", "0")
    return AllocatorSeen(
        device=name,
        settings=" ".join(f"{key}={os.environ[key]}" for key in _SETTINGS if key in os.environ),
        limit_bytes=None if grows else limit,
        preallocated=preallocated,
        first_pool_bytes=limit if grows and preallocated else None,
        unified=has_pool and os.getenv(_UNIFIED, "").lower() in ("1", "true"),
        sharing_advice=f"Set {_PREALLOCATE}=false." if preallocated else None,
    )
