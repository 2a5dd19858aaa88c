"""Keep out of the way of Python code that lists the loaded libraries, as threadpoolctl does.

It waits for the GIL with the loader's lock held, and memray for that lock with the GIL held.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stormlog._base.errors import StoppedError
from stormlog._base.lazy import loaded
from stormlog._census.native.profiling import ending_before
from stormlog._process.stacks import current_frames, instructions_of

_LISTS = "dl_iterate_phdr"
_METHODS = {
    "ThreadpoolController": f"_find_libraries_with_{_LISTS}",
    "_ThreadpoolInfo": f"_find_modules_with_{_LISTS}",
}


def check_that_no_thread_lists() -> None:
    """That holds for as long as the GIL is kept."""
    codes = (code for thread in list(current_frames()) for code in instructions_of(thread)[0])
    if any(_LISTS in code.co_names for code in codes):
        raise StoppedError("the job was listing its libraries")


@contextmanager
def ending_before_a_listing() -> Iterator[None]:
    check_that_no_thread_lists()
    with ExitStack() as stack:
        for name, method in _METHODS.items():
            owner = loaded("threadpoolctl", name)
            if hasattr(owner, method):
                stack.enter_context(ending_before(owner, method))
        yield
