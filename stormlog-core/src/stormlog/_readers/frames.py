"""Tell the user's code from libraries' by its path alone, as it was on some other machine."""

import functools
import re
from collections.abc import Iterable

from stormlog._model.records import Location

_PYTHON = re.compile(r"\.pyw?$|\.ipynb$|^<(?:stdin>|i?python-input-)|^Cell In")
_NOT_THE_USERS = re.compile(
    r"/(?:site|dist)-packages/|/lib(?:64)?/python\d\.\d+t?/|(?i:/(?:python|conda|envs/)[^/]*)/Lib/"
    r"|conda\d?/(?:envs/[^/]+/)?lib/|/torchinductor_|__autograph_generated_|/debugpy/|/pydev/"
    r"|(?:^|/)(?:jax/_src|torch/(?:nn|autograd|optim|cuda|utils|distributed|_\w+))/"
)


@functools.lru_cache(maxsize=4096)
def is_python(filename: str) -> bool:
    return bool(_PYTHON.search(filename))


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return is_python(filename) and not _NOT_THE_USERS.search(filename.replace("\\", "/"))


def blamed(stack: Iterable[tuple[str, int, str | None]]) -> Location | str:
    """The user's line in a stack whose innermost frame is first, or else where it was instead."""
    elsewhere = "with no stack recorded"
    library = None
    for filename, line, function in stack:
        if is_users(filename):
            return Location(file=filename, line=line, function=function)
        if library is None and is_python(filename):
            library = f"in library code ({Location(file=filename, line=line)})"
        elsewhere = "in native code, such as the backward pass"
    return library or elsewhere
