"""What the environment asks of PyTorch's caching allocator and of cuBLAS."""

import os
import re
import sys
from typing import Any

import attrs

from stormlog.torch._allocators import _SETTINGS

MIB = 2**20
_SETTING = re.compile(r"([^:,]+):(\[[^]]*]|[^,]*)|[^,]+")
_SIZES = {
    "max_split_size_mb": "max_split",
    "max_non_split_rounding_mb": "max_unsplit_waste",
    "large_segment_size_mb": "large_segment",
}
# PyTorch refuses a size that is no larger.
_LEAST_MIB = 10
_WITHOUT_EFFECT = re.compile(r"pinned_|release_lock_on_|backend:native$")
# The default from Hopper on. Older GPUs take 8 MiB.
_CUBLAS_BYTES = 32 * MIB


@attrs.frozen(kw_only=True)
class AllocatorSettings:
    expandable: bool = False
    max_split: int = sys.maxsize
    max_unsplit_waste: int = 20 * MIB
    large_segment: int = 20 * MIB
    # Sizes from which on `roundup_power2_divisions` has each value, in rising order.
    roundings: tuple[tuple[int, int], ...] = ()
    cublas_bytes: int = _CUBLAS_BYTES
    not_modelled: tuple[str, ...] = ()

    def divisions(self, size: int) -> int:
        return next((count for least, count in reversed(self.roundings) if size >= least), 0)


def settings_now() -> AllocatorSettings:
    text = next((os.environ[name] for name in _SETTINGS if name in os.environ), "")
    fields: dict[str, Any] = {}
    unknown = []
    for setting in _SETTING.finditer("".join(text.split())):
        try:
            fields |= _field(*setting.groups(""))
        except ValueError:
            if not _WITHOUT_EFFECT.match(setting[0]):
                unknown.append(setting[0])
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        unknown.append("PYTORCH_NO_CUDA_MEMORY_CACHING")
    if buffers := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        fields["cublas_bytes"] = sum(int(kib) * 1024 * int(count) for kib, count in buffers)
    return AllocatorSettings(**fields, not_modelled=tuple(unknown))


def _field(name: str, value: str) -> dict[str, Any]:
    if name == "expandable_segments" and value in ("True", "False"):
        return {"expandable": value == "True"}
    if name in _SIZES and int(value) > _LEAST_MIB:
        return {_SIZES[name]: int(value) * MIB}
    if name == "roundup_power2_divisions":
        return {"roundings": _roundings(value)}
    raise ValueError


def _roundings(value: str) -> tuple[tuple[int, int], ...]:
    """In "[256:1,512:2,>:4]", a size stands for those up to its double, and the first for all
    below it too."""
    pairs = value.strip("[]").split(",") if value.startswith("[") else [f">:{value}"]
    roundings, end = [], 0
    for mib, count in (pair.split(":") for pair in pairs):
        start = end if mib == ">" or not end else int(mib) * MIB
        roundings.append((start, int(count)))
        if mib != ">":
            end = 2 * int(mib) * MIB
            roundings.append((end, 0))
    return tuple(roundings)
