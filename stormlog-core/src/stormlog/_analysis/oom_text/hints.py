"""Tell quickly which parts of a text may hold a message or name a setting."""

import bisect
import itertools
import re
import string
from collections.abc import Iterator, Sequence

# Every message contains one of these near its start, and most contain several, since a logger's
# prefix may split one. They are listed under a part of them, which is searched for first.
_WORDS = {
    "memory": "out of memory, memory error, allocate memory, of shared memory, enough memory,"
    " insufficient shared memory, allocate shared memory, shared memory segment, exceed memory,"
    " exceeded memory limit, job memory limit, step memory limit, out_of_memory, allowed memory,"
    " out_of_device_memory, low on memory, resource: memory, memory: usage, bottom of memory,"
    " memory_limit_:, in memory space, memory space hbm, no available memory, free memory on,"
    " kv cache memory, gpu memory for, shared memory size, available shared memory,"
    " resource: shared memory, resource: tensor memory, amount of gpu memory, of host memory,"
    " amount of memory, memory on the node, memory on node, to memory pressure,"
    " gpu memory allocation failed",
    "cache": "in kv cache, kv cache is needed, the cache blocks, mamba cache blocks",
    "seqlen": r"max seqlen\(",
    "startupisless": "startupisless",
    "outofresource:": "outofresource:",
    "exceededscoped": "exceededscoped",
    "shareddata": r"much shareddata, shareddata\(0x",
    "toomuch": "uses toomuch",
    "devicerequest:": "devicerequest:",
    "nvml_success": "nvml_success",
    "code": "exit code:-9, exit code-9, return code=-9",
    "alloc": "tried to alloc, trying to alloc, unable to alloc, failed to alloc, when allocating,"
    " attempting to alloc, error allocating, alloc_failed, bad_alloc, region_alloc, cuda calloc,"
    " to cuda malloc, error memory allocation, fallocate failed, alloc_conf, gpu_allocator,"
    " client_allocator, client_preallocate, malloc async, by allocator, oom when alloc,"
    " allocating tensor, allocate request, allocated so far, not allocate pinned, host alloc,"
    r" error in allocate, allocate:2\(",
    "kill": "oom-kill, oom_kill, oom kill, killed process, job killed, signal: killed,"
    r" sigkill, \(killed, \d: killed",
    "inuse:": r"\d inuse:, max inuse:",
    "/dev/shm": "extend /dev/shm, device: '/dev/shm",
    "</torch_": "</torch_",
    "dueto": "dueto time limit, dueto preemption",
    "quantization=": "quantization=",
    "_dtype=": r"kv_cache_dtype=\W?fp8",
    "enforce_eager=": "enforce_eager=true",
    "memlimit": "term_memlimit",
    "expandable_": "expandable_segments",
    "max_split_": "max_split_size_mb",
    "buffersize:": "invalid buffersize:",
    "buserror": "signal: buserror",
    "worker": r"dataloader worker \(pid, workers are out, encountered in worker",
    "pagingfile": "pagingfile is too",
    "dsttensor": "dsttensor is not",
}
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
# A paste from a browser has no-break spaces, and a box has borders.
_NO_PART_OF_A_WORD = b" \t\n" + bytes(range(128, 256))
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")


def _pattern(stem: str, words: str) -> re.Pattern[bytes]:
    """A pattern that begins with plain text is searched for several times faster."""
    parts = (word.partition(stem) for word in words.replace(" ", "").split(","))
    return re.compile(f"{stem}(?:{'|'.join(f'(?<={a}{b}){c}' for a, b, c in parts)})".encode())


_HINTS = {stem.encode(): _pattern(stem, words) for stem, words in _WORDS.items()}


def _squeezed(text: str) -> bytes:
    plain = text.encode(errors="replace")
    plain = _COLOUR.sub(b"", plain) if b"\x1b" in plain else plain
    return plain.translate(_LOWER_CASE, _NO_PART_OF_A_WORD)


def _places(squeezed: bytes) -> Iterator[int]:
    for stem, pattern in _HINTS.items():
        if stem in squeezed:
            yield from (match.start() for match in pattern.finditer(squeezed))


def has_hint(text: str) -> bool:
    return next(_places(_squeezed(text)), None) is not None


def hinted_ranges(lines: Sequence[str], before: int, after: int) -> list[range]:
    """The lines that have a hint, with some before and after them."""
    if not has_hint("".join(lines)):
        return []
    pieces = list(map(_squeezed, lines))
    ends = list(itertools.accumulate(map(len, pieces)))
    ranges: list[range] = []
    for line in sorted(bisect.bisect_right(ends, place) for place in _places(b"".join(pieces))):
        start = max(line - before, 0)
        if ranges and start <= ranges[-1].stop:
            start = ranges.pop().start
        ranges.append(range(start, line + after))
    return ranges
