"""Describe PyTorch's devices, and try them out."""

from collections.abc import Iterator
from typing import Any

import attrs

from stormlog.plugin import Device, cuda_uuid


def describe(torch: Any, kind: str, index: int) -> Device:
    """This initialises the backend if the job has not, but creates no context."""
    name = f"{kind}:{index}"
    if kind == "mps":
        # Before PyTorch 2.5 the limit cannot be read.
        limit = getattr(torch.mps, "recommended_max_memory", None)
        return Device(name=name, capacity_bytes=limit() if limit else None, model="Apple GPU")
    properties = getattr(torch, kind).get_device_properties(index)
    uuid = str(getattr(properties, "uuid", ""))
    is_nvidia = kind == "cuda" and not torch.version.hip
    # AMD's cards that have no id all answer "XX", which would make them one device.
    if not uuid.removeprefix("5858").strip("0-"):
        # PyTorch 2.4 does not tell it, and without it nobody can say what is free on this GPU.
        uuid = (is_nvidia and cuda_uuid(index, properties.name)) or ""
    elif is_nvidia:
        # NVML's spelling, by which the two plugins' figures are matched.
        uuid = ("MIG-" if " MIG " in properties.name else "GPU-") + uuid
    device = Device(
        name=name, capacity_bytes=properties.total_memory, model=properties.name, uuid=uuid or None
    )
    # AMD's integrated GPUs may have a part of the RAM set aside, which the host does not count.
    is_integrated = is_nvidia and getattr(properties, "is_integrated", 0) == 1
    return attrs.evolve(device, integrated=True) if is_integrated else device


def accelerators(torch: Any) -> Iterator[Device]:
    for kind in ("cuda", "xpu", "mps"):
        backend = getattr(torch, kind)
        if backend.device_count() and (kind == "mps" or backend.is_available()):
            yield from (describe(torch, kind, index) for index in range(backend.device_count()))


def open_devices(torch: Any) -> Iterator[tuple[str, int]]:
    """Those on which the job may have memory. Asking starts none."""
    # `is_initialized` only tests flags, and is False in a fork of a process that was.
    if torch.cuda.is_initialized():
        # In some versions `device_count` would ask NVML or AMD's SMI, and keep the answer.
        indices = range(torch._C._cuda_getDeviceCount())
        # A rank sees all of its node's GPUs, and each reading builds some 30 dicts.
        yield from (("cuda", i) for i in indices if torch._C._cuda_hasPrimaryContext(i))
    if torch.xpu.is_initialized():
        yield from (("xpu", index) for index in range(torch.xpu.device_count()))


def built_for(torch: Any) -> str | None:
    """The accelerator that this build supports, whether or not the machine has one."""
    if torch.version.hip:
        return "ROCm"
    if torch.version.cuda:
        return "CUDA"
    return "XPU" if torch._C._has_xpu else "MPS" if torch._C._has_mps else None


def exercise(torch: Any, name: str) -> None:
    """A matrix product loads cuBLAS and a convolution loads cuDNN. Either can fail alone."""
    matrix = torch.ones(64, 64, device=name)
    image, kernel = torch.ones(1, 4, 16, 16, device=name), torch.ones(4, 4, 3, 3, device=name)
    results = {
        "matrix product": (matrix @ matrix, 64),
        "convolution": (torch.nn.functional.conv2d(image, kernel), 4 * 3 * 3),
    }
    for operation, (result, expected) in results.items():
        # Copying the result back waits for the device, which raises any error that is pending.
        if not (result.cpu() - expected).abs().max() < 0.5:
            raise RuntimeError(f"A {operation} on {name} gave a wrong result.")
