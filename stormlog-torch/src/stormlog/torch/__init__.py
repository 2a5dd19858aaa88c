"""Stormlog's PyTorch plugin."""

from typing import TYPE_CHECKING

from stormlog.plugin import lazy_imports

if TYPE_CHECKING:
    from stormlog.torch._estimate import estimate
    from stormlog.torch._hugging_face import HuggingFaceCallback as HuggingFaceCallback
    from stormlog.torch._lightning import LightningCallback as LightningCallback

# Without the callbacks, since `import *` would then need their libraries.
__all__ = ["estimate"]

# Names load on first use, so that importing this package does not import PyTorch.
__getattr__, __dir__ = lazy_imports(globals())
