"""Take a last reading of a high-water mark that the job is about to reset."""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from stormlog._process.signal_handlers import contained

_readers: set["weakref.ref[Callable[[], object]]"] = set()


def before_each_reset(read: Callable[[], object]) -> None:
    """Call `read` on the job's thread, for as long as something else keeps it alive."""
    weak: Any = weakref.WeakMethod if isinstance(read, MethodType) else weakref.ref
    _readers.add(weak(read, _readers.discard))


def read_marks() -> None:
    for reference in list(_readers):
        if read := reference():
            with contained():
                read()
