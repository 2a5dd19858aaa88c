"""How a package adds its framework to `stormlog fit` and `estimate`, and how an estimate fails."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import attrs

from stormlog._base.errors import StormlogError, describe
from stormlog._model.estimate import Estimate
from stormlog._model.source import raised_at

Finish = Callable[[Estimate | StormlogError], NoReturn]


@attrs.frozen(kw_only=True)
class Estimator:
    """One framework's way to estimate the function that `stormlog fit` is given."""

    # For `--framework`.
    name: str
    # The packages whose import shows that a file is written for this framework.
    packages: Sequence[str]
    # Given the user's function with its arguments bound. Raises StormlogError if it cannot.
    estimate: Callable[[Callable[[], object]], Estimate]
    # For `stormlog estimate`, in a process of its own, whose changes to files are thrown away.
    # Given a function that runs the script, `--device` or None, and a function that takes the
    # estimate or the error and ends the process on the spot.
    estimate_script: Callable[[Callable[[], object], str | None, Finish], NoReturn] | None = None


def cannot_estimate(error: BaseException, why: str | None = None) -> StormlogError:
    """The error to raise from `error`. It names the user's line, and `why` or else the error."""
    location = raised_at(error.__traceback__)
    where = f" at {location}" if location else ""
    source = f" (`{location.source}`)" if location and location.source else ""
    reason = why or describe(error).strip().partition("\n")[0]
    return StormlogError(f"Cannot estimate the job{where}{source}: {reason}")
