"""Decide whether a frozen copy of this process could do the job harm."""

from collections.abc import Callable
from contextlib import suppress

from stormlog._base.errors import StoppedError
from stormlog._base.text import MIB
from stormlog._process.host.headroom import Headroom
from stormlog._process.host.mappings import mapped_files
from stormlog._process.host.process import read_file, read_memory, status_number
from stormlog._process.originals import os

# Whatever the job writes or frees meanwhile stays in the copy, so a larger job needs more.
_LEAST_FREE_BYTES, _LEAST_FREE_SHARE = 256 * MIB, 0.25
_LEAST_ADDRESS_SPACE_BYTES = 128 * MIB
# The job, the copy's two processes, and one more for safety.
_TIMES_COUNTED_BY_SLURM = 4


class NoCopyError(StoppedError):
    """A copy is unsafe or impossible here. To read the job itself may still be safe."""

    @classmethod
    def for_lack_of(cls, limit: str) -> "NoCopyError":
        return cls(f"too little was left of {limit} for a copy of the process")

    @classmethod
    def of(cls, error: OSError) -> "NoCopyError":
        return cls(f"no copy of the process could be made ({error.strerror})")


def check_the_system() -> None:
    with suppress(FileNotFoundError):
        if read_file("/proc/sys/vm/overcommit_memory").strip() == b"2":
            raise NoCopyError("a copy of the process would count against the strict commit limit")
    # On older kernels, a card would go on writing to pages that only the copy still has.
    has_a_card = any(file.path.startswith(b"/dev/infiniband/") for file in mapped_files())
    if has_a_card or status_number(b"VmPin"):
        raise NoCopyError("a process that uses RDMA or pins pages cannot be copied safely")


def room_check() -> Callable[[], None]:
    """Check that there is room now. The check returned raises once half of that is gone."""
    headroom, memory = Headroom(), read_memory(os.getpid())
    size = (memory.anonymous_bytes or memory.rss_bytes) if memory else 0
    shared = headroom.shared()
    needs = _LEAST_FREE_BYTES + _LEAST_FREE_SHARE * size, _LEAST_ADDRESS_SPACE_BYTES
    for limit, need in zip((shared, headroom.own()), needs, strict=True):
        if limit and limit.free_bytes < need:
            raise NoCopyError.for_lack_of(limit.name)
    # Where no cgroup enforces its limit, Slurm may add up the processes' resident memory and kill.
    if not (shared and shared.group) and 0 < _slurm_limit() < _TIMES_COUNTED_BY_SLURM * size:
        raise NoCopyError.for_lack_of("the memory that Slurm allows")

    def check() -> None:
        if shared and (now := headroom.shared()) and now.free_bytes < shared.free_bytes / 2:
            raise NoCopyError.for_lack_of(now.name)

    return check


def _slurm_limit() -> int:
    """Each task's share, or 0 if there is none."""

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    mib = number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    return mib * MIB // (number("NTASKS_PER_NODE") or 1)
