"""Run each of PyTorch's operations on fake tensors, and enter what it allocates in the ledger."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from stormlog.plugin import callers
from stormlog.torch._estimate import collectives, cuda_kernels, gpu
from stormlog.torch._estimate.ledger import Block, Ledger, in_cuda_blocks, is_dense, is_wrapper
from stormlog.torch._estimate.outside import Outside
from stormlog.torch._estimate.roles import Roles
from stormlog.torch._estimate.values import Values, tensors_in
from stormlog.torch._estimate.workspace import add_saved_state, may_be_in_place, workspace_bytes

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_SETS_STORAGE = (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, values: Values) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.ledger, self.values, self.outside = Ledger(), values, Outside()
        self.roles = Roles(self._block_of, self.outside)
        self.has_modelled, self.allocated_bytes = False, 0
        self.on_operation: Callable[[Any], None] = lambda _: None
        # For each real storage that the job has touched, the empty one that takes its place.
        self._twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return torch.device("meta") if self.fake_mode.in_kernel_invocation else args[0].device
        if any(map(is_wrapper, _types)):
            # Its operations on the tensors within come back here.
            return NotImplemented
        with torch._C.DisableTorchFunction():
            if func.namespace == "c10d":
                with self:
                    return collectives.run(func, args)
            if _is_composite(func):
                # In inference mode these arrive whole, which would hide their intermediates.
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if func in _LIFTS and not isinstance(args[0], FakeTensor):
                return self._fake_copy(args[0], "tensor")
            if kwargs.get("device") is not None:
                kwargs = {**kwargs, "device": gpu.stand_in(kwargs["device"])}
            if func in _SETS_STORAGE:
                # That is how a file's weights come in.
                args = (args[0], self._twin(args[1]), *args[2:])
            inputs = tensors_in((args, kwargs))
            for tensor in inputs:
                self.roles.notice(tensor)
            if not all(isinstance(tensor, FakeTensor) for tensor in inputs):
                # Given only real tensors, the fake mode would really compute, even in place.
                args, kwargs = pytree.tree_map_only(torch.Tensor, self.fake, (args, kwargs))
                inputs = tensors_in((args, kwargs))
            return self._run(func, args, kwargs, inputs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: Sequence[Any]) -> Any:
        self.on_operation(func)
        try:
            with _on_one_device(() if func is aten.copy_.default else inputs):
                result = func(*args, **kwargs)
        except _NEEDS_VALUES:
            return self._run_on_values(func, args, kwargs, inputs[0].device)
        add_saved_state(func, args, result)
        name = self.roles.function() or _name(func)
        fresh = self._allocate(func, args, result, name)
        if fresh and may_be_in_place(func, args, self.roles._function):
            self.ledger.overwrite(args[0], result)
        self.values.follow(func, args, kwargs, result, fresh)
        if fresh:
            self.hold(fresh[0], workspace_bytes(func, args, result), name)
        return result

    def _run_on_values(self, func: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
        if (computed := self.values.compute(func, args, kwargs)) is None:
            with self:
                computed = [self.values.without_values(func, args, kwargs)]

        def fake(made: Any) -> Any:
            return (
                made if isinstance(made, FakeTensor) else self._fake_copy(made, _name(func), device)
            )

        if func is aten._pack_padded_sequence.default:
            # Native code reads the sizes of the batches, which are always on the host.
            return fake(computed[0][0]), computed[0][1]
        return pytree.tree_map_only(torch.Tensor, fake, computed[0])

    def _allocate(self, func: Any, args: Any, result: Any, operation: str) -> list[Any]:
        """Count the results and what a GPU's kernel takes besides, and return the new results."""
        results = tensors_in(result)
        if not (results and gpu.is_gpu(results[0].device)):
            return [tensor for tensor in results if self.enter(tensor, operation)]
        account, fresh, held = self.ledger.accounts[results[0].device], [], []
        for request in cuda_kernels.requests(func, args, result):
            if isinstance(request, torch.Tensor):
                fresh += [request] if self.enter(request, operation) else []
            elif request > 0:
                held.append((request, self._workspace(in_cuda_blocks(request), operation)))
                account.allocate(held[-1][1])
            elif request < 0:
                latest = max(index for index, (size, _) in enumerate(held) if size == -request)
                account.free(held.pop(latest)[1])
        if cuda_kernels.uses_cublas(func):
            account.use_cublas(self.roles.most_steps)
        for _, block in held:
            account.free(block)
        return fresh

    def hold(self, beside: Any, size_bytes: int, operation: str) -> None:
        """Count a kernel's workspace for a moment, on the device of the tensor `beside`."""
        if size_bytes:
            self.has_modelled = True
            account = self.ledger.accounts[beside.device]
            block = self._workspace(size_bytes, operation)
            account.allocate(block)
            account.free(block)

    def _workspace(self, size_bytes: int, operation: str) -> Block:
        block = self._block(size_bytes, f"modelled workspace of {operation}")
        block.category = "temporaries"
        return block

    def _block(self, size_bytes: int, operation: str) -> Block:
        category, module = self.roles.now()
        return Block(
            size_bytes=size_bytes,
            operation=operation,
            category=category,
            module=module,
            frames=tuple(
                (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
                for frame in callers(sys._getframe(1))
            ),
            steps=self.roles.most_steps,
        )

    def enter(self, tensor: Any, operation: str) -> bool:
        """Count the tensor's storage, and say whether it is new or has been resized."""
        if not is_dense(tensor) or tensor.device.type == "meta":
            return False
        size = tensor.untyped_storage().nbytes()
        if gpu.is_gpu(tensor.device):
            size = in_cuda_blocks(size)
        known = self.ledger.block_of(tensor)
        if known and known.size_bytes == size:
            return False
        block = self._block(size, operation)
        block.shape, block.dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        self.ledger.open(tensor, block)
        self.allocated_bytes += size
        return True

    def _block_of(self, tensor: Any) -> Block | None:
        return self.ledger.block_of(self.fake(tensor))

    def fake(self, tensor: Any, origin: str = "outside the job") -> Any:
        """The fake that takes a real tensor's place. It counts while the real storage lives."""
        if isinstance(tensor, FakeTensor) or not is_dense(tensor):
            return tensor
        self.outside.keep_tensor(tensor)
        storage = tensor.untyped_storage()
        is_new = storage not in self._twins
        with no_dispatch(), torch._C.DisableTorchFunction():
            meta = torch.empty(0, dtype=tensor.dtype, device="meta")
            meta.set_(self._twin(storage), tensor.storage_offset(), tensor.shape, tensor.stride())
            fake = FakeTensor(self.fake_mode, meta, gpu.stand_in(tensor.device))
        if is_new:
            self.enter(fake, origin)
            self.values.adopt(fake, tensor)
        return fake

    def _twin(self, storage: Any) -> Any:
        if storage.device.type != "meta" and storage not in self._twins:
            with no_dispatch():
                self._twins[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
        return self._twins.get(storage, storage)

    def _fake_copy(self, real: Any, operation: str, device: Any = None) -> Any:
        with no_dispatch():
            meta = torch.empty(real.shape, dtype=real.dtype, device="meta")
            fake = FakeTensor(self.fake_mode, meta, device or gpu.stand_in(real.device))
        self.enter(fake, operation)
        self.values.learn(fake, real)
        return fake


@functools.cache
def _is_composite(func: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CPU")


def _name(func: Any) -> str:
    return str(func.__name__).partition(".")[0].strip("_")


@contextlib.contextmanager
def _on_one_device(tensors: Sequence[Any]) -> Iterator[None]:
    """Let the host's scalars and indices mix with a stand-in's tensors, as they do with a GPU's."""
    fakes = [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]
    device = next((t.fake_device for t in fakes if gpu.is_gpu(t.fake_device)), None)
    host = torch.device("cpu")
    moved = [tensor for tensor in fakes if tensor.fake_device == host] if device else []
    for tensor in moved:
        tensor.fake_device = device
    try:
        yield
    finally:
        for tensor in moved:
            tensor.fake_device = host
