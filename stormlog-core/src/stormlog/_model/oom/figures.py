"""What is known of one out-of-memory failure."""

import re

import attrs

from stormlog._model.records import HOST

# Messages give two decimals of a GiB.
ROUNDING = 0.01
_LARGE_POOLS_SHARE = 0.1

# A setting that advice may name, and how it is written when it is on.
_SETTINGS = {
    "expandable_segments": r"expandable_segments['\"]?\s*[:=]\s*True"
    r"|expandable_segments(?: ?not ?supported|: ?memory ?mapping ?failed)",
    "max_split_size_mb": r"max_split_size_mb['\"]?\s*[:=]\s*\d",
    "cudaMallocAsync": r"backend\s*:\s*cudaMallocAsync",
    "TF_GPU_ALLOCATOR": r"TF_GPU_ALLOCATOR\W{1,6}cuda_malloc_async|Using ?CUDA ?malloc ?Async",
    "TF_FORCE_GPU_ALLOW_GROWTH": r"TF_FORCE_GPU_ALLOW_GROWTH\W{1,6}true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": r"XLA_PYTHON_CLIENT_PREALLOCATE\W{1,6}(?:false|0)",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": r"XLA_(?:PYTHON_)?CLIENT_MEM_FRACTION\W{1,6}\d",
    "XLA_PYTHON_CLIENT_ALLOCATOR": r"XLA_PYTHON_CLIENT_ALLOCATOR\W{1,6}(?:platform|cuda_async|vmm)",
    # As vLLM and SGLang print their configuration.
    "quantization": r"\Wquantization=(?!None)['\"]?\w",
    "kv_cache_dtype": r"kv_cache_dtype=['\"]?fp8",
    "enforce_eager": r"enforce_eager=True,",
}


@attrs.frozen(kw_only=True)
class Figures:
    """The state of the device when a request failed. None is unknown."""

    # The library that spoke, such as torch or vllm, or system for the kernel or a scheduler.
    framework: str | None = None
    # The inference server in which it happened.
    server: str | None = None
    device: str | None = None
    shared_memory: bool = False
    # Page-locked host memory was refused.
    pinned: bool = False
    # These are the driver's own words, which are the same for the device and for pinned memory.
    may_be_pinned: bool = False
    # A kernel's block does not fit in the chip's own memory, whose size is `capacity_bytes`.
    on_chip: bool = False
    # A server's key-value cache is too small. `free_bytes` is what there is for it.
    kv_cache: bool = False
    # The request is a server's whole share of the device, which it checks before it loads a model.
    at_startup: bool = False
    # The message does not speak of memory: "nvml", "sigkill", "worker_killed" or "copy".
    symptom: str | None = None
    # The symptom's cause was seen to be lack of memory.
    confirmed: bool = False
    # The process was killed for it, so there is no request.
    killed: bool = False
    # The request is the scratch memory of one compiled program, or its whole plan.
    compiled_program: bool = False
    requested_bytes: int | None = None
    capacity_bytes: int | None = None
    allocated_bytes: int | None = None
    # Unused in private pools. No request can have it, so it is a part of `allocated_bytes`.
    private_pool_bytes: int | None = None
    # All that the allocator holds, `allocated_bytes` included.
    reserved_bytes: int | None = None
    free_bytes: int | None = None
    # A cap on this process's allocator that is below the capacity.
    allowed_bytes: int | None = None
    other_processes_bytes: int | None = None
    # This process's memory that the allocator does not hold.
    outside_bytes: int | None = None
    # What this process's allocator of page-locked memory holds.
    pinned_bytes: int | None = None
    # The longest sequence that a server must take, and the longest that its cache can.
    tokens: int | None = None
    cache_tokens: int | None = None
    # From `settings_on`, and from the calls that led to the error.
    settings: frozenset[str] = frozenset()

    @property
    def is_suspected(self) -> bool:
        """Lack of memory is only the usual reason for the message."""
        return self.symptom is not None and not self.confirmed

    @property
    def has_large_pools(self) -> bool:
        return (self.private_pool_bytes or 0) >= _LARGE_POOLS_SHARE * (self.allocated_bytes or 1)

    def as_pinned(self) -> "Figures":
        return attrs.evolve(self, pinned=True, device=HOST)


def settings_on(text: str) -> frozenset[str]:
    """The allocator settings that are on, in text such as "NAME=value NAME=key:value"."""
    return frozenset(name for name, on in _SETTINGS.items() if re.search(on, text, re.IGNORECASE))
