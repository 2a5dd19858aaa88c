"""How a plugin adds a kind of file that Stormlog can open."""

from collections.abc import Callable

import attrs

from stormlog._model.recording import Recording
from stormlog._storage.foreign.input import Input


@attrs.frozen(kw_only=True)
class Reader:
    """A kind of file or folder that `analyze`, `export` and `load` accept beside recordings.

    `recognises` judges by content, from the input's `head`. `read` fills a `Draft` and finishes
    it, or raises StormlogError if nothing at all can be read.
    """

    name: str
    recognises: Callable[[Input], bool]
    read: Callable[[Input], Recording]
    # It takes nearly anything, so it is asked after the others.
    last_resort: bool = False
