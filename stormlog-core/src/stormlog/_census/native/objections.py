"""What rules out a window of allocations, since memray could harm the job there."""

import sys
from collections.abc import Iterator

from stormlog._base.lazy import loaded
from stormlog._base.text import MIB
from stormlog._census.native.profiling import MINDS_A_DEBUGGER, has_a_debugger, profiles
from stormlog._census.native.unwinder import has_lost_its_pipe
from stormlog._census.resizing import resizes_in_place
from stormlog._isolation import UPSET_BY_MEMRAY
from stormlog._model.source import is_user_file, user_files
from stormlog._process.host.headroom import Headroom

# For memray's libraries, its thread and its file. It would print a failure on the job's stderr.
_LEAST_FREE_BYTES = 256 * MIB


def lasting_objections() -> Iterator[str]:
    if sys.platform != "linux":
        yield "that needs Linux"
    # Before, a profile function makes a frame keep copies of its locals, or can meet a dying one.
    if sys.version_info < (3, 11, 1):
        yield "that needs Python 3.11.1 or later"
    import resource

    yield from _rivals(with_objects=False)
    if has_lost_its_pipe():
        yield "the job has closed descriptors that memray needs"
    limit = Headroom().on_host()
    if limit and limit.free_bytes < _LEAST_FREE_BYTES:
        yield f"too little was left of {limit.name}"
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _LEAST_FREE_BYTES:
        yield "the size of the job's files is limited"
    files = {*user_files(), *filter(is_user_file, list(loaded("linecache", "cache") or ()))}
    try:
        "".join([*files, *(each for each in sys.path if type(each) is str)]).encode()
    except UnicodeEncodeError:
        yield "memray cannot take a path that is not UTF-8"
    if sys.version_info < (3, 12) and any(map(resizes_in_place, files)):
        yield "that would break the job's calls of resize() before Python 3.12"


def objections_just_now(*, with_objects: bool) -> Iterator[str]:
    """Keep the GIL from here until the window is open."""
    if profiles() or (loaded("threading", "getprofile") or bool)():
        yield "the job runs a profiler of its own"
    if MINDS_A_DEBUGGER and has_a_debugger():
        yield "that is not safe under a debugger or a coverage tool before Python 3.12"
    yield from _rivals(with_objects=with_objects)


def _rivals(*, with_objects: bool) -> Iterator[str]:
    """Once a window is open, `_isolation` ends it before any of these is imported."""
    for name in UPSET_BY_MEMRAY:
        if name in sys.modules and (with_objects or name != "_tracemalloc"):
            yield f"that is not safe beside {name.lstrip('_')}, which the job has imported"
