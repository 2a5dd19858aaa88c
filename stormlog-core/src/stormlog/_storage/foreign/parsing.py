"""What readers share when they hold a whole file in memory."""

import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DEEPEST_JSON = 100

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STRING = re.compile(b'"[^"]*"')


class TooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"its JSON is nested deeper than the limit of {DEEPEST_JSON} levels")


def parse_json(text: str) -> Any:
    """Raises ValueError. What it returns is shallow enough for any code to walk recursively."""
    try:
        data = json.loads(text)
    except RecursionError:
        raise TooDeepError from None
    if text.count("[") + text.count("{") > DEEPEST_JSON and _is_too_deep(text):
        raise TooDeepError
    return data


def _is_too_deep(valid_json: str) -> bool:
    """The brackets are counted in the text, which is many times faster than a walk of the data."""
    unescaped = valid_json.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_AS_SQUARE, _NO_STRUCTURE)
    brackets = _STRING.sub(b"", marks.replace(b'""', b""))
    for _ in range(DEEPEST_JSON):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, which would scan millions of new objects again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
