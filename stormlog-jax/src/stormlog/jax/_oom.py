"""Which errors mean that JAX ran out of memory, and JAX's remedies."""

import re
import sys
from functools import partial

from stormlog.plugin import Advice, FailedRequest

# XLA has one class for all its errors, and one status for all that can be used up.
_FOR_MEMORY = re.compile(r"RESOURCE_EXHAUSTED: .*(?:[Oo]ut of memory|allocat)")


def failed_request(error: BaseException) -> FailedRequest | None:
    is_ours = isinstance(error, getattr(sys.modules.get("jax.errors"), "JaxRuntimeError", ()))
    return FailedRequest() if is_ours and _FOR_MEMORY.match(str(error)) else None


_advice = partial(Advice, packages=("jax", "jaxlib"))
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"

ADVICE = [
    _advice(cause="fragmentation", text=f"Try {_ALLOCATOR}=cuda_async.", unless=(_ALLOCATOR,)),
    _advice(
        cause="process_cap",
        text="Raise XLA_PYTHON_CLIENT_MEM_FRACTION, which is 0.75 unless it is set.",
    ),
    _advice(
        cause="compiled_function",
        text="stormlog.jax.estimate() on that function lists its largest arrays with their lines,"
        " and what would make it smaller.",
    ),
    _advice(cause="kept_numbers", text="For a loss or a metric, keep loss.item()."),
    _advice(cause="crowded_gpu", text="Give jax.distributed.initialize() its local_device_ids."),
]
