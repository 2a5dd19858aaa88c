"""Keep a job on fake tensors from changing what is real: objects, settings and checkpoints."""

import contextlib
import io
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from stormlog.plugin import patched, patched_for_thread
from stormlog.torch._estimate.files import files_spared
from stormlog.torch._estimate.values import NeedsValues


class Outside:
    """Remembers real objects as they were when the job first touched them."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._leaves: dict[int, tuple[Any, bool, Any]] = {}
        # Such as a running total, which `+= loss` would tie to a graph of fakes.
        self._untracked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._generators: dict[Any, Any] = {}

    def keep_tensor(self, tensor: Any) -> None:
        if tensor.requires_grad:
            self.keep_leaf(tensor)
        else:
            base = tensor if tensor._base is None else tensor._base
            if not base.requires_grad:
                self._untracked[id(base)] = base

    def keep_leaf(self, tensor: Any) -> None:
        if tensor.is_leaf:
            self._leaves.setdefault(id(tensor), (tensor, tensor.requires_grad, tensor.grad))

    def keep_module(self, module: Any) -> None:
        if id(vars(module)) not in self._tables and _any_real(
            module.parameters(), module.buffers()
        ):
            for part in module.modules():
                self._keep(vars(part), part._parameters, part._buffers, part._modules)
            for parameter in module.parameters():
                self.keep_tensor(parameter)

    def keep_optimizer(self, optimizer: Any) -> None:
        groups = optimizer.param_groups
        if id(optimizer.state) not in self._tables and _any_real(*(g["params"] for g in groups)):
            self._keep(vars(optimizer), optimizer.state, *optimizer.state.values(), *groups)

    def keep_generator(self, generator: Any) -> None:
        if generator is not None:
            self._generators.setdefault(generator, generator.get_state())

    def _keep_scheduler(self, scheduler: Any) -> None:
        # Within its constructor it has no optimizer at first.
        if optimizer := vars(scheduler).get("optimizer"):
            self.keep_optimizer(optimizer)
            if id(optimizer.state) in self._tables:
                self._keep(vars(scheduler))

    def _keep_scaler(self, scaler: Any) -> None:
        self._keep(vars(scaler), getattr(scaler, "_per_optimizer_states", {}))

    def _keep(self, *tables: dict[Any, Any]) -> None:
        for table in tables:
            self._tables.setdefault(id(table), (table, dict(table)))

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        try:
            with (
                _settings_restored(),
                _before(torch.nn.Module, "_apply", self.keep_module),
                _before(torch.nn.Module, "train", self.keep_module),
                _before(torch.optim.lr_scheduler.LRScheduler, "__setattr__", self._keep_scheduler),
                _before(torch.amp.GradScaler, "scale", self._keep_scaler),
                _nothing_saved(),
                files_spared(),
            ):
                yield
        finally:
            for table, contents in self._tables.values():
                table.clear()
                table.update(contents)
            for tensor in list(self._untracked.values()):
                if not tensor.is_leaf:
                    tensor.detach_()
            for tensor, requires_grad, gradient in self._leaves.values():
                tensor.requires_grad, tensor.grad = requires_grad, gradient
            for generator, state in self._generators.items():
                generator.set_state(state)


@contextlib.contextmanager
def _nothing_saved() -> Iterator[None]:
    """Another thread's checkpoint is written, unless it is saving fakes for the job."""
    save, check = torch.save, torch.serialization._check_save_filelike
    thread = threading.get_ident()

    def save_real(obj: object, *args: Any, **kwargs: Any) -> None:
        if not _holds_fakes(obj):
            save(obj, *args, **kwargs)

    # For `from torch import save`. It is called before the file is opened.
    def refuse(file: object) -> None:
        if threading.get_ident() == thread or _holds_fakes(sys._getframe(1).f_locals.get("obj")):
            raise NeedsValues
        check(file)

    with (
        patched(torch, "save", save_real),
        patched_for_thread(torch, "save", lambda *_, **__: None),
        patched(torch.serialization, "_check_save_filelike", refuse),
    ):
        yield


def _holds_fakes(saved: object) -> bool:
    kinds = set()

    class Search(pickle.Pickler):
        def persistent_id(self, part: object) -> str | None:
            kinds.add(type(part))
            return "" if isinstance(part, torch.Tensor) or torch.is_storage(part) else None

    # Whatever stops the search is for `torch.save` to raise.
    with contextlib.suppress(Exception):
        Search(io.BytesIO()).dump(saved)
    return FakeTensor in kinds


def _before(kind: type, method: str, keep: Callable[[Any], None]) -> Any:
    original = getattr(kind, method)

    def keeping(self: Any, *args: Any, **kwargs: Any) -> Any:
        keep(self)
        return original(self, *args, **kwargs)

    return patched_for_thread(kind, method, keeping)


@contextlib.contextmanager
def _settings_restored() -> Iterator[None]:
    """A seeded run must go the same way whether or not it was estimated first."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        # `get_default_device` would open the device.
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        undo.callback(torch.set_default_device, default and default.device)
        yield


def _any_real(*groups: Any) -> bool:
    return any(not isinstance(tensor, FakeTensor) for group in groups for tensor in group)
