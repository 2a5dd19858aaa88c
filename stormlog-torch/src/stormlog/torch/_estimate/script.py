"""Estimate a whole script, in a process that ends with the estimate."""

import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import attrs
import torch
from torch.utils._python_dispatch import _disable_current_modes

from stormlog.plugin import Estimate, StormlogError, cannot_estimate, is_user_file, user_location
from stormlog.torch._estimate import checkpoints
from stormlog.torch._estimate.assumed import AssumedValues
from stormlog.torch._estimate.faking import faking
from stormlog.torch._estimate.loops import paced_by
from stormlog.torch._estimate.machine import Machine
from stormlog.torch._estimate.operations import Operations
from stormlog.torch._estimate.pace import Pace
from stormlog.torch._estimate.summary import summarize
from stormlog.torch._estimate.values import Unsupported


def estimate_script(
    run: Callable[[], object],
    device: str | None,
    finish: Callable[[Estimate | StormlogError], NoReturn],
) -> NoReturn:
    operations = Operations(AssumedValues())
    operations.roles.evidence.reads_everything = True

    def fail(why: str) -> NoReturn:
        finish(StormlogError(f"Cannot estimate the job at {user_location()}: {why}"))

    def conclude(ending: str) -> NoReturn:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            try:
                estimate = summarize(operations, is_script=True)
            except StormlogError as error:
                finish(error)
            notes = [*_how_far(pace, ending), *pace.notes(), *machine.notes(), *estimate.notes]
            finish(attrs.evolve(estimate, notes=notes))

    def stop(how: str) -> NoReturn:
        conclude(f"was stopped at {user_location()}, {how}. What follows was not reached.")

    pace, machine = Pace(operations, stop), Machine(device, operations.ledger, fail)
    # Scripted code would run where no mode sees it.
    torch.jit._state.disable()
    with (
        checkpoints.pretended(operations),
        machine.shown(),
        faking(operations, lambda: machine.gpus() > 0 or machine.has_used_gpu()),
        pace.watching(),
        paced_by(pace),
    ):
        try:
            run()
        except BaseException as error:  # noqa: BLE001 - whatever ends the script
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                failure = _failure(error)
                # A loop that was cut short, or an assumed value, may well be the cause.
                if pace.steps < 2 and not (pace.cuts and not pace.has_optimizer):
                    finish(StormlogError("\n".join([str(failure), *machine.notes()])))
                where = str(failure).removeprefix("Cannot estimate the job").rstrip(".")
                conclude(f"then failed{where}. What follows was not reached.")
        conclude("ran to its end.")


def _failure(error: BaseException) -> StormlogError:
    if isinstance(error, SystemExit):
        how = f"with status {error.code}" if isinstance(error.code, int) else f"with: {error.code}"
        return cannot_estimate(error, f"the script exited {how}")
    if isinstance(error, Unsupported | StormlogError):
        return cannot_estimate(error, str(error))
    frames = error.__traceback__
    while frames and not is_user_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if frames:
        traceback.print_exception(type(error), error, frames)
    return cannot_estimate(error)


def _how_far(pace: Pace, ending: str) -> Iterator[str]:
    steps = pace.operations.roles.most_steps or pace.steps
    took = f"took {steps:,} training step{'s' * (steps > 1)}" if steps else "took no training step"
    yield f"The script {took}, and {ending}"
    if steps and not pace.has_evaluated:
        yield "No evaluation without gradients was reached."
