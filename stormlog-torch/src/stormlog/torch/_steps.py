"""Count the job's steps through PyTorch's global optimizer hook."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from stormlog.plugin import FrameworkCollector, callers
from stormlog.torch._dynamo import uncompiled

_MOST_OPTIMIZERS = 4096

# One for each recording in progress.
_listeners: list[Callable[[Any], None]] = []


class Steps(FrameworkCollector):
    module_name, measures = "torch", "optimizer steps"
    pass_functions = (
        *("torch/*:_call_impl", "torch/*:_engine_run_backward", "torch/*:step"),
        *("transformers/*:generate", "transformers/*:evaluation_loop"),
    )

    def __init__(self) -> None:
        # Where the job's optimizers keep their parameters: "cpu", "cuda", "mps" and so on.
        self.device_types: set[str] = set()
        self._optimizer_ids: set[int] = set()

    def attach(self, torch: Any) -> None:
        self._torch = torch
        optimizers = sys.modules["torch.optim.optimizer"]
        self._step_file = optimizers.__file__
        _install_hook(torch, optimizers)
        _listeners.append(listener := self.sink.guard(self._stepped))
        self.undo.callback(_listeners.remove, listener)

    def _stepped(self, optimizer: Any) -> None:
        if self._steps_under_way() > 1:
            return
        self.sink.step(id(optimizer))
        if id(optimizer) not in self._optimizer_ids and len(self._optimizer_ids) < _MOST_OPTIMIZERS:
            self._optimizer_ids.add(id(optimizer))
            # Neither a wrapper's property nor a tensor subclass may run on our account.
            with self._torch._C.DisableTorchFunction():
                for group in vars(optimizer).get("param_groups", ()):
                    self.device_types.update(first.device.type for first in group["params"][:1])

    def _steps_under_way(self) -> int:
        """More than one when a `step` calls that of its base class, or of an inner optimizer."""
        codes = (frame.f_code for frame in callers(sys._getframe(1)))
        return sum(c.co_name == "wrapper" and c.co_filename == self._step_file for c in codes)

    def forked(self) -> None:
        self.device_types.clear()
        self._optimizer_ids.clear()


@functools.cache
def _install_hook(torch: Any, optimizers: Any) -> None:
    """Add a hook that is empty where Dynamo inlines it, and is never compiled by itself.

    It stays for good. Compiled code is guarded on the set of hooks, and removing one while the job
    loops over them would raise there.
    """
    hook = uncompiled(torch, _tell_listeners)
    # `torch.compiler.disable` would break the graph. Asking `is_dynamo_compiling` would make Dynamo
    # compile the end of `step`, which it otherwise leaves to Python, where the hook runs.
    vars(hook)["_torchdynamo_inline"] = _nothing
    optimizers.register_optimizer_step_post_hook(hook)


def _tell_listeners(optimizer: Any, args: Any, kwargs: Any) -> None:
    for listener in tuple(_listeners):
        listener(optimizer)


def _nothing(optimizer: Any, args: Any, kwargs: Any) -> None:
    pass
