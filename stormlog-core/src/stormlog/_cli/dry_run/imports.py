"""Tell which framework a script is for."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from stormlog._base.errors import StormlogError
from stormlog._cli.fit_target import imported_by
from stormlog._model.estimator import Estimator
from stormlog._model.source import is_user_file


def refuse_others(
    chosen: Estimator, all_: Sequence[Estimator], fail: Callable[[StormlogError], NoReturn]
) -> None:
    """A script for another framework would really train. Its import shows that in time."""
    others = {name: each for each in all_ if each is not chosen for name in each.packages}

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event != "import" or args[0] not in others:
            return
        files = (
            getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
        )
        named = set(imported_by(Path(f) for f in files if isinstance(f, str) and is_user_file(f)))
        if named.isdisjoint(chosen.packages) and (foreign := sorted(named.intersection(others))):
            fail(
                StormlogError(
                    f"The script imports {foreign[0]}, and `stormlog estimate` runs only scripts"
                    f" for {chosen.name}. Call stormlog.{others[foreign[0]].name}.estimate on its"
                    " step, or measure it with `stormlog run`."
                )
            )

    sys.addaudithook(audit)
