"""Describe TensorFlow's devices, and try them out."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs

from stormlog.plugin import Device, cuda_uuid

_WITHOUT_MEMORY = ("CPU", "TPU_SYSTEM", "XLA_CPU", "XLA_GPU")


@attrs.frozen
class Accelerator:
    device: Device
    # TensorFlow's names for it, such as "GPU:0". There are several if the job has split it.
    parts: tuple[str, ...]
    # The job has called `set_memory_growth`.
    grows: bool


def named_devices(context: Any) -> Iterator[tuple[Any, str, tuple[str, ...]]]:
    """Each physical accelerator with our name for it, and its parts. No driver is asked."""
    next_index: Counter[str] = Counter()
    for physical in context.get_visible_devices():
        kind = physical.device_type
        if kind in _WITHOUT_MEMORY:
            continue
        count = len(context.get_logical_device_configuration(physical) or [physical])
        parts = tuple(f"{kind}:{next_index[kind] + part}" for part in range(count))
        next_index[kind] += count
        # Apple's and Intel's plugins call their devices GPU too.
        cuda = kind == "GPU" and physical not in context._pluggable_devices
        index = int(physical.name.rpartition(":")[2])
        yield physical, f"{'cuda' if cuda else kind.lower()}:{index}", parts


def accelerators(context: Any) -> list[Accelerator]:
    """The local ones of an initialised context, numbered as the driver numbers them."""
    limits = _limits(context)
    found = []
    for physical, name, parts in named_devices(context):
        kind, _, index = name.partition(":")
        cuda = kind == "cuda"
        model = context.get_device_details(physical).get("device_name")
        device = Device(
            name=name,
            capacity_bytes=sum(limits.get(part, 0) for part in parts) or None if cuda else None,
            model=model,
            uuid=cuda_uuid(int(index), model) if cuda else None,
        )
        found.append(Accelerator(device, parts, bool(context._memory_growth_map.get(physical))))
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
