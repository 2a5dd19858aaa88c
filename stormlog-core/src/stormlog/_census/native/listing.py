"""Keep out of the way of Python code that lists the loaded libraries, as threadpoolctl does.

It waits for the GIL with the loader's lock held, and memray for that lock with the GIL held.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from stormlog._base.errors import StoppedError
from stormlog._base.lazy import loaded
from stormlog._plugins.kit.patching import patched
from stormlog._process.interpreter import end_profiling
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
            if usual := getattr(owner, method, None):
                stack.enter_context(patched(owner, method, _ending_first(usual)))
        yield


def _ending_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def end_and_call(*arguments: Any) -> Any:
        end_profiling()
        return method(*arguments)

    return end_and_call
