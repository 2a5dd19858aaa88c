"""Tell the job's own exceptions from ours, in code of ours that runs on the job's thread.

A signal handler runs wherever the main thread is. If it raises, as a timeout does, swallowing that
with our own errors would keep the job from ever stopping.
"""

import inspect
from collections.abc import Callable
from itertools import pairwise
from types import TracebackType
from typing import Any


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
    """Keep our errors, and a plugin's, from the job. The job's own exceptions go through.

    It swallows `kinds`, and gives each to `report`. One instance may be used again, by any thread.
    """

    def __init__(
        self,
        report: Callable[[BaseException], object] | None = None,
        kinds: tuple[type[BaseException], ...] = (Exception,),
    ) -> None:
        self._report, self._kinds = report, kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, self._kinds) or is_from_signal_handler(error):
            return False
        if self._report:
            self._report(error)
        return True

    def wrap(self, function: Callable[..., object]) -> Callable[..., Any]:
        """The wrapper gives None if the function fails."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)
            return None

        return call
