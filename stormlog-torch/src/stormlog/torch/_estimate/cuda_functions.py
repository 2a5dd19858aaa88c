"""PyTorch's functions that choose other operations for a GPU than for the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from stormlog.plugin import patched_for_thread

aten = torch.ops.aten

_HALVES = (torch.half, torch.bfloat16)
# CUDA's autocast runs these in float32, and the CPU's does not.
_IN_FLOAT32 = (
    *("__pow__", "__rpow__", "__rtruediv__", "cumprod", "cumsum", "exp", "expm1", "group_norm"),
    *("layer_norm", "log", "log10", "log1p", "log2", "logsumexp", "norm", "normalize", "pow"),
    *("reciprocal", "rsqrt", "softplus"),
)


def _in_float32(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("cpu") or kwargs.get("dtype"):
        return func(*args, **kwargs)
    return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALVES else value


def _result_type(tensor: Any, asked: Any) -> Any:
    is_widened = torch.is_autocast_enabled("cpu") and tensor.dtype in _HALVES
    return asked or (torch.float32 if is_widened else None)


def _sum(func: Any, tensor: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
    return func(tensor, *args, dtype=_result_type(tensor, dtype), **kwargs)


def _softmax(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    dim, dtype = args[0] if args else kwargs.get("dim"), _result_type(tensor, kwargs.get("dtype"))
    if args[1:]:
        return func(tensor, *args, **kwargs)
    if (tensor.dtype, dtype) == (torch.half, torch.float32) and dim is not None:
        # Only from float16 does the kernel convert as it goes.
        return getattr(aten, f"_{func.__name__}")(tensor, dim, True)
    return func(tensor, *args, **kwargs | {"dtype": dtype})


def _cross_entropy(func: Any, *args: Any, **kwargs: Any) -> Any:
    # The CPU's autocast widens the logits, and CUDA's only their log-softmax.
    composite = aten.cross_entropy_loss.default.decompose
    with patched_for_thread(torch._C._nn, "cross_entropy_loss", composite):
        return func(*args, **kwargs)


def _dropout(
    _func: Any,
    tensor: Any,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Any:
    # CUDA keeps a mask of bytes for the backward pass, and the CPU one of floats.
    if training and train and 0 < p < 1 and not inplace:
        return torch.native_dropout(tensor, p, True)[0]
    return functional.dropout(tensor, p, training and train, inplace)


class _FusedRmsNorm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, weight: Any, dims: int) -> Any:
        result = tensor.clone(memory_format=torch.contiguous_format)
        scales = tensor.new_empty(tensor.shape[:-dims], dtype=torch.float32)
        context.save_for_backward(tensor, weight, scales)
        return result

    @staticmethod
    def backward(context: Any, _gradient: Any) -> Any:
        inputs = zip(context.saved_tensors, context.needs_input_grad, strict=True)
        return tuple(each.new_empty(each.shape) if needed else None for each, needed in inputs)


def _rms_norm(
    func: Any, tensor: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    fits = tuple(normalized_shape) == tensor.shape[-len(normalized_shape) :]
    if fits and (weight is None or weight.dtype == tensor.dtype):
        return _FusedRmsNorm.apply(tensor, weight, len(normalized_shape))
    return func(tensor, normalized_shape, weight, eps)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        attn_mask, value, key, query = (
            each.to(dtype) if each is not None and each.is_floating_point() else each
            for each in (attn_mask, value, key, query)
        )
    inputs = query, key, value
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape)
    is_fusable = all(
        each.dim() == 4 and each.stride(-1) == 1 and each.numel() and len(each) == len(query)
        for each in inputs
    )
    if is_fusable and attn_mask is None and _suits_flash(*inputs, is_causal, enable_gqa):
        width = query.shape[-1]
        padded = [functional.pad(each, (0, -width % 8)) if width % 8 else each for each in inputs]
        result = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal)[0]
        return result[..., :width] if width % 8 else result
    if is_fusable and _suits_efficient(*inputs):
        if attn_mask is not None:
            length = attn_mask.shape[-1]
            if any(stride % 8 for stride in attn_mask.stride()[:-1]):
                attn_mask = functional.pad(attn_mask, (0, 8 - length % 8))[..., :length]
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        options = attn_mask, is_trained, dropout_p, is_causal
        return aten._scaled_dot_product_efficient_attention(*inputs, *options)[0]
    grouped = {"enable_gqa": True} if enable_gqa else {}
    with torch.autocast("cpu", enabled=False):
        return aten._scaled_dot_product_attention_math(
            *inputs, attn_mask, dropout_p, is_causal, scale=scale, **grouped
        )[0]


def _suits_flash(query: Any, key: Any, value: Any, is_causal: bool, is_grouped: bool) -> bool:
    return bool(
        torch.backends.cuda.flash_sdp_enabled()
        and query.dtype in _HALVES
        and query.shape[3] == key.shape[3] == value.shape[3] <= 256
        and (is_grouped or query.shape[1] == key.shape[1])
        and (not is_causal or query.shape[2] == key.shape[2])
    )


def _suits_efficient(query: Any, key: Any, value: Any) -> bool:
    return bool(
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype in (*_HALVES, torch.float32)
        and query.shape[1] == key.shape[1] == value.shape[1]
        and not any(each.shape[3] * each.itemsize % 16 for each in (query, value))
    )


def _multi_head_attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    # No mode sees the functions that it calls.
    with (
        patched_for_thread(functional, "scaled_dot_product_attention", _attention),
        patched_for_thread(torch._VF, "dropout", lambda *args: torch.native_dropout(*args)[0]),
    ):
        return func(*args, **kwargs)


# By name. Each is given the function that it replaces, and then the arguments.
REPLACED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_IN_FLOAT32, _in_float32),
    "sum": _sum,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "cross_entropy": _cross_entropy,
    "dropout": _dropout,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": lambda _, *args, **kwargs: _attention(*args, **kwargs),
    "multi_head_attention_forward": _multi_head_attention,
}
