"""DistributedDataParallel's buckets. Its own reducer reads memory that fake tensors lack."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from stormlog.plugin import patched_for_thread
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.ledger import Ledger

_FIRST_BUCKET_BYTES = 2**20


class _Idle:
    """Any method that it lacks does nothing."""

    def __getattr__(self, _name: str) -> Callable[..., None]:
        return lambda *_, **__: None


class _Logger(_Idle):
    def __init__(self, _reducer: object) -> None:
        pass

    def _get_ddp_logging_data(self) -> SimpleNamespace:
        return SimpleNamespace(strs_map={}, ints_map={})


class _Reducer(_Idle):
    """Holds buckets when the real one would, and does nothing else."""

    def __init__(
        self,
        ledger: Ledger,
        hooks: contextlib.ExitStack,
        parameters: Any,
        indices: Any,
        *options: Any,
    ) -> None:
        self._ledger, self._parameters = ledger, parameters
        self._sparse, cap, finds_unused, self._shares = options[2:6]
        # Later versions also pass the first bucket's size, and then the size of each.
        later = dict(enumerate(options))
        self._limits = later.get(10) or [later.get(7, _FIRST_BUCKET_BYTES), cap]
        self._may_rebuild, self._is_rebuilt = not finds_unused, False
        # Under `no_sync` no gradient is awaited.
        self._awaited: set[int] = set()
        self._ready: dict[int, None] = {}
        self._fill(indices)
        for index, parameter in enumerate(parameters):
            hook = functools.partial(_on_gradient, weakref.ref(self), index)
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _fill(self, buckets: Any) -> None:
        self._views: dict[int, Any] = {}
        for indices in buckets:
            dense = {i: self._parameters[i] for i in indices if not self._sparse[i]}
            if not dense:
                continue
            sizes = [parameter.numel() for parameter in dense.values()]
            bucket = self._parameters[indices[0]].new_empty(sum(sizes))
            if block := self._ledger.block_of(bucket):
                block.category, block.operation = "gradients", "DDP's buckets"
            for (index, parameter), part in zip(dense.items(), bucket.split(sizes), strict=True):
                self._views[index] = part.view(parameter.shape)
                self._share(index)

    def _share(self, index: int) -> None:
        parameter = self._parameters[index]
        if self._shares and parameter.grad is not None and index in self._views:
            parameter.grad = self._views[index].copy_(parameter.grad.detach())

    def gradient_is_ready(self, index: int) -> None:
        if index in self._awaited:
            self._awaited.remove(index)
            self._ready[index] = None
            self._share(index)

    def prepare_for_backward(self, _outputs: Any) -> None:
        self._awaited = set(range(len(self._parameters)))

    def _set_static_graph(self) -> None:
        self._may_rebuild = True

    def _rebuild_buckets(self) -> bool:
        """Once, after the first backward pass, in the order in which the gradients came."""
        if self._is_rebuilt or not (self._may_rebuild and self._ready):
            return False
        order = [*(self._ready | dict.fromkeys(range(len(self._parameters))))]
        tensors, self._is_rebuilt = [self._parameters[index] for index in order], True
        assign = dist._compute_bucket_assignment_by_size
        self._fill(assign(tensors, self._limits, self._sparse, order)[0])
        return True


def _on_gradient(reducer: "weakref.ref[_Reducer]", index: int, _parameter: Any) -> None:
    if alive := reducer():
        alive.gradient_is_ready(index)


@contextlib.contextmanager
def pretended(ledger: Ledger) -> Iterator[None]:
    start = DistributedDataParallel.__init__

    def initialize(
        self: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *rest: Any,
        **kw: Any,
    ) -> None:
        # It would take the stand-in for the CPU, and so refuse the ids.
        if device_ids and gpu.is_gpu(device := next(module.parameters()).device):
            start(self, module, None, None, *rest, **kw)
            self.device_ids, self.output_device = [device.index], device.index
        else:
            start(self, module, device_ids, output_device, *rest, **kw)

    def leave_out_hook(*_: object) -> None:
        ledger.left_out.add("what DDP's communication hook allocates")

    def ignore(*_: object) -> None:
        return None

    stack = contextlib.ExitStack()
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (dist, "Reducer", functools.partial(_Reducer, ledger, stack)),
        (dist, "Logger", _Logger),
        (dist, "_verify_params_across_processes", ignore),
        (dist, "_register_comm_hook", leave_out_hook),
        (dist, "_register_builtin_comm_hook", leave_out_hook),
        (DistributedDataParallel, "__init__", initialize),
        # It keeps what the plain layer keeps, but refuses to run without a GPU.
        (DistributedDataParallel, "_passing_sync_batchnorm_handle", ignore),
        (torch.nn.SyncBatchNorm, "forward", torch.nn.BatchNorm1d.forward),
    ]
    with stack:
        for replacement in replacements:
            stack.enter_context(patched_for_thread(*replacement))
        yield
