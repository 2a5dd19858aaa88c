"""Recognise an out-of-memory error by its text, and read the figures in it."""

import math
import re

import attrs

_SIZE = r"([\d.]+(?:e\+?\d+)?) ?(bytes|[KMGTPE]i?B|B)\b"
_SHARED_MEMORY = re.compile(
    r"out of shared memory|unable to (?:write to file|allocate shared memory)[^\n]*No space left"
)
# An error's class where a traceback shows it, and not where a message only speaks of it.
_RAISED = r"(?:^|: )[\w.]*{}(?::|$)"
_ON_HOST = re.compile(
    _RAISED.format("(?<!OutOf)MemoryError")
    + r"|DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc"
    r"|Cannot allocate memory|by allocator (?:mkl)?cpu\b|device:CPU:\d+ by allocator",
    re.MULTILINE,
)
_ANYWHERE = re.compile(
    _RAISED.format("OutOfMemoryError")
    + r"|(?:CUDA|HIP|XPU|backend|error:) out of memory|OOM when allocating"
    r"|_STATUS_ALLOC_FAILED|(?:RESOURCE_EXHAUSTED|ResourceExhaustedError|INTERNAL)"
    r"[^\n]*(?:[Oo]ut of memory|[Ff]ailed to allocate|Error allocating|Attempting to allocate)",
    re.MULTILINE,
)
_REQUESTED = re.compile(rf"(?:allocate|allocating)(?: request for)? {_SIZE}")
_CAPACITY = re.compile(rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity|max allowed: {_SIZE}")
_ALLOCATED = re.compile(rf"{_SIZE} (?:is allocated by|already allocated)|MPS allocated: {_SIZE}")
_TORCH_DEVICE = re.compile(r"(CUDA|HIP|XPU) out of memory.*?GPU (\d+)|(MPS) backend")
_TF_DEVICE = re.compile(r"device:(GPU:\d+)")
_TF_TENSOR = re.compile(
    r"tensor with shape ?\[([\d,]+)\] and type (bool|half|float|double|[a-z]+(\d+))\b"
)
_TF_BITS = {"bool": 8, "half": 16, "float": 32, "double": 64}


@attrs.frozen(kw_only=True)
class OomMessage:
    on_host: bool
    shared_memory: bool
    device: str | None
    requested_bytes: int | None
    capacity_bytes: int | None
    allocated_bytes: int | None


def parse_oom(text: str) -> OomMessage | None:
    """`text` is "ErrorType: message". None if that is no out-of-memory error."""
    shared = bool(_SHARED_MEMORY.search(text))
    on_host = shared or bool(_ON_HOST.search(text))
    if not (on_host or _ANYWHERE.search(text)):
        return None
    return OomMessage(
        on_host=on_host,
        shared_memory=shared,
        device=_device(text),
        requested_bytes=_size(_REQUESTED, text) or _tensor_size(text),
        capacity_bytes=_size(_CAPACITY, text),
        allocated_bytes=_size(_ALLOCATED, text),
    )


def _device(text: str) -> str | None:
    if match := _TORCH_DEVICE.search(text):
        return "mps:0" if match[3] else f"{'xpu' if match[1] == 'XPU' else 'cuda'}:{match[2]}"
    match = _TF_DEVICE.search(text)
    return match[1] if match else None


def _tensor_size(text: str) -> int | None:
    match = _TF_TENSOR.search(text)
    if match is None:
        return None
    elements = math.prod(int(length) for length in match[1].split(",") if length)
    return elements * (int(match[3]) if match[3] else _TF_BITS[match[2]]) // 8


def _size(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    if match is None:
        return None
    number, unit = filter(None, match.groups())
    # The frameworks mean powers of 1024, also where they write "GB".
    scale: int = 1024 ** "BKMGTPE".index(unit[0].upper())
    try:
        return int(number) * scale if number.isdecimal() else round(float(number) * scale)
    except (ValueError, OverflowError):
        return None
