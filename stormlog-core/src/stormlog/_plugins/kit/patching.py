"""Replace an attribute of a framework for a while."""

from _thread import RLock, get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_INHERITED = object()
# Patches for different threads would be undone out of order.
_one_thread_at_a_time = RLock()
# By owner and name, since a module that is imported meanwhile may keep a replacement for good.
_patching_threads: dict[tuple[int, str], list[int]] = {}


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Set an attribute of a module, class or object for the length of a block."""
    value = getattr(owner, name)  # A name that has gone must raise, and not be added.
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)
    has_setter = name not in vars(owner)
    try:
        yield
    finally:
        if has_setter:
            setattr(owner, name, value)
        # If the job has wrapped the replacement since, its wrapper must stay.
        elif vars(owner).get(name) is replacement:
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


@contextmanager
def patched_for_thread(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[Any]:
    """As `patched`, for a function. It gives the original, which other threads go on calling."""
    with _one_thread_at_a_time:
        original = getattr(owner, name)
        threads = _patching_threads.setdefault((id(owner), name), [])

        def choose(*args: Any, **kwargs: Any) -> Any:
            return (replacement if get_ident() in threads else original)(*args, **kwargs)

        threads.append(get_ident())
        try:
            with patched(owner, name, choose):
                yield original
        finally:
            threads.pop()
