"""Tell what each block is for and whose it is, by watching modules, autograd and optimizers."""

import bisect
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.evidence import Evidence
from stormlog.torch._estimate.ledger import Block, Category
from stormlog.torch._estimate.outside import Outside
from stormlog.torch._estimate.values import tensors_in


class Roles:
    def __init__(self, block_of: Callable[[Any], Block | None], outside: Outside) -> None:
        self._block_of, self._outside = block_of, outside
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._running: list[str] = []
        self._function: str | None = None
        # From which autograd node on which module and function ran, to place the backward pass.
        self._history: list[tuple[int, str | None, str | None]] = [(0, None, None)]
        self._stepping = 0
        self.most_steps = 0
        self.evidence = Evidence()
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def now(self) -> tuple[Category, str | None]:
        """The category and module of what is allocated at this moment."""
        node = torch._C._current_autograd_node()
        # Gradients are enabled in a checkpoint's recomputation and in an optimizer's closure.
        passing = (node is not None or self._stepping) and not torch.is_grad_enabled()
        module = self._running[-1] if self._running else self._forward()[0]
        return "temporaries" if passing else "activations", module

    def is_in_module(self) -> bool:
        return bool(self._running)

    def function(self) -> str | None:
        """PyTorch's function that the job has called, or whose gradient is being computed."""
        return self._function or self._forward()[1]

    def _forward(self) -> tuple[str | None, str | None]:
        if (node := torch._C._current_autograd_node()) is None:
            return None, None
        index = bisect.bisect(self._history, node._sequence_nr(), key=lambda entry: entry[0])
        return self._history[index - 1][1:]

    @contextlib.contextmanager
    def calling(self, function: str | None) -> Iterator[None]:
        before, self._function = self._function, function
        self._note_history()
        try:
            yield
        finally:
            self._function = before
            self._note_history()

    def notice(self, tensor: Any) -> None:
        """Called with each operation's inputs, which finds the parameters of no module too."""
        if id(tensor) in self._parameters:
            return
        trained = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
        # A checkpoint makes leaves of its inputs.
        if isinstance(tensor, torch.nn.Parameter) or (
            trained and not self._running and torch._C._current_autograd_node() is None
        ):
            self.mark_parameter(tensor)

    def mark_parameter(self, tensor: Any, module: str | None = None) -> None:
        self._parameters[id(tensor)] = tensor
        self._mark(tensor, "parameters", module)

    def mark_gradients(self, returned: Any = ()) -> None:
        for tensor in tensors_in(returned):
            self._mark(tensor, "gradients")
        for parameter in list(self._parameters.values()):
            if parameter.is_leaf and parameter.grad is not None:
                self._mark(parameter.grad, "gradients", self._owner(parameter))

    def _owner(self, parameter: Any) -> str | None:
        block = self._block_of(parameter)
        return block.module if block else None

    def _mark(self, tensor: Any, category: Category, module: str | None = None) -> None:
        if block := self._block_of(tensor):
            block.category, block.module = category, module or block.module
            # Weights that were loaded lie in a block of plain bytes.
            if block.dtype == "uint8" and tensor.dtype != torch.uint8:
                block.dtype, block.shape = str(tensor.dtype).removeprefix("torch."), None

    def _name(self, root: Any) -> None:
        self._outside.keep_module(root)
        self.evidence.see(root.modules())
        inside = f"{self._running[-1]}." if self._running else ""
        taken, stem = set(self._names.values()), inside + type(root).__name__
        numbered = (f"{stem}#{number}" for number in itertools.count(2))
        prefix = next(name for name in itertools.chain([stem], numbered) if name not in taken)
        for name, module in root.named_modules(prefix=prefix):
            self._names[module] = name
        self._mark_tensors_of(root)

    def _mark_tensors_of(self, root: Any) -> None:
        # Backwards, so that a tied weight goes to the module that `named_parameters` gives it to.
        for module in reversed(list(root.modules())):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self.mark_parameter(tensor, self._names.get(module))

    def _enter(self, module: Any, _inputs: Any) -> None:
        if module not in self._names:
            self._name(module)
        elif not self._running:
            self._mark_tensors_of(module)
        self._running.append(self._names[module])
        self._note_history()

    def _leave(self, _module: Any, _inputs: Any, _output: Any) -> None:
        del self._running[-1:]
        self._note_history()

    def _note_history(self) -> None:
        module = self._running[-1] if self._running else None
        number = torch.autograd._get_sequence_nr()
        if self._history[-1][0] == number:
            self._history.pop()
        self._history.append((number, module, self._function))

    def _before_step(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        self._outside.keep_optimizer(optimizer)
        if optimizer not in self._steps:
            self.evidence.see([optimizer])
            self.evidence.see_the_rest()
        gpu.choose_kernels(optimizer)
        self._stepping += 1

    def _after_step(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        self._stepping -= 1
        for parameter, state in optimizer.state.items():
            owner = self._owner(parameter) if isinstance(parameter, torch.Tensor) else None
            for tensor in tensors_in(state):
                self._mark(tensor, "optimizer state", owner)
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        self.most_steps = max(self.most_steps, self._steps[optimizer])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.get_ident()

        # The hooks are global, and other threads may be training.
        def here(hook: Callable[..., None]) -> Callable[..., None]:
            return lambda *args: hook(*args) if threading.get_ident() == thread else None

        with (
            modules.register_module_forward_pre_hook(here(self._enter)),
            modules.register_module_forward_hook(here(self._leave), always_call=True),
            register_optimizer_step_pre_hook(here(self._before_step)),
            register_optimizer_step_post_hook(here(self._after_step)),
        ):
            yield
