"""Let a job that asks for CUDA run on any machine, and use memory as it would there.

Autograd cannot run on fake CUDA tensors without a GPU. So `cuda:N` becomes `cpu:N`, which fake
tensors keep apart from `cpu`, and the operations that CUDA does differently are replaced.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stormlog.plugin import patched_for_thread
from stormlog.torch._estimate.cuda_functions import REPLACED

_ACCELERATOR = re.compile(r"(?:cuda|mps|xpu)(?::(\d+))?")
_CUDA_TYPE = re.compile(r"torch\.cuda\.(\w+Tensor)")
_NO_EFFECT = ("reset_peak_memory_stats", "set_device", "synchronize")
_WITHOUT_A_GPU: dict[str, Any] = {
    **dict.fromkeys(_NO_EFFECT, lambda *_, **__: None),
    "current_device": lambda: 0,
}


def is_gpu(device: Any) -> bool:
    return bool(device.type == "cpu" and device.index is not None)


def stand_in(device: Any) -> Any:
    """The stand-in for an accelerator. Anything else is returned as it is."""
    if isinstance(device, int) and not isinstance(device, bool):
        return torch.device("cpu", device)
    match = isinstance(device, str | torch.device) and _ACCELERATOR.fullmatch(str(device))
    return torch.device("cpu", int(match[1] or 0)) if match else device


def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call one of PyTorch's Python functions as a GPU would run it."""
    name = getattr(func, "__name__", "")
    if name in ("pin_memory", "share_memory_"):
        return args[0]
    if name == "cuda":
        return args[0].to(stand_in((*args[1:], kwargs.get("device"))[0] or 0))
    if func is torch.device and args and type(args[0]) is int:
        return torch.device("cuda", args[0])
    if name in ("new", "new_tensor") and kwargs.get("device") is None and is_gpu(args[0].device):
        return func(*args, **kwargs).to(args[0].device)
    if name == "type" and args[1:] and (kind := _CUDA_TYPE.search(str(args[1]))):
        return args[0].to(stand_in(0), getattr(torch, kind[1]).dtype)
    if func is torch.Tensor.to and len(args) > 1:
        args = (args[0], stand_in(args[1]), *args[2:])
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    if kwargs.get("device") is not None and func is not torch.device:
        device = stand_in(kwargs["device"])
        result = func(*args, **{**kwargs, "device": device})
        # `torch.tensor` makes a real tensor first, which forgets the index.
        return result.to(device) if name in ("tensor", "as_tensor", "asarray") else result
    first = args[0] if args else None
    if name in REPLACED and isinstance(first, torch.Tensor) and is_gpu(first.device):
        return REPLACED[name](func, *args, **kwargs)
    return func(*args, **kwargs)


def choose_kernels(optimizer: Any) -> None:
    """On a GPU, optimizers update all parameters at once by default, which takes more memory."""
    for group in optimizer.param_groups:
        undecided = group.get("foreach", False) is None and not group.get("fused")
        if undecided and all(is_gpu(parameter.device) for parameter in group["params"]):
            group["foreach"] = not group.get("differentiable")


@contextlib.contextmanager
def pretended(has_gpu: Callable[[], bool]) -> Iterator[None]:
    """Where there is no GPU, mixed precision for CUDA switches itself off."""
    start_autocast = torch.autocast.__init__

    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if _ACCELERATOR.fullmatch(device_type) and has_gpu():
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype(device_type)
        start_autocast(self, device_type, dtype, *args, **kwargs)

    with (
        patched_for_thread(torch.autocast, "__init__", autocast),
        patched_for_thread(
            torch.cuda.amp.common, "amp_definitely_not_available", lambda: not has_gpu()
        ),
        patched_for_thread(torch.cuda, "is_bf16_supported", lambda *_, **__: has_gpu()),
        contextlib.ExitStack() as stack,
    ):
        for name, function in _WITHOUT_A_GPU.items():
            stack.enter_context(patched_for_thread(torch.cuda, name, function))
        yield
