"""Let a job that asks for CUDA run on any machine, and use memory as it would there.

Autograd cannot run on fake CUDA tensors without a GPU. So `cuda:N` becomes `cpu:N`, which fake
tensors keep apart from `cpu`, and the operations that CUDA does differently are replaced.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from stormlog.plugin import patched_for_thread

_ACCELERATOR = re.compile(r"(?:cuda|mps|xpu)(?::(\d+))?")
# CUDA's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = {
    *("__pow__", "__rpow__", "__rtruediv__", "cumprod", "cumsum", "exp", "expm1", "group_norm"),
    *("layer_norm", "log", "log10", "log1p", "log2", "logsumexp", "norm", "normalize", "pow"),
    *("reciprocal", "rsqrt", "softplus", "sum", "softmax", "log_softmax"),
}
_REPLACED = {
    "dropout",
    "multi_head_attention_forward",
    "scaled_dot_product_attention",
    *_IN_FLOAT32,
}
_NO_EFFECT = ("empty_cache", "reset_peak_memory_stats", "set_device", "synchronize")
_WITHOUT_A_GPU: dict[str, Any] = {
    **dict.fromkeys(_NO_EFFECT, lambda *_, **__: None),
    "current_device": lambda: 0,
    "is_bf16_supported": lambda *_, **__: True,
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
    if name == "pin_memory":
        return args[0]
    if name == "cuda":
        return args[0].to(stand_in((*args[1:], kwargs.get("device"))[0] or 0))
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
    if not (isinstance(first, torch.Tensor) and name in _REPLACED and is_gpu(first.device)):
        return func(*args, **kwargs)
    if name == "dropout":
        return _dropout(*args, **kwargs)
    if name == "scaled_dot_product_attention":
        # The CPU's fused kernel saves what CUDA's do, but is not chosen if there is dropout.
        args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        return func(*args, **{key: value for key, value in kwargs.items() if key != "dropout_p"})
    if name == "multi_head_attention_forward":
        # It calls that kernel where no mode can see. Its eleventh argument is the dropout.
        fused = not kwargs.get("need_weights", True)
        return func(*((*args[:10], 0.0, *args[11:]) if fused else args), **kwargs)
    if not torch.is_autocast_enabled("cpu") or kwargs.get("dtype"):
        return func(*args, **kwargs)
    return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})


def _widened(value: Any) -> Any:
    halved = isinstance(value, torch.Tensor) and value.dtype in (torch.half, torch.bfloat16)
    return value.float() if halved else value


def _dropout(
    tensor: Any, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Any:
    # CUDA keeps a mask of bytes for the backward pass, and the CPU one of floats.
    if training and train and 0 < p < 1 and not inplace:
        return torch.native_dropout(tensor, p, True)[0]
    return functional.dropout(tensor, p, training and train, inplace)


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
        contextlib.ExitStack() as stack,
    ):
        for name, function in _WITHOUT_A_GPU.items():
            stack.enter_context(patched_for_thread(torch.cuda, name, function))
        yield
