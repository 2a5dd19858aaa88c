"""TensorFlow's devices: which one is meant, its meter, and what is known of them."""

import functools
import re
import warnings
from typing import Any

import attrs

from stormlog._profilers.profiling import is_installed, require
from stormlog._profilers.profiling.machine import is_apple_silicon, machine_info
from stormlog._profilers.profiling.meters import DeviceMeter, Meter, Source
from stormlog.plugin import HOST, Readings
from stormlog.tensorflow._allocators import NO_CPU_COUNTERS, Allocators
from stormlog.tensorflow._devices import index_of, physical_by_logical

_NAME = re.compile(r"(?:.*/)?(?:(?:physical_)?device:)?([a-z]+)(?::(\d+))?", re.IGNORECASE)


@functools.cache
def _source() -> Source:
    return Source(Allocators())


class _TensorFlowMeter(DeviceMeter):
    gauges = ()

    def __init__(self, hardware_index: int, device_id: int) -> None:
        # The plugin learns the device's kind only when the job starts TensorFlow's runtime.
        self._suffix = f":{hardware_index}"
        super().__init__(_source(), [f"cuda{self._suffix}"], "tensorflow", device_id)

    def _sample(self) -> Readings:
        return {
            attrs.evolve(series, device=self.names[0]): value
            for series, value in super()._sample().items()
            if series.device != HOST and series.device.endswith(self._suffix)
        }


def _hardware(tf: Any, kind: str) -> list[int]:
    """For each logical device, the index of the one that it is part of. This starts no runtime."""
    return [index_of(physical) for physical in physical_by_logical(tf.config, kind)]


def tf_meter(device: str | None) -> tuple[str, Meter]:
    """The device's name in full, and its meter."""
    tf = require("tensorflow")
    has_gpu = bool(_hardware(tf, "GPU"))
    if device is None:
        device = "/GPU:0" if has_gpu else "/CPU:0"
    named = _NAME.fullmatch(str(device).strip())
    kind, index = (named[1].upper(), int(named[2] or 0)) if named else ("", 0)
    # Programs and command lines name it on any machine.
    if (kind, index) == ("GPU", 0) and not has_gpu:
        reason = "TensorFlow finds no GPU, so the host's figures are used"
        warnings.warn(f"{reason}.", RuntimeWarning, stacklevel=3)
        return "/CPU:0", Meter("tensorflow", reason=reason)
    hardware = _hardware(tf, kind) if kind in ("CPU", "GPU") else []
    if index >= len(hardware):
        known = [f"/{k}:{i}" for k in ("CPU", "GPU") for i in range(len(_hardware(tf, k)))]
        raise ValueError(f"Unknown device {device!r}. TensorFlow has these: {', '.join(known)}.")
    if kind == "CPU":
        return f"/CPU:{index}", Meter("tensorflow", reason=NO_CPU_COUNTERS)
    return f"/GPU:{index}", _TensorFlowMeter(hardware[index], index)


def get_system_info() -> dict[str, Any]:
    """The machine, TensorFlow's version and build, and its GPUs."""
    if not is_installed("tensorflow"):
        return machine_info() | {"tensorflow_version": "Not installed"}
    tf = require("tensorflow")
    build, gpus = tf.sysconfig.get_build_info(), tf.config.list_physical_devices("GPU")
    builds = {
        f"is_{n}_build": bool(build.get(f"is_{n}_build")) for n in ("cuda", "rocm", "tensorrt")
    }
    kind = next((name for name in ("cuda", "rocm") if builds[f"is_{name}_build"]), "metal")
    models = [tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus]
    devices = [{"id": i, "name": models[i] or gpu.name} for i, gpu in enumerate(gpus)]
    return machine_info() | {
        "tensorflow_version": tf.__version__,
        "tf_build_cuda": builds["is_cuda_build"],
        "tf_cuda_version": build.get("cuda_version", "N/A"),
        "tf_cudnn_version": build.get("cudnn_version", "N/A"),
        "gpu": {"available": bool(gpus), "count": len(gpus), "devices": devices}
        | ({} if gpus else {"error": "No GPU devices found"}),
        "backend": {
            "is_apple_silicon": is_apple_silicon(),
            "hardware_gpu_detected": bool(gpus) or is_apple_silicon(),
            "runtime_gpu_count": len(gpus),
            "runtime_backend": kind if gpus else "cpu",
            **builds,
        },
    }
