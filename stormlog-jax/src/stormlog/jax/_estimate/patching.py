"""Stand in for a library's function for a while, on this thread alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def replaced(module: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` is given the original, and then the call's arguments."""
    with _ONE_AT_A_TIME:
        original, thread = getattr(module, name), threading.get_ident()

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        setattr(module, name, stand_in)
        try:
            yield
        finally:
            setattr(module, name, original)
