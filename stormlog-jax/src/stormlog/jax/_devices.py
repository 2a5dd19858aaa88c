"""Describe JAX's devices, and try them out."""

from collections.abc import Iterator, Mapping
from typing import Any

from stormlog.plugin import Device, cuda_uuid

# PyTorch calls an AMD GPU `cuda` too.
_KINDS = {"gpu": "cuda", "rocm": "cuda"}


def accelerators(backends: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """This process's devices other than the CPU, by name. Only they have counters."""
    for platform, backend in backends.items():
        if platform == "cpu":
            continue
        devices = backend.local_devices()
        # `id` runs over all hosts. This is CUDA's ordinal, but two TPU cores may share it.
        indices = [getattr(device, "local_hardware_id", None) for device in devices]
        distinct = None not in indices and len(set(indices)) == len(devices)
        for position, device in enumerate(devices):
            index = indices[position] if distinct else position
            yield f"{_KINDS.get(platform, platform.lower())}:{index}", device


def name_of(device: Any) -> str:
    known = accelerators({device.platform: device.client})
    return next((name for name, each in known if each == device), f"{device.platform}:{device.id}")


def statistics(device: Any) -> dict[str, int]:
    """The counters that the device's allocator keeps, which may be none. XLA's unknown is -1."""
    try:
        stats = device.memory_stats() or {}
    except RuntimeError:  # some versions take an allocator without counters for an internal error
        return {}
    return {name: value for name, value in stats.items() if value >= 0}


def is_asynchronous(name: str, stats: Mapping[str, int]) -> bool:
    """Whether CUDA keeps the pool, as with `cuda_async`. It then grows past `bytes_limit`."""
    return name.startswith("cuda") and "bytes_in_use" in stats and "pool_bytes" not in stats


def describe(name: str, device: Any) -> Device:
    """The capacity is the allocator's limit, which binds before the hardware's does."""
    stats = statistics(device)
    limit = None if is_asynchronous(name, stats) else stats.get("bytes_limit")
    kind, _, index = name.partition(":")
    uuid = cuda_uuid(int(index), device.device_kind) if kind == "cuda" else None
    return Device(name=name, capacity_bytes=limit or None, model=device.device_kind, uuid=uuid)


def exercise(jax: Any, device: Any) -> None:
    """A matrix product loads cuBLAS and a convolution loads cuDNN. Either can fail alone."""
    with jax.default_device(device):
        ones = jax.numpy.ones
        product = ones((64, 64)) @ ones((64, 64))
        convolved = jax.lax.conv(ones((1, 4, 16, 16)), ones((4, 4, 3, 3)), (1, 1), "VALID")
        # Reading a result waits for the device, which raises any error that is pending.
        results = float(product.min()), float(convolved.min())
    if abs(results[0] - 64) + abs(results[1] - 4 * 3 * 3) > 0.5:
        raise RuntimeError(f"A matrix product and a convolution gave {results}, not (64, 36).")
