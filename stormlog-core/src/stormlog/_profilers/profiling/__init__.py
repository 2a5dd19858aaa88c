"""The profilers and trackers, and the base of each framework's own.

A framework's classes take these helpers from here, since they may import nothing else private.
"""

from stormlog._base.errors import describe
from stormlog._base.lazy import is_installed, require
from stormlog._base.text import MIB
from stormlog._model import series_names
from stormlog._process.signal_handlers import contained
from stormlog._process.threads import fork_safe_lock
from stormlog._storage.write.user_files import unused

__all__ = [
    "MIB",
    "contained",
    "describe",
    "fork_safe_lock",
    "is_installed",
    "require",
    "series_names",
    "unused",
]
