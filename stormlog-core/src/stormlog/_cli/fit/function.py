"""`stormlog fit FILE.py:FUNCTION`, whose trials are estimates."""

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator

from stormlog._base.blocks import line
from stormlog._base.errors import StormlogError
from stormlog._base.text import printable, size
from stormlog._cli import fit_target as targets
from stormlog._cli.fit.result import Result, peak_of
from stormlog._cli.fit.search import Goal, Trial, best_of, next_value
from stormlog._cli.progress import progress
from stormlog._model.estimate import Estimate, estimate_blocks
from stormlog._model.estimator import cannot_estimate


def fit_function(
    target: str, goal: Goal, vary: str, settings: Iterable[str], framework: str | None
) -> Result:
    file, name = targets.split_target(target)
    arguments = dict(map(_setting, settings))
    if vary in arguments:
        raise StormlogError(f"{vary} is varied, so --set cannot give it.")
    estimators = targets.installed_estimators(framework)
    trials: list[Trial] = []
    estimates: dict[int, Estimate] = {}

    with _output_on_stderr(), progress(f"Importing {file.name}", at_once=True) as show:
        function = targets.load_function(file, name)
        targets.check_parameters(function, name, [vary, *arguments])
        estimator = targets.choose(estimators, file)
        while value := next_value(trials, goal):
            show(f"Estimating {vary}={value:,}")
            job = functools.partial(function, **arguments, **{vary: value})
            try:
                estimates[value] = estimator.estimate(job)
                peak_bytes = estimates[value].peak_bytes
                trial = Trial(
                    value=value, fits=peak_bytes <= goal.limit_bytes, peak_bytes=peak_bytes
                )
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code
                told = error if isinstance(error, StormlogError) else cannot_estimate(error)
                trial = Trial(value=value, error=str(told))
            trials.append(trial)
            print(printable(f"{vary}={value:,}: {peak_of(trial) or 'failed'}"), file=sys.stderr)

    if not estimates:
        raise StormlogError(trials[0].error)
    best = best_of(trials)
    shown = estimates[value := best.value if best else min(estimates)]
    return Result(
        name=vary,
        goal=goal,
        trials=trials,
        fields={"estimate": shown.to_dict()},
        details=[line(f"At {vary}={value}", "title"), *estimate_blocks(shown)],
        reason="" if best else _need(shown),
    )


def _need(estimate: Estimate) -> str:
    category, part = max(estimate.categories.items(), key=lambda item: item[1])
    return f"it needs {size(estimate.peak_bytes)}. The largest part is {category}, at {size(part)}."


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
