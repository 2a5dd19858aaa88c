"""Stormlog's PyTorch plugin."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stormlog.torch._estimate import estimate
    from stormlog.torch._hugging_face import HuggingFaceCallback as HuggingFaceCallback
    from stormlog.torch._lightning import LightningCallback as LightningCallback

# Without the callbacks, since `import *` would then need their libraries.
__all__ = [
    "estimate",
]

# Names load on first use, so that importing this package does not import PyTorch.
_HOMES = {
    "HuggingFaceCallback": "_hugging_face",
    "LightningCallback": "_lightning",
    "estimate": "_estimate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
