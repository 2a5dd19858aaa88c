"""What a notebook keeps alive of its own accord: its cells' results, and the last error."""

import gc
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from typing import Any

from stormlog._base.text import MIB, size
from stormlog._census.roots import (
    A_RESULT,
    LAST_RESULTS,
    RESULT_NAME,
    failed_frames,
    last_errors,
    result_names,
)
from stormlog._model.observations import DeviceContents

_LEAST_BYTES = MIB
_HOLDERS = {
    "The cells' results (Out, _, __ and ___) keep": re.compile(rf"^Out\b|{re.escape(A_RESULT)}"),
    "The last error's traceback keeps": re.compile(r"(^|through )(sys\.last_|get_ipython\(\))"),
}


def leftover_notes(devices: Sequence[DeviceContents]) -> Iterator[str]:
    is_loaded = "stormlog._integrations.notebook.extension" in sys.modules
    remedy = "%stormlog free" if is_loaded else "%load_ext stormlog, then %stormlog free"
    for subject, names in _HOLDERS.items():
        amounts = [
            f"{size(kept)} on {contents.device}"
            for contents in devices
            if (kept := sum(h.bytes for h in contents.holders if names.search(h.name or "")))
            >= _LEAST_BYTES
        ]
        if amounts:
            yield (
                f"{subject} {' and '.join(amounts)} that no variable of yours refers to."
                f" To let go of it, run {remedy}."
            )


def release(shell: Any) -> None:
    """The user's own variables stay as they are."""
    _release_results(shell)
    _release_last_error(shell)
    # Frames and their tracebacks form cycles, and so do many models.
    gc.collect()


def _release_results(shell: Any) -> None:
    """`%reset -f out` leaves the last three in `user_ns_hidden`, and takes the user's `_` too."""
    namespace, hidden = shell.user_ns, shell.user_ns_hidden
    for name in filter(RESULT_NAME.fullmatch, result_names(namespace)):
        if name in LAST_RESULTS:
            namespace[name] = ""
        else:
            del namespace[name]
    for name in list(filter(RESULT_NAME.fullmatch, hidden)):
        del hidden[name]
    for name in LAST_RESULTS:
        # IPython goes on updating the three only while they equal its own copies.
        hidden[name] = ""
        setattr(shell.displayhook, name, "")
    namespace.get("_oh", {}).clear()


def _release_last_error(shell: Any) -> None:
    # A debugger or a front end may have its own references to the frames.
    for frame in {frame for kept in last_errors().values() for frame in failed_frames(kept)}:
        # To clear a generator that has only caught the error would close it.
        if frame.f_code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR):
            continue
        with suppress(RuntimeError):  # it is still running
            frame.clear()
            # Before Python 3.13, only reading it again empties the copy that the traceback made.
            frame.f_locals  # noqa: B018
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = shell.last_execution_result = None
