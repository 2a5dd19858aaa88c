"""Profile with PyTorch's global profiler."""

from typing import TYPE_CHECKING

from stormlog._base.lazy import lazy_imports

if TYPE_CHECKING:
    from stormlog.torch import (
        get_global_profiler,
        profile_context,
        profile_function,
        set_global_profiler,
    )
else:
    __getattr__, __dir__ = lazy_imports(globals())

__all__ = ["get_global_profiler", "profile_context", "profile_function", "set_global_profiler"]
