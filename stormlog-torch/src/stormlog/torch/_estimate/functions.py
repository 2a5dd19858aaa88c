"""Make PyTorch's Python functions treat fake tensors as they treat real ones."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader

from stormlog.plugin import patched, patched_for_thread
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.operations import Operations
from stormlog.torch._estimate.values import Unsupported
from stormlog.torch._estimate.workspace import attention_bytes

_Tensor = torch.Tensor
_SETTERS = (_Tensor.grad.__set__, _Tensor.requires_grad.__set__, _Tensor.requires_grad_)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor, _Tensor.new)
_TO_NUMBERS = (_Tensor.__float__, _Tensor.__int__, _Tensor.__index__)


class Functions(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations, self._values = operations, operations.values
        self._readers: dict[Any, Callable[..., Any]] = {
            _Tensor.item: self._item,
            _Tensor.tolist: self._list,
            _Tensor.__bool__: self._bool,
            _Tensor.__format__: self._format,
            _Tensor.numpy: self._numpy,
            _Tensor.__array__: self._numpy,
            _Tensor.data_ptr: self._values.address,
        }

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if func in self._readers:
            return self._readers[func](self._operations.fake(first), *args[1:], **kwargs)
        if func in _TO_NUMBERS and isinstance(first, FakeTensor) and first.numel() == 1:
            # `torch.LongTensor([x])` asks where no dispatch mode is heard.
            with no_dispatch():
                return func(self._values.needed(first))
        if func is torch._pad_packed_sequence:
            return _unpacked(*args)
        if func is _Tensor.__deepcopy__:
            return self._deepcopy(*args)
        if func == _Tensor.data.__set__:
            return self._set_data(*args)
        if func in _SETTERS and not isinstance(first, FakeTensor):
            self._operations.outside.keep_leaf(first)
        if func is torch.nn.functional.multi_head_attention_forward:
            self._operations.hold(first, attention_bytes(args, kwargs), "attention")
        if func is torch.asarray and isinstance(first, torch.UntypedStorage):
            # safetensors wraps a part of its mapped file so, which reads none of the weights.
            with _disable_current_modes():
                mapped = func(*args, **kwargs)
            return self._operations.fake(mapped, "a file")
        with self._operations.roles.calling(
            getattr(func, "__name__", "").partition(".")[0].strip("_")
        ):
            try:
                return gpu.call(func, args, kwargs)
            except RuntimeError:
                if func not in _FROM_LISTS:
                    raise
            # Native code reads the tensors in a list. To search each list first would be slow.
            return gpu.call(func, tuple(map(self._with_values, args)), kwargs)

    def _with_values(self, data: Any) -> Any:
        if not isinstance(data, list | tuple):
            return data
        return pytree.tree_map_only(FakeTensor, self._values.needed, data)

    def _list(self, tensor: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self._values.read(tensor)

    def _item(self, tensor: Any) -> Any:
        if tensor.numel() != 1:
            return tensor.item()
        return self._values.read(tensor.reshape(()) if tensor.dim() else tensor)

    def _bool(self, tensor: Any) -> bool:
        if tensor.numel() == 1 and self._values.real(tensor) is None:
            return self._values.guess(tensor)
        return bool(tensor)

    def _format(self, tensor: Any, spec: str) -> str:
        return format(repr(tensor) if tensor.dim() else self._values.read(tensor), spec)

    def _numpy(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return self._values.array(tensor)

    def _deepcopy(self, tensor: Any, memo: dict[int, Any]) -> Any:
        # PyTorch would copy the fake mode too.
        made = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if isinstance(tensor, torch.nn.Parameter):
            made._is_param = True
            self._operations.roles.mark_parameter(made)
        return made

    def _set_data(self, tensor: Any, data: Any) -> None:
        data = self._operations.fake(data)
        if not isinstance(tensor, FakeTensor):
            # A real tensor must keep its values. Like data would only have taken their place.
            twin = self._operations.fake(tensor)
            if (twin.shape, twin.dtype, twin.device) != (data.shape, data.dtype, data.device):
                raise Unsupported("this would change a real tensor. Build the model in the job.")
            return
        with torch._C.DisableTorchFunction():
            tensor.data = data
        tensor.fake_device = data.fake_device
        if isinstance(tensor, torch.nn.Parameter):
            self._operations.roles.mark_parameter(tensor)

    def _swap(self, tensor: Any, other: Any) -> None:
        tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
        # A DTensor keeps its shard in a slot.
        for name in getattr(type(tensor), "__slots__", ()):
            mine, theirs = getattr(tensor, name), getattr(other, name)
            setattr(tensor, name, theirs)
            setattr(other, name, mine)
        torch._C._swap_tensor_impl(tensor, other)
        if isinstance(tensor, torch.nn.Parameter):
            self._operations.roles.mark_parameter(tensor)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        run_backward, make_iterator = torch.autograd._engine_run_backward, DataLoader._get_iterator

        def backward(*args: Any, **kwargs: Any) -> Any:
            # A mode is off within a function that it handles, but checkpoints run the job's code.
            with self, self._operations.roles.calling(None):
                gradients = run_backward(*args, **kwargs)
            self._operations.roles.mark_gradients(gradients)
            return gradients

        def iterate(loader: Any) -> Any:
            self._operations.outside.keep_generator(loader.generator)
            # Fake tensors cannot pass between processes.
            loader = copy.copy(loader)
            vars(loader).update(num_workers=0, timeout=0, pin_memory=False)
            return make_iterator(loader)

        with (
            patched_for_thread(torch.autograd, "_engine_run_backward", backward),
            patched_for_thread(DataLoader, "__iter__", iterate),
            patched_for_thread(torch.cuda, "empty_cache", self._operations.ledger.empty_cache),
            patched(FakeTensor, "tolist", lambda tensor: self._list(tensor)),
            # `Module.to` swaps fake parameters, which PyTorch refuses for their weak references.
            patched_for_thread(torch.utils, "swap_tensors", self._swap),
            # Transformers would load weights on other threads, where tensors are real.
            # And on a GPU it would fetch compiled kernels, which cannot run on fakes.
            patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="NO"),
            _without_compiler(),
            self,
        ):
            yield


def _unpacked(data: Any, sizes: Any, batch_first: bool, padding: float, length: int) -> Any:
    """PyTorch would write the lengths from native code, into a fake."""
    lengths = (sizes > torch.arange(int(sizes[0]), device="cpu")[:, None]).sum(1)
    padded = data.new_full((max(length, len(sizes)), len(lengths), *data.shape[1:]), padding)
    padded.flatten(0, 1)[: len(data)] = data
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _without_compiler() -> Any:
    # Under a dispatch mode, Dynamo would give up on the job's functions for good.
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return torch._dynamo.config.patch(disable=True)
