"""Stormlog's PyTorch plugin."""

from typing import TYPE_CHECKING

from stormlog.plugin import lazy_imports

if TYPE_CHECKING:
    from stormlog.torch._estimate import estimate
    from stormlog.torch._hugging_face import HuggingFaceCallback as HuggingFaceCallback
    from stormlog.torch._lightning import LightningCallback as LightningCallback
    from stormlog.torch._profilers.context import (
        get_global_profiler,
        profile_context,
        profile_function,
        set_global_profiler,
    )
    from stormlog.torch._profilers.device import (
        build_device_memory_collector,
        detect_torch_runtime_backend,
        get_gpu_info,
    )
    from stormlog.torch._profilers.profiler import GPUMemoryProfiler

# Without the callbacks, since `import *` would then need their libraries.
__all__ = [
    "GPUMemoryProfiler",
    "build_device_memory_collector",
    "detect_torch_runtime_backend",
    "estimate",
    "get_global_profiler",
    "get_gpu_info",
    "profile_context",
    "profile_function",
    "set_global_profiler",
]

# Names load on first use, so that importing this package does not import PyTorch.
__getattr__, __dir__ = lazy_imports(globals())
