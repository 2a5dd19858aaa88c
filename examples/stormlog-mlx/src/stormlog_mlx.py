"""A Stormlog plugin for MLX. Every process of a job imports this, so it must not import MLX."""

import re
from collections.abc import Callable
from typing import Any

from stormlog.plugin import (
    HOST,
    Advice,
    Buffer,
    Collector,
    Contents,
    Device,
    DeviceSeen,
    FailedRequest,
    FrameworkCollector,
    Inspector,
    Readings,
    Role,
    Series,
    hookimpl,
    is_installed,
    loaded,
    read_before_reset,
)

GPU = "mlx:0"

_REFUSED = re.compile(
    r"\[(?:metal::)?malloc(?:_or_wait)?\] (?:Attempting|Unable) to allocate (?P<bytes>\d+) bytes"
)
_COMMAND_FAILED = "[METAL] Command buffer execution failed: Insufficient Memory"


def device_name() -> str:
    """Where arrays lie. A build with a GPU takes them all from that GPU's allocator."""
    return HOST if loaded("mlx.core", "default_device")().type.name == "cpu" else GPU


class Memory(FrameworkCollector):
    """Samples the counters of MLX's allocator."""

    module_name = "mlx.core"
    measures = "MLX's own memory"
    # The counters are quick to read, so a phase gets them at both its ends.
    inline = True

    def __init__(self) -> None:
        self.device: str | None = None

    def attach(self, mx: Any) -> None:
        read_before_reset(mx, "reset_peak_memory")
        if device_name() == HOST:
            self.device = HOST
            return
        # To read the counters would start the GPU, so wait until the job has computed something.
        evaluate, note = mx.eval, self.guard(self.note_gpu)

        def evaluate_and_note(*arrays: object) -> None:
            evaluate(*arrays)
            note(mx)

        self.patch(mx, "eval", evaluate_and_note)

    def note_gpu(self, mx: Any) -> None:
        if self.device is None:
            self.device, about = GPU, mx.device_info()
            capacity = about.get("max_recommended_working_set_size") or about.get("total_memory")
            gpu = Device(name=GPU, capacity_bytes=capacity, model=about.get("device_name"))
            self.sink.declare(DeviceSeen(device=gpu))

    def is_started(self, mx: Any) -> bool:
        return self.device == GPU

    def read(self, mx: Any) -> Readings | None:
        if self.device is None:
            return None
        active = mx.get_active_memory()
        return {
            Series("allocated_bytes", self.device): active,
            Series("allocated_peak_bytes", self.device, kind="peak"): mx.get_peak_memory(),
            Series("reserved_bytes", self.device): active + mx.get_cache_memory(),
        }


class Arrays(Inspector):
    """Sizes MLX's arrays, so that a leak of them gets a holder and a line."""

    # An array's shape and type never change, and to read them does not release the GIL.
    is_safe_beside_the_job = True

    def reader(self, cls: type) -> Callable[[object], Contents] | None:
        return self.read if cls is loaded("mlx.core", "array") else None

    def read(self, array: Any) -> Contents:
        # To ask for the address would compute the array, so each counts as if it shared nothing.
        buffer = Buffer(
            device=device_name(), address=id(array), size_bytes=array.nbytes, may_be_shared=True
        )
        return Contents(buffers=[buffer], referents={})

    def role(self, cls: type) -> Role | None:
        if _inherits(cls, "mlx.optimizers.optimizers", "Optimizer"):
            return "optimizer state"
        return "parameters" if _inherits(cls, "mlx.nn.layers.base", "Module") else None


def _inherits(cls: type, module: str, name: str) -> bool:
    base = loaded(module, name)
    return base is not None and issubclass(cls, base)


@hookimpl
def stormlog_collectors() -> list[Collector]:
    return [Memory()]


@hookimpl
def stormlog_inspectors() -> list[Inspector]:
    return [Arrays()]


@hookimpl
def stormlog_out_of_memory(error: BaseException) -> FailedRequest | None:
    # MLX has no class of its own for these, so its words are all there is to go by.
    if type(error) is not RuntimeError or loaded("mlx.core", "array") is None:
        return None
    if refused := _REFUSED.match(str(error)):
        return FailedRequest(device=device_name(), requested_bytes=int(refused["bytes"]))
    return FailedRequest(device=GPU) if str(error).startswith(_COMMAND_FAILED) else None


@hookimpl
def stormlog_advice() -> list[Advice]:
    remedies = {
        "container": "Pass what you keep to mx.eval(), or it keeps all its inputs too.",
        "kept_numbers": "For a loss or a metric, keep loss.item().",
        "native": "An MLX array that was never computed keeps all its inputs, so pass running"
        " totals to mx.eval() at each step. To bound MLX's cache, call mx.set_cache_limit().",
        "live_tensors": "Call mx.eval() once a step, and wrap large layers in mx.checkpoint.",
    }
    return [Advice(packages=("mlx",), cause=cause, text=text) for cause, text in remedies.items()]


@hookimpl
def stormlog_idle_reason() -> str | None:
    return None if is_installed("mlx.core") else "MLX is not installed"
