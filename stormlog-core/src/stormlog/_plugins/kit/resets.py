"""Take a last reading of a high-water mark that the job is about to reset."""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from stormlog._process.signal_handlers import contained

_READS_FIRST = "_stormlog_reads_first"

_readers: set["weakref.ref[Callable[[], object]]"] = set()


def before_each_reset(read: Callable[[], object]) -> None:
    """Call `read` on the job's thread, for as long as something else keeps it alive."""
    weak: Any = weakref.WeakMethod if isinstance(read, MethodType) else weakref.ref
    _readers.add(weak(read, _readers.discard))


def _read_marks() -> None:
    for reference in list(_readers):
        if read := reference():
            with contained():
                read()


def read_before_reset(
    owner: object, name: str, shield: Callable[[Any], Any] = lambda read: read
) -> Any:
    """Have the marks read before this function resets them. Returns the wrapper, if it is new.

    It stays for good, since the readers come and go in any order. `shield` wraps the reading.
    """
    reset, read = getattr(owner, name, None), shield(_read_marks)
    if reset is None or hasattr(reset, _READS_FIRST):
        return None

    def read_and_reset(*args: Any, **kwargs: Any) -> Any:
        read()
        return reset(*args, **kwargs)

    setattr(read_and_reset, _READS_FIRST, True)
    setattr(owner, name, read_and_reset)
    return read_and_reset
