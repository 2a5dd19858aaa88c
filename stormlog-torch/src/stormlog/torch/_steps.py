"""Count the job's steps through PyTorch's global optimizer hook."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from stormlog.plugin import Collector, Unmeasured

_MOST_OPTIMIZERS = 4096


class Steps(Collector):
    def __init__(self) -> None:
        # Where the job's optimizers keep their parameters: "cpu", "cuda", "mps" and so on.
        self.device_types: set[str] = set()
        self._optimizer_ids: set[int] = set()
        self._handle: Any = None

    def start(self) -> None:
        self.sink.when_imported("torch", self._attach)

    def _attach(self, torch: Any) -> None:
        self._torch = torch
        optimizers = sys.modules["torch.optim.optimizer"]
        self._step_file = optimizers.__file__
        try:
            hook = _unseen_by_dynamo(torch, self.sink.guard(self._stepped))
        except AttributeError as error:
            reason = f"this PyTorch cannot keep a hook out of torch.compile: {error}"
            self.sink.declare(Unmeasured(what="optimizer steps", reason=reason))
        else:
            self._handle = optimizers.register_optimizer_step_post_hook(hook)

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
        count = 0
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            count += code.co_name == "wrapper" and code.co_filename == self._step_file
            frame = frame.f_back
        return count

    def forked(self) -> None:
        self.device_types.clear()
        self._optimizer_ids.clear()

    def stop(self) -> None:
        if self._handle:
            self._handle.remove()


def _unseen_by_dynamo(torch: Any, stepped: Callable[[Any], None]) -> Callable[..., None]:
    """Make a hook that is empty where Dynamo inlines it, and is never compiled by itself.

    `torch.compiler.disable` would import Dynamo, and break the graph.
    """
    frames = torch._C._dynamo.eval_frame
    is_tracing, set_eval_frame = torch.compiler.is_dynamo_compiling, frames.set_eval_frame

    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_tracing():
            compiler = set_eval_frame(None)
            try:
                stepped(optimizer)
            finally:
                set_eval_frame(compiler)

    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(hook.__code__)
    return hook
