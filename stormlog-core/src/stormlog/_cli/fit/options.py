"""The options of `stormlog fit`, and which of its two forms they ask for."""

import math
from enum import Enum
from typing import Annotated

import typer

from stormlog._base.errors import StormlogError
from stormlog._base.sizes import parse_size
from stormlog._cli.fit.command import fit_command, has_place
from stormlog._cli.fit.function import fit_function
from stormlog._cli.fit.length import Length
from stormlog._cli.fit.search import Goal
from stormlog._cli.options import Format, FormatOption, print_result

_COMMAND, _FUNCTION = "For a command", "For a function"
_DEFAULT = Length()


class Device(str, Enum):
    host = "host"
    accelerator = "accelerator"


def fit(
    job: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND | FILE.py:FUNCTION",
            help="A command with {} in place of the value, which is really run. Or a function that"
            " takes the value and builds and runs the model, which is only estimated.",
        ),
    ],
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="What it must fit in, such as 24GiB or '500 MB'.")
    ],
    step: Annotated[int, typer.Option(min=1, help="Try only multiples of this.")] = 1,
    most: Annotated[
        int, typer.Option("--max", min=1, max=2**62, help="Try nothing larger.", show_default=False)
    ] = 2**31,
    trial_steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"Run each trial for at least so many steps. By default, {_DEFAULT.steps}.",
            rich_help_panel=_COMMAND,
        ),
    ] = None,
    trial_seconds: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Run each trial until its peak has stood for so long."
            f" By default, {_DEFAULT.quiet_s:g}.",
            rich_help_panel=_COMMAND,
        ),
    ] = None,
    to_end: Annotated[
        bool,
        typer.Option(
            "--to-end", help="Let each trial that fits run to its end.", rich_help_panel=_COMMAND
        ),
    ] = False,
    device: Annotated[
        Device | None,
        typer.Option(
            help="What --memory bounds. By default, the host only if the job uses no accelerator.",
            rich_help_panel=_COMMAND,
        ),
    ] = None,
    vary: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The whole-number parameter to vary. By default, batch_size.",
            rich_help_panel=_FUNCTION,
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="Another argument for it. Can be repeated.",
            rich_help_panel=_FUNCTION,
        ),
    ] = None,
    framework: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Needed if the file imports several.", rich_help_panel=_FUNCTION
        ),
    ] = None,
    output_format: FormatOption = Format.text,
) -> None:
    """Find the largest batch size, or other value, that fits. Exit 1 if none does."""
    goal = Goal(limit_bytes=parse_size(memory), step=step, most=most)
    if step > most:
        raise StormlogError("--step is larger than --max, which leaves nothing to try.")
    if any(map(has_place, job)):
        _refuse("a function", {"--vary": vary, "--set": settings, "--framework": framework})
        length = _length(trial_steps, trial_seconds, to_end)
        result = fit_command(job, goal, length, device is Device.host if device else None)
    elif len(job) == 1:
        given = {"--trial-steps": trial_steps, "--trial-seconds": trial_seconds}
        _refuse("a command with {}", {**given, "--to-end": to_end, "--device": device})
        result = fit_function(job[0], goal, vary or "batch_size", settings or (), framework)
    else:
        raise StormlogError(
            "Write {} where the value goes, as in: stormlog fit --memory 24GiB --"
            " python train.py --batch-size {}"
        )
    print_result(output_format, result.to_dict(), result.blocks())
    if result.best is None:
        raise typer.Exit(1)


def _refuse(form: str, options: dict[str, object]) -> None:
    for name in filter(options.get, options):
        raise StormlogError(f"{name} is only for {form}.")


def _length(steps: int | None, seconds: float | None, to_end: bool) -> Length:
    if seconds is not None and not 0 < seconds < math.inf:
        raise StormlogError(f"--trial-seconds must be a number above 0, not {seconds:g}.")
    quiet_s = math.inf if to_end else seconds or _DEFAULT.quiet_s
    return Length(steps=steps or _DEFAULT.steps, quiet_s=quiet_s)
