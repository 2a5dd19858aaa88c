"""Describe TensorFlow's devices, and try them out."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs

from stormlog.plugin import Device, cuda_uuid

_WITHOUT_MEMORY = ("CPU", "TPU_SYSTEM", "XLA_CPU", "XLA_GPU")
ALLOCATOR = "TF_GPU_ALLOCATOR"


@attrs.frozen
class Accelerator:
    device: Device
    # TensorFlow's names for it, such as "GPU:0". There are several if the job has split it.
    parts: tuple[str, ...]
    # The job has called `set_memory_growth`.
    grows: bool
    # What TensorFlow means to take. Only with its own allocator is that the device's capacity too.
    allowance_bytes: int | None


def named_devices(context: Any) -> Iterator[tuple[Any, str, tuple[str, ...]]]:
    """Each physical accelerator with our name for it, and its parts. No driver is asked."""
    parts: dict[Any, list[str]] = {}
    next_index: Counter[str] = Counter()
    for physical in physical_by_logical(context):
        kind = physical.device_type
        if kind not in _WITHOUT_MEMORY:
            parts.setdefault(physical, []).append(f"{kind}:{next_index[kind]}")
            next_index[kind] += 1
    for physical, names in parts.items():
        kind = physical.device_type
        # Apple's and Intel's plugins call their devices GPU too.
        cuda = kind == "GPU" and physical not in context._pluggable_devices
        yield physical, f"{'cuda' if cuda else kind.lower()}:{index_of(physical)}", tuple(names)


def physical_by_logical(config: Any, kind: str | None = None) -> list[Any]:
    """For each logical device in turn, the one that it is part of.

    TensorFlow numbers them by any ordinals that the job gave, and then in the driver's order,
    whatever the order in `set_visible_devices`. `config` is `tf.config` or a context.
    """
    places = [
        (getattr(part, "experimental_device_ordinal", None) or 0, index_of(physical), physical)
        for physical in config.get_visible_devices(kind)
        for part in config.get_logical_device_configuration(physical) or [None]
    ]
    return [physical for *_, physical in sorted(places)]


def index_of(physical: Any) -> int:
    return int(physical.name.rpartition(":")[2])


def gpu_allocator(context: Any) -> str:
    """Its name in `TF_GPU_ALLOCATOR`. Any but CUDA's two means TensorFlow's own."""
    if (name := os.getenv(ALLOCATOR)) in ("cuda_malloc", "cuda_malloc_async", "memory_guard"):
        return "bfc" if name == "memory_guard" else name
    is_asked = context._config and context._config.gpu_options.experimental.use_cuda_malloc_async
    return "cuda_malloc_async" if is_asked else "bfc"


def accelerators(context: Any) -> list[Accelerator]:
    """The local ones of an initialised context, numbered as the driver numbers them."""
    limits = _limits(context)
    found = []
    for physical, name, parts in named_devices(context):
        kind, _, index = name.partition(":")
        cuda = kind == "cuda"
        model = context.get_device_details(physical).get("device_name")
        allowance = sum(limits.get(part, 0) for part in parts) or None if cuda else None
        device = Device(
            name=name,
            capacity_bytes=allowance if gpu_allocator(context) == "bfc" else None,
            model=model,
            uuid=cuda_uuid(int(index), model) if cuda else None,
        )
        grows = context._memory_growth_map.get(physical) or (
            context._config and context._config.gpu_options.allow_growth
        )
        found.append(Accelerator(device, parts, bool(grows), allowance))
    return found


def _limits(context: Any) -> dict[str, int]:
    """Each allocator's limit. `list_local_devices` has them too, but creates the devices anew."""
    eager = sys.modules["tensorflow.python.pywrap_tfe"]
    session = sys.modules["tensorflow.python.client.pywrap_tf_session"]
    devices = eager.TFE_ContextListDevices(context._handle)
    try:
        # A cluster's other tasks have a GPU:0 too. The local devices come first.
        return {
            eager.TF_DeviceListName(devices, index).rpartition("device:")[2]: (
                session.TF_DeviceListMemoryBytes(devices, index)
            )
            for index in reversed(range(eager.TF_DeviceListCount(devices)))
        }
    finally:
        eager.TF_DeleteDeviceList(devices)


def exercise(tf: Any, name: str) -> None:
    """A matrix product loads cuBLAS and a convolution loads cuDNN. Either can fail alone."""
    # Otherwise what the device cannot do is quietly done on the CPU.
    tf.config.set_soft_device_placement(False)
    with tf.device(name):
        product = tf.ones((64, 64)) @ tf.ones((64, 64))
        convolved = tf.nn.conv2d(tf.ones((1, 16, 16, 4)), tf.ones((3, 3, 4, 4)), 1, "VALID")
    results = float(product.numpy().min()), float(convolved.numpy().min())
    if abs(results[0] - 64) + abs(results[1] - 4 * 3 * 3) > 0.5:
        raise RuntimeError(f"A matrix product and a convolution gave {results}, not (64, 36).")
