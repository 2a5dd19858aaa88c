"""Notice that the job has made a CUDA allocator of its own, as for a memory pool.

PyTorch calls it with the caching allocator locked, and it may wait for the interpreter, as vLLM's
does. A reading holds the interpreter and waits for that lock, so neither would ever return.
"""

from typing import Any

_MAKER = "_cuda_customAllocator"


class CustomAllocators:
    def __init__(self) -> None:
        self.any_made = False
        self._native: Any = None

    def watch(self, torch: Any) -> None:
        # A build without CUDA has none.
        if (make := getattr(torch._C, _MAKER, None)) is None:
            return

        def note_and_make(*args: Any, **kwargs: Any) -> Any:
            self.any_made = True
            return make(*args, **kwargs)

        self._native, self._original, self._hook = torch._C, make, note_and_make
        setattr(torch._C, _MAKER, note_and_make)

    def stop(self) -> None:
        # A later wrapper that calls ours must stay.
        if self._native and getattr(self._native, _MAKER) is self._hook:
            setattr(self._native, _MAKER, self._original)
