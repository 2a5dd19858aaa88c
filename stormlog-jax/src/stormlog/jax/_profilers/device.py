"""JAX's devices: which are meant, their meter, and what is known of them."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from stormlog._profilers.profiling import contained, is_installed, require, series_names
from stormlog._profilers.profiling.machine import is_apple_silicon, machine_info
from stormlog._profilers.profiling.meters import DeviceMeter, Meter, Source
from stormlog.jax import _devices
from stormlog.jax._allocators import NO_COUNTERS, NO_CPU_COUNTERS, Allocators


def resolve_devices(wanted: Any) -> list[Any]:
    """An index, a platform's name or "all", a device, a mesh, a sharding, or a list of those."""
    jax = require("jax")
    try:
        devices = list(dict.fromkeys(_find(jax, wanted)))
    except (RuntimeError, TypeError, IndexError):
        devices = []
    if not devices:
        known = ", ".join(f"{i} ({d.platform})" for i, d in enumerate(jax.local_devices()))
        raise ValueError(f"Unknown device {wanted!r}. JAX has these: {known}.")
    if len({device.platform for device in devices}) > 1:
        raise ValueError(f"The devices {wanted!r} are of several platforms. Choose one.")
    return devices


def _find(jax: Any, wanted: Any) -> Iterable[Any]:
    if isinstance(wanted, str):
        name = wanted.strip().lower()
        if name.isdecimal():
            return _find(jax, int(name))
        backend = {"all": None, "metal": "METAL"}.get(name, name)
        return jax.local_devices(backend=backend) if name else []
    if isinstance(wanted, jax.sharding.Sharding):
        return sorted(wanted.addressable_devices, key=lambda device: device.id)
    if isinstance(wanted, jax.sharding.Mesh):
        return list(wanted.local_devices)
    if hasattr(wanted, "memory_stats"):
        return [wanted]
    if isinstance(wanted, Iterable):
        return [device for part in wanted for device in resolve_devices(part)]
    return [jax.local_devices()[wanted]] if operator.index(wanted) >= 0 else []


def statistics(devices: Iterable[Any]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for device in devices:
        totals.update(_devices.statistics(device))
    return dict(totals)


@functools.cache
def _source() -> Source:
    return Source(Allocators())


def jax_meter(devices: list[Any]) -> Meter:
    first = devices[0]
    if first.platform == "cpu":
        return Meter("cpu", first.id, NO_CPU_COUNTERS)
    if not all("bytes_in_use" in statistics([device]) for device in devices):
        return Meter(first.platform, first.id, NO_COUNTERS)
    backends = require("jax.extend.backend").backends()
    known = _devices.accelerators(backends)
    names = [name for name, device in known if device in devices]
    meter = DeviceMeter(_source(), names, first.platform, first.id)
    meter.gauges = (series_names.RESERVED,) if "pool_bytes" in statistics([first]) else ()
    return meter


def waiter(devices: list[Any]) -> Callable[[], object]:
    """JAX computes after its calls have returned. A device runs its work in order, so we queue a
    tiny computation and wait for that. The host's memory holds all of its devices' arrays."""
    queues = [(device,) for device in devices]
    if devices[0].platform == "cpu":
        every = tuple(require("jax").local_devices(backend="cpu"))
        # There, work that spans devices has a queue of its own.
        queues = list({*((device,) for device in every), every})
    computations = []
    with contained():
        computations = [_tiny_computation(queue) for queue in queues]
    return lambda: [compute().block_until_ready() for compute in computations]


@functools.cache
def _tiny_computation(devices: tuple[Any, ...]) -> Callable[[], Any]:
    jax, sharding = require("jax"), require("jax.sharding")
    on_each = sharding.NamedSharding(sharding.Mesh(devices, ["all"]), sharding.PartitionSpec())
    with jax.ensure_compile_time_eval():
        operand = jax.device_put(True, on_each if len(devices) > 1 else devices[0])
    return functools.partial(jax.jit(jax.lax.bitwise_not).lower(operand).compile(), operand)


def get_device_info(device_index: Any = 0) -> dict[str, Any]:
    """A device's kind, platform and counters, or why it has no counters."""
    devices = resolve_devices(device_index)
    first, meter = devices[0], jax_meter(devices)
    return {
        "kind": first.device_kind,
        "platform": first.platform,
        "device_id": first.id,
        "process_index": first.process_index,
        "memory_stats_available": meter.on_device,
        "memory_stats": statistics(devices),
        "memory_stats_error": meter.reason,
        "client": str(first.client),
    }


def get_system_info() -> dict[str, Any]:
    """The machine, JAX's version and backend, and its first device."""
    if not is_installed("jax"):
        return machine_info() | {"jax_version": "Not installed", "jax_available": False}
    jax = require("jax")
    raw, devices = jax.default_backend(), jax.local_devices()
    backend = {
        "runtime_backend": raw.lower(),
        "raw_runtime_backend": raw,
        "jax_available": True,
        "is_gpu_build": raw == "gpu",
        "is_apple_silicon": is_apple_silicon(),
        "jax_metal_active": raw.lower() == "metal",
        "device_count": len(devices),
        "devices": [{"id": d.id, "kind": d.device_kind, "platform": d.platform} for d in devices],
    }
    found = {"jax_version": jax.__version__, "jax_available": True, "backend": backend}
    return machine_info() | found | {"device_info": get_device_info()}
