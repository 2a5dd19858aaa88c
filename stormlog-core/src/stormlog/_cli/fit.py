"""`stormlog fit`."""

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from stormlog._base.blocks import GAP, Block, line, table
from stormlog._base.errors import StormlogError
from stormlog._base.sizes import parse_size
from stormlog._base.text import printable, size
from stormlog._cli import fit_target as targets
from stormlog._cli.fit_search import Trial, search
from stormlog._cli.options import Format, FormatOption, print_result
from stormlog._cli.progress import progress
from stormlog._model.estimate import Estimate, estimate_blocks
from stormlog._model.estimator import cannot_estimate


def fit(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py:FUNCTION",
            help="A function that takes the batch size, and builds and runs the model.",
        ),
    ],
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="What it must fit in, such as 24GiB or '500 MB'.")
    ],
    vary: Annotated[
        str, typer.Option(metavar="NAME", help="The function's whole-number parameter to vary.")
    ] = "batch_size",
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="Another argument for it. Can be repeated."
        ),
    ] = None,
    step: Annotated[int, typer.Option(min=1, help="Try only multiples of this.")] = 1,
    most: Annotated[
        int, typer.Option("--max", min=1, max=2**62, help="Try nothing larger.", show_default=False)
    ] = 2**31,
    framework: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed if the file imports several.")
    ] = None,
    output_format: FormatOption = Format.text,
) -> None:
    """Find the largest batch size that fits, without running the job. Exit 1 if none does."""
    limit_bytes = parse_size(memory)
    file, name = targets.split_target(target)
    arguments = dict(map(_setting, settings or ()))
    if vary in arguments:
        raise StormlogError(f"{vary} is varied, so --set cannot give it.")
    if step > most:
        raise StormlogError("--step is larger than --max, which leaves nothing to try.")
    estimators = targets.installed_estimators(framework)

    with _output_on_stderr(), progress(f"Importing {file.name}", at_once=True) as show:
        function = targets.load_function(file, name)
        targets.check_parameters(function, name, [vary, *arguments])
        estimator = targets.choose(estimators, file)

        def estimate(value: int) -> Estimate:
            show(f"Estimating {vary}={value:,}")
            try:
                return estimator.estimate(functools.partial(function, **arguments, **{vary: value}))
            except StormlogError:
                raise
            except (Exception, SystemExit) as error:
                raise cannot_estimate(error) from error

        def report(trial: Trial) -> None:
            peak = size(trial.estimate.peak_bytes) if trial.estimate else "failed"
            print(printable(f"{vary}={trial.value:,}: {peak}"), file=sys.stderr)

        trials = search(estimate, limit_bytes, range(step, most + 1, step), report)

    best = next((trial for trial in reversed(trials) if trial.fits), None)
    shown = best or next(trial for trial in trials if trial.estimate)
    data = _as_dict(vary, limit_bytes, trials, shown)
    print_result(output_format, data, _blocks(vary, limit_bytes, trials, shown))
    if best is None:
        raise typer.Exit(1)


def _setting(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise StormlogError(f"--set needs NAME=VALUE, and was given {text!r}.")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError):
        return name, value


@contextlib.contextmanager
def _output_on_stderr() -> Iterator[None]:
    """Keep what the job prints, from native code too, out of the result."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def _as_dict(vary: str, limit_bytes: int, trials: Sequence[Trial], shown: Trial) -> object:
    return {
        "parameter": vary,
        "memory_bytes": limit_bytes,
        "largest": shown.value if shown.fits else None,
        "trials": [
            {
                "value": trial.value,
                "peak_bytes": trial.estimate and trial.estimate.peak_bytes,
                "fits": trial.fits,
                "error": trial.error,
            }
            for trial in trials
        ],
        "estimate": shown.estimate and shown.estimate.to_dict(),
    }


def _blocks(vary: str, limit_bytes: int, trials: Sequence[Trial], shown: Trial) -> Iterator[Block]:
    assert shown.estimate
    rows = [
        (
            f"{trial.value:,}",
            size(trial.estimate.peak_bytes) if trial.estimate else "",
            f"{trial.estimate.peak_bytes / limit_bytes:.1%}" if trial.estimate else "",
            trial.error or ("fits" if trial.fits else "too large"),
        )
        for trial in trials
    ]
    yield from (line(_verdict(vary, limit_bytes, trials, shown), "title"), GAP)
    yield from (table((f">{vary}", ">Peak", ">Of memory", ""), rows, 2), GAP)
    yield line(f"At {vary}={shown.value}", "title")
    yield from estimate_blocks(shown.estimate)


def _verdict(vary: str, limit_bytes: int, trials: Sequence[Trial], shown: Trial) -> str:
    assert shown.estimate
    setting, limit, peak = f"{vary}={shown.value}", size(limit_bytes), shown.estimate.peak_bytes
    if not shown.fits:
        category, part = max(shown.estimate.categories.items(), key=lambda item: item[1])
        return (
            f"Even {setting} does not fit in {limit}: it needs {size(peak)}."
            f" The largest part is {category}, at {size(part)}."
        )
    if following := next((trial for trial in trials if trial.value > shown.value), None):
        if following.error:
            return (
                f"{setting} fits in {limit}, and the job fails at {following.value}, so larger"
                " values may fit too. If it takes only multiples of a number, add --step."
            )
        return f"{setting} is the largest that fits in {limit}."
    flat = trials[1:] and all(t.estimate and t.estimate.peak_bytes == peak for t in trials)
    unused = f" The peak does not change with {vary}: does the function use it?" if flat else ""
    return f"{setting}, the largest tried, fits in {limit}.{unused}"
