"""Which errors mean that TensorFlow ran out of memory, and TensorFlow's remedies."""

import re
import sys
from functools import partial

from stormlog.plugin import Advice, FailedRequest

# The same class is raised for a full disk, and for too many open files.
_FOR_MEMORY = re.compile(r"\bOOM when|[Oo]ut of memory|[Ff]ailed to allocate")


def failed_request(error: BaseException) -> FailedRequest | None:
    errors = sys.modules.get("tensorflow.python.framework.errors_impl")
    is_ours = isinstance(error, getattr(errors, "ResourceExhaustedError", ()))
    return FailedRequest() if is_ours and _FOR_MEMORY.search(str(error)) else None


_advice = partial(Advice, packages=("tensorflow",))
_ALLOCATOR = "TF_GPU_ALLOCATOR"

ADVICE = [
    _advice(
        cause="fragmentation", text=f"Set {_ALLOCATOR}=cuda_malloc_async.", unless=(_ALLOCATOR,)
    ),
    _advice(cause="process_cap", text="Look for a logical device's memory_limit."),
    _advice(
        cause="native",
        text="oneDNN keeps a kernel for each input shape, which TF_ENABLE_ONEDNN_OPTS=0 stops.",
        native_calls=("dnnl::", "Mkl"),
    ),
    _advice(cause="unnamed_holder", text="Close any gradient tape that is open across steps."),
    _advice(cause="crowded_gpu", text="Call tf.config.set_visible_devices() first."),
]
