"""Keep our readings from spoiling a CUDA graph that the job is capturing.

cudaMallocAsync's statistics come from the driver's memory pool. Asking for them during a capture
invalidates it, from any thread that has not declared itself "relaxed".
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RELAXED = 2


@contextmanager
def relaxed(torch: Any) -> Iterator[None]:
    """Raises RuntimeError if the calling thread cannot be relaxed."""
    import ctypes

    exchange, mode = _exchange_function(torch), ctypes.c_int(_RELAXED)
    if exchange is None or exchange(ctypes.byref(mode)):
        raise RuntimeError("reading it could spoil the capture of a CUDA graph")
    try:
        yield
    finally:
        # At the edge of a phase, this is the job's own thread.
        exchange(ctypes.byref(mode))


@functools.cache
def _exchange_function(torch: Any) -> Any:
    import ctypes

    try:
        if torch.version.hip:
            # The lookup goes on into the libraries that PyTorch is linked to.
            return ctypes.CDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return None
