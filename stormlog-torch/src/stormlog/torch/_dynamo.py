"""Keep Dynamo from compiling our code, which runs on the job's threads."""

from types import CodeType
from typing import Any


def keep_from_compiling(torch: Any, code: CodeType) -> None:
    """Unlike `torch.compiler.disable`, this neither imports Dynamo nor breaks a graph."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(code)
