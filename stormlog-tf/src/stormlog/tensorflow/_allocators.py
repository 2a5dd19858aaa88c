"""Read the counters of TensorFlow's allocators, once the job has started its runtime."""

import os
from typing import Any

from stormlog.plugin import (
    HOST,
    AllocatorSeen,
    DeviceSeen,
    FrameworkCollector,
    Readings,
    Series,
    Unmeasured,
    read_before_reset,
    series_names,
)
from stormlog.tensorflow._devices import ALLOCATOR, Accelerator, accelerators, gpu_allocator

NO_CPU_COUNTERS = "the framework counts only part of its CPU memory, so the process's total is used"
NO_POOL = "TensorFlow does not report the size of its pool"
_SPLIT = "it is split into logical devices, so this is the highest sample"
_ERRORS = "TensorFlow's caught out-of-memory errors"
_PAGED = "with unified memory, the driver moves its pages between the GPU and the host"
_GROWTH, _FIRST_POOL = "TF_FORCE_GPU_ALLOW_GROWTH", "TF_CUDA_MALLOC_ASYNC_SUPPORTED_PREALLOC"
_SETTINGS = (_GROWTH, ALLOCATOR, _FIRST_POOL)

_POOLED, _POOLED_PEAK = Series(series_names.POOLED), Series(series_names.POOLED_PEAK, kind="peak")


class Allocators(FrameworkCollector):
    module_name, measures = "tensorflow.python.eager.context", "TensorFlow's own memory"
    inline = True

    def __init__(self) -> None:
        self._has_host_pool = False
        # By device, the names under which TensorFlow has counters for it.
        self._counted: dict[str, tuple[str, ...]] | None = None

    def start(self) -> None:
        super().start()
        self.when_imported("tensorflow.python.framework.errors_impl", self._watch, _ERRORS)

    def _watch(self, errors: Any) -> None:
        self.sink.watch_errors(errors.ResourceExhaustedError)

    def attach(self, contexts: Any) -> None:
        read_before_reset(getattr(contexts, "Context", None), "reset_memory_stats")

    def is_started(self, contexts: Any) -> bool:
        context = contexts.context_safe()
        return context is not None and bool(context._initialized)

    def read(self, contexts: Any) -> Readings:
        # Any question to a context that is not running would start it, and fix the job's settings.
        if (context := contexts.context_safe()) is None or not context._initialized:
            self._counted = None
            return {}
        counted = self._counted
        if counted is None:
            counted = self._counted = self._survey(context)
        readings: dict[Series, float | None] = {}
        for name, parts in counted.items():
            answers = [context.get_memory_info(part) for part in parts]
            readings[Series("allocated_bytes", name)] = sum(part["current"] for part in answers)
            # The marks of a split device were not set at the same moment, so they do not add.
            if len(answers) == 1:
                readings[Series("allocated_peak_bytes", name, kind="peak")] = answers[0]["peak"]
        if self._has_host_pool:
            pool = context.get_memory_info("CPU:0")
            readings |= {_POOLED: pool["current"], _POOLED_PEAK: pool["peak"]}
        return readings

    def _survey(self, context: Any) -> dict[str, tuple[str, ...]]:
        counted: dict[str, tuple[str, ...]] = {}
        found = accelerators(context)
        for accelerator in found:
            name = accelerator.device.name
            self.sink.declare(DeviceSeen(device=accelerator.device))
            if _has_counters(context, accelerator.parts[0]):
                counted[name] = accelerator.parts
                self.sink.declare(seen := _allocator(context, accelerator))
                if seen.unified:
                    what = "how much of TensorFlow's memory is on the GPU"
                    self.sink.declare(Unmeasured(what=what, reason=_PAGED))
                self.sink.declare(Unmeasured(what="TensorFlow's reserved memory", reason=NO_POOL))
                if accelerator.parts[1:]:
                    self.sink.declare(Unmeasured(what=f"the exact peak on {name}", reason=_SPLIT))
            else:
                reason = "its allocator keeps no statistics"
                self.sink.declare(Unmeasured(what=f"TensorFlow's memory on {name}", reason=reason))
        self._has_host_pool = _has_counters(context, "CPU:0")
        if counts_on_cpu(context):
            counted[HOST] = ("CPU:0",)
        elif not found:
            self.sink.declare(Unmeasured(what=self.measures, reason=NO_CPU_COUNTERS))
        return counted


def _allocator(context: Any, accelerator: Accelerator) -> AllocatorSeen:
    limit, first = accelerator.device.capacity_bytes, None
    # The variable overrides what the job asked for, either way.
    grows = {"true": True, "false": False}.get(os.getenv(_GROWTH, ""), accelerator.grows)
    remedy = f"Set {_GROWTH}=true"
    if gpu_allocator(context) == "cuda_malloc_async":
        asked, remedy = os.getenv(_FIRST_POOL, ""), f"Unset {_FIRST_POOL}"
        if asked == "-1":
            first = accelerator.allowance_bytes
        elif asked.isdecimal():
            # CUDA gives back what exceeds the allowance.
            first = min(int(asked), accelerator.allowance_bytes or 0) or None
    preallocated = bool(first or (limit and not grows))
    options = context._config and context._config.gpu_options
    unified = options and (
        options.per_process_gpu_memory_fraction > 1 or options.experimental.use_unified_memory
    )
    return AllocatorSeen(
        device=accelerator.device.name,
        settings=" ".join(f"{key}={os.environ[key]}" for key in _SETTINGS if key in os.environ),
        limit_bytes=limit,
        preallocated=preallocated,
        first_pool_bytes=first,
        unified=bool(limit and unified),
        aliases=accelerator.parts,
        sharing_advice=(
            f"{remedy}, or if TensorFlow only feeds data, call"
            " tf.config.set_visible_devices([], 'GPU') first."
            if preallocated
            else None
        ),
    )


def counts_on_cpu(context: Any) -> bool:
    """oneDNN's allocator answers too, but leaves out every small tensor."""
    asked_for = os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("1", "true")
    return asked_for and _has_counters(context, "CPU:0")


def _has_counters(context: Any, part: str) -> bool:
    try:
        context.get_memory_info(part)
    except ValueError:
        return False
    return True
