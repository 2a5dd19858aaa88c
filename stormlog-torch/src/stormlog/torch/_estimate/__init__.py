"""Estimate a PyTorch job's peak by running it on fake tensors, which have shapes but no data."""

import functools
import inspect
import threading
from collections.abc import Callable

from stormlog.plugin import Estimate, StormlogError, cannot_estimate
from stormlog.torch._estimate.faking import faking, running
from stormlog.torch._estimate.operations import Operations
from stormlog.torch._estimate.summary import summarize
from stormlog.torch._estimate.values import Unsupported, Values, needs_values

_NEEDS_VALUES = (
    "this needs the values in a tensor, and an estimate has only shapes. Leave the line out of"
    " the job, or put the largest case in its place."
)

# Parts of PyTorch are replaced while a job runs, so estimates take turns.
_turn = threading.RLock()


def estimate(job: Callable[[], object]) -> Estimate:
    """The peak memory of `job`, which takes no arguments, builds a model and runs its steps.

    Nothing is computed or allocated, and a job that asks for CUDA needs no GPU. Raises
    StormlogError, naming the line, if the job fails or needs the values in a tensor.
    """
    _check(job)
    with _turn:
        if running:
            # Under `stormlog fit`, a function that calls `estimate` is itself being estimated.
            job()
            return summarize(running[0])
        operations = Operations(Values())
        try:
            with operations.outside.protected(), faking(operations):
                job()
        except StormlogError:
            raise
        except Unsupported as error:
            raise cannot_estimate(error, str(error)) from error
        except (Exception, SystemExit) as error:
            raise cannot_estimate(error, _NEEDS_VALUES if needs_values(error) else None) from error
        return summarize(operations)


def estimate_for_fit(function: Callable[[], object]) -> Estimate:
    """`function` is the job, or returns it."""

    def job() -> None:
        returned = function()
        if inspect.isfunction(returned) or isinstance(returned, functools.partial):
            returned()

    return estimate(job)


def _check(job: Callable[[], object]) -> None:
    if not callable(job) or hasattr(job, "named_modules"):
        raise StormlogError(
            f"estimate needs a function that builds the model and runs its steps, and was given"
            f" a {type(job).__name__}."
        )
