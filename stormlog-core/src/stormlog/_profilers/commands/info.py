"""`info`."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from stormlog._base.lazy import is_installed, require
from stormlog._process.host.process import read_memory
from stormlog._profilers.commands.arguments import JAX, TENSORFLOW, TORCH
from stormlog._profilers.commands.console import USAGE, CommandError, say
from stormlog._profilers.commands.own_process import has_torch_accelerator
from stormlog._profilers.formats.files import system_info
from stormlog._profilers.profiling.units import format_bytes
from stormlog.jax._profilers import device as jax_device
from stormlog.tensorflow._profilers import device as tf_device
from stormlog.torch._profilers import device as torch_device

_TITLES = {TORCH: "Stormlog", TENSORFLOW: "TensorFlow Stormlog", JAX: "JAX Stormlog"}
_SPELLINGS = {"tensorflow": "TensorFlow", "pytorch": "PyTorch", "rocm": "ROCm", "cudnn": "cuDNN"}
_CAPITALS = ("cpu", "gpu", "cuda", "mps", "jax", "tf", "gb", "id", "rss")
_DETAILS = ("architecture", "cpu_count_logical", "memory_available", "memory_percent")


def run(options: Namespace) -> int:
    found = environment(options)
    shown = dict(found["system"])
    if options.tool == TORCH:
        shown = {
            name: value for name, value in shown.items() if options.detailed or name not in _DETAILS
        }
        if memory := read_memory(os.getpid()):
            shown["process_rss"] = format_bytes(memory.rss_bytes)
        shown["gpu"] = found["gpu"]
    say(f"{_TITLES[options.tool]} - System Information", "=" * 50, *_lines(shown))
    return 0


def environment(options: Namespace) -> dict[str, Any]:
    """The content of a bundle's environment.json."""
    unmeasured = {"fragmentation": {"note": "see diagnostic_summary.json"}}
    if options.tool == TENSORFLOW:
        system = tf_device.get_system_info()
        return {"system": system, "gpu": system.get("gpu"), **unmeasured}
    if options.tool == JAX:
        system = jax_device.get_system_info()
        parts = {"backend": system.get("backend"), "device": system.get("device_info")}
        return {"system": system, **parts, **unmeasured}
    has_torch = is_installed("torch")
    on_device = has_torch_accelerator(options.device)
    backend = torch_device.detect_torch_runtime_backend() if on_device else "cpu"
    system = system_info() | {
        "torch_available": has_torch,
        "pytorch_version": str(require("torch").__version__) if has_torch else "Not installed",
        "cuda_available": backend in ("cuda", "rocm"),
        "rocm_available": backend == "rocm",
        "mps_available": backend == "mps",
        "detected_backend": backend,
    }
    try:
        gpu = torch_device.get_gpu_info(options.device) if has_torch else {"error": "No PyTorch"}
    except ValueError as error:
        raise CommandError(str(error), USAGE) from None
    return {"system": system, "gpu": gpu, **unmeasured}


def _lines(facts: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in facts.items():
        words = (
            _SPELLINGS.get(w, w.upper() if w in _CAPITALS else w.title()) for w in name.split("_")
        )
        label = f"{indent}{' '.join(words)}:"
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, Mapping):
            yield from [label, *_lines(value, indent + "  ")] if value else ()
        elif isinstance(value, int) and "memory" in name and value > 1024:
            yield f"{label} {format_bytes(value)}"
        elif value is not None:
            yield f"{label} {value:.2f}" if isinstance(value, float) else f"{label} {value}"
