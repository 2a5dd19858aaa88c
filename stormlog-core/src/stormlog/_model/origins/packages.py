"""Tell which installed package a file belongs to, without running any of its code."""

import re
import sys
from contextlib import suppress
from functools import lru_cache

from stormlog._base.lazy import loaded
from stormlog._model.records import Library
from stormlog._model.source import STANDARD_LIBRARY
from stormlog._process.originals import open, os

_INSTALLED = re.compile(r"(.*[/\\](?:site|dist)-packages[/\\])_?(\w+)")
_DISTRIBUTION = re.compile(r"(\w+)-(.+)\.dist-info")
_CONTAINERS = {"_collections_abc", "_weakrefset", "collections", "functools", "queue", "weakref"}


@lru_cache(maxsize=16384)
def package_of(file: str) -> str | None:
    """The name under which it is imported. `_duckdb` is a part of `duckdb`."""
    return installed[2] if (installed := _INSTALLED.match(file)) else None


def path_in_package(file: str) -> str:
    """From the package's own folder on: "matplotlib/pyplot.py"."""
    return file[installed.end(1) :] if (installed := _INSTALLED.match(file)) else file


def version_of(file: str) -> str | None:
    version = loaded(package_of(file) or "", "__version__")
    if issubclass(type(version), str):
        return str.__str__(version)
    # To read every distribution's record would hold up the job.
    found = _distribution(file, named_like=package_of(file) or "")
    return found[2] if found else None


def as_released(library: Library) -> str:
    """Under the name by which it is installed, if its file is on this machine: pyzmq for zmq."""
    found = _distribution(library.file or "", named_like="")
    name = found[1].replace("_", "-") if found and found[1] != library.name else library.name
    return str(Library(name=name, version=library.version))


@lru_cache(maxsize=1024)
def _distribution(file: str, *, named_like: str) -> re.Match[str] | None:
    """Several distributions may share one package, so it is that whose record lists the file."""
    if installed := _INSTALLED.match(file):
        folder = installed[1]
        with suppress(OSError, ValueError):
            entry = b"\n" + os.fsencode(path_in_package(file).replace(os.sep, "/")) + b","
            for found in filter(None, map(_DISTRIBUTION.fullmatch, os.listdir(folder))):
                if named_like.lower() in found[1].lower():
                    with suppress(OSError), open(f"{folder}{found[0]}/RECORD", "rb") as record:
                        if entry in b"\n" + record.read():
                            return found
    return None


def library_at(file: str, line: int | None = None) -> Library | None:
    """With no line, it names no file either."""
    if not (name := package_of(file)):
        return None
    return Library(name=name, version=version_of(file), file=file if line else None, line=line)


@lru_cache(maxsize=1024)
def standard_module_of(file: str) -> str | None:
    """Of Python's own, unless it only provides containers, which keep things for their callers."""
    module = file.removeprefix(STANDARD_LIBRARY).partition(os.sep)[0].removesuffix(".py")
    is_standard = file.startswith(STANDARD_LIBRARY) and module in sys.stdlib_module_names
    return module if is_standard and module not in _CONTAINERS else None
