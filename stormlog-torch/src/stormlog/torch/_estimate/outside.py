"""Keep a job on fake tensors from changing what is real: models, optimizers and checkpoints."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor

from stormlog.torch._estimate.values import NeedsValues


class Outside:
    """Remembers real objects as they were when the job first touched them."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._gradients: dict[int, tuple[Any, Any]] = {}

    def keep_tensor(self, tensor: Any) -> None:
        if tensor.requires_grad and tensor.is_leaf:
            self._gradients.setdefault(id(tensor), (tensor, tensor.grad))

    def keep_module(self, module: Any) -> None:
        if id(vars(module)) not in self._tables and _any_real(
            module.parameters(), module.buffers()
        ):
            for part in module.modules():
                self._keep(vars(part), part._parameters, part._buffers)
            for parameter in module.parameters():
                self.keep_tensor(parameter)

    def keep_optimizer(self, optimizer: Any) -> None:
        groups = optimizer.param_groups
        if id(optimizer.state) not in self._tables and _any_real(*(g["params"] for g in groups)):
            self._keep(optimizer.state, *optimizer.state.values(), *groups)

    def _keep(self, *tables: dict[Any, Any]) -> None:
        for table in tables:
            self._tables.setdefault(id(table), (table, dict(table)))

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        convert = torch.nn.Module._apply

        def keep_and_convert(module: Any, *args: Any, **kwargs: Any) -> Any:
            self.keep_module(module)
            return convert(module, *args, **kwargs)

        def refuse(_: object) -> None:
            raise NeedsValues

        try:
            with (
                patch.object(torch.nn.Module, "_apply", keep_and_convert),
                patch.object(torch, "save", lambda *_, **__: None),
                # For `from torch import save`. It is called before the file is opened.
                patch.object(torch.serialization, "_check_save_filelike", refuse),
            ):
                yield
        finally:
            for table, contents in self._tables.values():
                table.clear()
                table.update(contents)
            for tensor, gradient in self._gradients.values():
                tensor.grad = gradient


def _any_real(*groups: Any) -> bool:
    return any(not isinstance(tensor, FakeTensor) for group in groups for tensor in group)
