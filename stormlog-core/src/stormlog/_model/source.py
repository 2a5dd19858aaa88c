"""Tell the user's code from libraries', and find the user's line."""

import functools
import sys
import tokenize
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType, TracebackType
from typing import Any

from stormlog._base.lazy import loaded
from stormlog._model.records import Location
from stormlog._model.redaction.text import quoted
from stormlog._process.originals import os

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = tuple(folder + os.sep for folder in sys.modules["stormlog"].__path__)
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_GENERATED = ("__autograph_generated_", f"{os.sep}torchinductor_")
_TYPED_IN = ("<stdin>", "<ipython-input-", "<python-input-")
_MOST_CALLS = 3

# Run with `-m`, an installed package is the user's program, unless it only runs other code.
_RUNNERS = {
    *("IPython", "_pytest", "accelerate", "coverage", "debugpy", "deepspeed", "ipykernel"),
    *("ipykernel_launcher", "jax", "keras", "pytest", "tensorflow", "torch"),
}


@functools.lru_cache(maxsize=16384)
def is_user_file(filename: str) -> bool:
    """Whether code with this `co_filename` is the user's own."""
    if filename.startswith("<"):
        return filename.startswith(_TYPED_IN) or (filename == "<string>" and "-c" in sys.argv[:1])
    if is_own_file(filename) or any(mark in filename for mark in _GENERATED):
        return False
    for mark in _INSTALLED:
        if mark in filename:
            return filename.rpartition(mark)[2].partition(os.sep)[0] == _main_package()
    # Cython gives its frames relative paths, and no file stands there.
    return not filename.startswith(STANDARD_LIBRARY) and not filename.endswith((".pyx", ".pxi"))


def is_own_file(filename: str) -> bool:
    return filename.startswith(_OURS)


def _main_package() -> str | None:
    own = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    package = own[-1].partition(".")[0] if own[-2:-1] == ["-m"] else None
    return None if package in _RUNNERS else package


def locate(filename: str, line: int, function: str | None = None) -> Location:
    lines = lines_of(filename)
    source = quoted(lines[line - 1] if 0 < line <= len(lines) else "")
    file = _cell_name(filename) or filename
    return Location(file=file, line=line, function=function, source=source or None)


def user_files() -> Iterator[str]:
    """Those of the user's modules, main's first."""
    # After an uncaught error, only its loader still knows the script's.
    script = getattr(loaded("__main__", "__loader__"), "__dict__", {}).get("path")
    files = [script, *(loaded(module, "__file__") for module in ("__main__", *list(sys.modules)))]
    paths = dict.fromkeys(file for file in files if type(file) is str and file.endswith(".py"))
    return filter(is_user_file, paths)


def calls_to(name: str) -> tuple[Location, ...]:
    """The first few lines of the user's modules that call something of this name, main's first."""
    found = (
        locate(file, number)
        for file in user_files()
        for number, text in enumerate(lines_of(file), 1)
        if f"{name}(" in text and not text.lstrip().startswith(("#", "class ", "def "))
    )
    return tuple(islice(found, _MOST_CALLS))


def lines_of(filename: str) -> list[str]:
    """`linecache` has a notebook's cells, but to read a file it imports, and may get the job's."""
    entry = (loaded("linecache", "cache") or {}).get(filename, ())
    try:
        return entry[2] if len(entry) > 2 else _read_lines(filename)
    except (OSError, SyntaxError, ValueError):
        return []


@functools.lru_cache(maxsize=64)
def _read_lines(filename: str) -> list[str]:
    with tokenize.open(filename) as file:
        return file.readlines()


def ipython() -> Any:
    """The shell, in a notebook or at IPython's prompt."""
    shells = loaded("IPython.core.interactiveshell", "InteractiveShell")
    return getattr(shells, "_instance", None)


def _cell_name(filename: str) -> str | None:
    """As in IPython's tracebacks: "Cell In[3]". The cell's file is one that nobody can open."""
    name_of = getattr(getattr(ipython(), "compile", None), "format_code_name", None)
    words = name_of(filename) if name_of else None
    return " ".join(words) if words else None


def user_location(frame: FrameType | None = None) -> Location | None:
    """The innermost line of the user's code that led to `frame`, by default to the caller."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if is_user_file(code.co_filename) and frame.f_lineno:
            return locate(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None


def first_of_the_users(lines: Iterable[tuple[CodeType, int | None]]) -> Location | None:
    for code, line in lines:
        if is_user_file(code.co_filename) and line:
            return locate(code.co_filename, line, code.co_name)
    return None


def raised_at(traceback: TracebackType | None) -> Location | None:
    location = None
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if is_user_file(code.co_filename) and traceback.tb_lineno:
            location = locate(code.co_filename, traceback.tb_lineno, code.co_name)
        traceback = traceback.tb_next
    return location
