"""Lazy modules. A fake cannot be of PyTorch's uninitialized classes, so an empty one stands in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import Parameter, UninitializedBuffer, UninitializedParameter

from stormlog.plugin import patched, patched_for_thread


def _is_unsized(tensor: Any) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.shape == (0,)


def _unsized(
    kind: type, requires_grad: bool = True, device: Any = None, dtype: Any = None, **_: Any
) -> Any:
    empty = torch.empty(0, device=device, dtype=dtype)
    return Parameter(empty, requires_grad) if kind is UninitializedParameter else empty


def _materialize(tensor: Any, shape: Any, device: Any = None, dtype: Any = None) -> None:
    tensor.data = torch.empty(shape, device=device or tensor.device, dtype=dtype or tensor.dtype)


@contextlib.contextmanager
def pretended() -> Iterator[None]:
    meta = type(Parameter)
    is_instance, is_lazy = meta.__instancecheck__, torch.nn.modules.lazy.is_lazy

    def check(kind: type, instance: Any) -> bool:
        is_stand_in = kind is UninitializedParameter and _is_unsized(instance)
        return is_stand_in or is_instance(kind, instance)  # type: ignore[call-arg]

    FakeTensor.materialize = _materialize
    with (
        patched_for_thread(UninitializedParameter, "__new__", _unsized),
        patched_for_thread(UninitializedBuffer, "__new__", _unsized),
        patched(meta, "__instancecheck__", check),
        patched(torch.nn.modules.lazy, "is_lazy", lambda it: _is_unsized(it) or is_lazy(it)),
    ):
        yield
