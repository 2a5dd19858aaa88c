"""Replay a device's allocations through the caching allocator, to find what it reserves."""

import math
from collections.abc import Iterator, Sequence

import attrs

from stormlog.torch._estimate.allocator import Allocator, Full, Span
from stormlog.torch._estimate.ledger import Account, Block

# Each capacity that is tried lies at least this share of the reserved peak below the last.
_STRIDE = 0.01


@attrs.frozen
class Reserved:
    # On a GPU with memory to spare.
    peak_bytes: int
    # With less to spare, the allocator gives back its cache and tries again.
    least_bytes: int
    # How many steps the optimizer had taken when the peak was reached.
    steps: int


def reserved(account: Account) -> Reserved:
    events = [block for _, block in sorted(_events(account), key=lambda event: event[0])]
    peak_bytes, steps = _replay(account, events, math.inf)
    # A job may fail at one capacity and run at a lower one, so halving would not be safe.
    least_bytes = peak_bytes
    while least_bytes:
        try:
            least_bytes, _ = _replay(account, events, least_bytes - _STRIDE * peak_bytes)
        except Full:
            break
    return Reserved(peak_bytes, least_bytes, steps)


def _events(account: Account) -> Iterator[tuple[int, Block | None]]:
    """A block comes once at its birth and once at its death. None empties the cache."""
    for block in (*account.blocks, *account.cublas.values()):
        if block.size_bytes:
            yield block.born, block
            if block.died is not None:
                yield block.died, block
    yield from ((position, None) for position in account.emptied)


def _replay(account: Account, events: Sequence[Block | None], capacity: float) -> tuple[int, int]:
    allocator, steps = Allocator(account.settings, capacity), 0
    spans: dict[Block, Span] = {}
    for block in events:
        if block is None:
            allocator.empty_cache()
        elif span := spans.pop(block, None):
            allocator.free(span)
        else:
            before = allocator.peak_bytes
            spans[block] = allocator.allocate(block.size_bytes, block.stream)
            steps = block.steps if allocator.peak_bytes > before else steps
    return allocator.peak_bytes, steps
