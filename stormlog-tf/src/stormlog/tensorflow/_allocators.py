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
from stormlog.tensorflow._devices import Accelerator, accelerators

NO_CPU_COUNTERS = "the framework counts only part of its CPU memory, so the process's total is used"
NO_POOL = "TensorFlow does not report the size of its pool"
_SPLIT = "it is split into logical devices, so this is the highest sample"
_ERRORS = "TensorFlow's caught out-of-memory errors"
_GROWTH, _ALLOCATOR = "TF_FORCE_GPU_ALLOW_GROWTH", "TF_GPU_ALLOCATOR"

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
                self.sink.declare(_allocator(accelerator))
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


def _allocator(accelerator: Accelerator) -> AllocatorSeen:
    # The variable overrides what the job asked for, either way.
    grows = {"true": True, "false": False}.get(os.getenv(_GROWTH, ""), accelerator.grows)
    limit = accelerator.device.capacity_bytes
    preallocated = bool(limit) and not grows and _ALLOCATOR not in os.environ
    return AllocatorSeen(
        device=accelerator.device.name,
        settings=" ".join(f"{k}={os.environ[k]}" for k in (_GROWTH, _ALLOCATOR) if k in os.environ),
        limit_bytes=limit,
        preallocated=preallocated,
        sharing_advice=(
            f"Set {_GROWTH}=true, or if TensorFlow only feeds data, call"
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
