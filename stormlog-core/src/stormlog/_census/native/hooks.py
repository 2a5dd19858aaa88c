"""Keep memray from replacing the two functions whose replacements can harm a job.

Its `dlopen` searches the disk for a library that is loaded already, and may load another. Its
`PyGILState_Ensure` puts its profile function on any thread, in place of the job's own.

It has no option for that. It replaces by name, from a table of names and functions.
"""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from stormlog._base.errors import StoppedError
from stormlog._process.host.mappings import mapped_files
from stormlog._process.originals import os
from stormlog._process.raw_memory import WORD, read_bytes, read_words

_UNWANTED = ("dlopen", "PyGILState_Ensure")


def without_harmful_hooks(extension: str) -> AbstractContextManager[None]:
    """Afterwards the table is whole again, since the job may come to use memray itself."""
    return _misspelt([_name_in_the_table(extension, name) for name in _UNWANTED])


@contextmanager
def _misspelt(names: list[ctypes.c_size_t]) -> Iterator[None]:
    # Without its first letter, it is the name of no function.
    for name in names:
        name.value += 1
    try:
        yield
    finally:
        for name in names:
            name.value -= 1


def _name_in_the_table(extension: str, name: str) -> ctypes.c_size_t:
    """The pointer to that name, in the extension's own variables."""
    path, text = os.fsencode(os.path.realpath(extension)), name.encode() + b"\0"
    parts = [file for file in mapped_files() if file.path == path]
    within = range(parts[0].start, parts[-1].end) if parts else range(0)
    found = [
        part.start + index * WORD
        for part in parts
        if part.is_writable
        for index, word in enumerate(read_words(part.start, (part.end - part.start) // WORD) or ())
        if word in within and read_bytes(word, len(text)) == text
    ]
    if len(found) != 1:
        raise StoppedError("this release of memray is not as Stormlog expects")
    return ctypes.c_size_t.from_address(found[0])
