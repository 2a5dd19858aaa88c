"""Python 3.12 warns of a fork with threads alive. If all are ours, the job must not see it."""

import os
import sys
import warnings
from contextlib import suppress
from typing import Any

from stormlog._process.threads import has_own_threads, job_has_threads


class _Message:
    """Decides when the warning is given, since OpenBLAS ends its threads during the fork."""

    pattern = "This process .* is multi-threaded"

    def match(self, text: str) -> bool:
        if " is multi-threaded, use of fork" not in text or job_has_threads():
            return False
        _remove()
        return True


_FILTER = ("ignore", _Message(), DeprecationWarning, None, 0)


def _filters() -> Any:
    """From 3.14 `catch_warnings` may keep its own list, as it does on a free-threaded build."""
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


def _remove() -> None:
    with suppress(ValueError):
        _filters().remove(_FILTER)


def _add() -> None:
    _remove()
    if has_own_threads():
        _filters().insert(0, _FILTER)


def excuse_own_threads() -> None:
    if sys.version_info >= (3, 12) and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_add, after_in_child=_remove)
