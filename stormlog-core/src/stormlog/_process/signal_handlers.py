"""Tell the job's own exceptions from ours, in code of ours that runs on the job's thread.

A signal handler runs wherever the main thread is. If it raises, as a timeout does, swallowing that
with our own errors would keep the job from ever stopping.
"""

import inspect
from itertools import pairwise
from types import TracebackType


def is_from_signal_handler(error: BaseException) -> bool:
    """A handler is known by its arguments: a number, and the frame that it interrupted."""
    caller = error.__traceback__
    while caller and (callee := caller.tb_next):
        names, more, _, values = inspect.getargvalues(callee.tb_frame)
        arguments = [values.get(name) for name in names]
        if more and type(rest := values.get(more)) is tuple:
            arguments += rest
        if any(type(a) is int and b is caller.tb_frame for a, b in pairwise(arguments)):
            return True
        caller = callee
    return False


class contained:
    """Like `suppress(Exception)`, but lets the job's own exceptions through."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        return isinstance(error, Exception) and not is_from_signal_handler(error)
