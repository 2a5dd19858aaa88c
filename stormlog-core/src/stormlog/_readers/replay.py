"""Replay a PyTorch allocator's trace, to learn how full it was and what filled it."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

# A block's size, and the frames that made it. They are None if that was before the trace began.
Block = tuple[int, Sequence[Any] | None]

# The first that a trace has is the one that counts. Memory stops being allocated when its release
# is requested, and an old or a filtered trace has only the others.
_FREES = ("free_requested", "free", "free_completed")
# Below this, no sum of two totals leaves 64 bits.
MOST_BYTES = 2**60
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


@attrs.frozen(kw_only=True)
class Replay:
    """Moment 0 is just before the trace, and moment N just after its Nth entry."""

    allocated: NDArray[np.int64]
    reserved: NDArray[np.int64]
    # Each block, the moment at which it appears and the first at which it is gone.
    blocks: list[Block]
    born: NDArray[np.int64]
    died: NDArray[np.int64]

    def alive_at(self, moment: int) -> Iterator[Block]:
        for index in np.flatnonzero((self.born <= moment) & (moment < self.died)).tolist():
            yield self.blocks[index]


def replay(trace: Sequence[dict[str, Any]], at_dump: dict[int, Block], reserved: int) -> Replay:
    """A trace may lack its start, so it is anchored in the blocks and segments at the dump."""
    actions = {entry["action"] for entry in trace}
    frees = next((action for action in _FREES if action in actions), None)
    never = len(trace) + 1
    blocks: list[Block] = []
    born: list[int] = []
    died: list[int] = []
    live: dict[int, int] = {}
    reserves = np.zeros(never, dtype=np.int64)
    for moment, entry in enumerate(trace, 1):
        action = entry["action"]
        if action == "alloc":
            if (unfreed := live.get(entry["addr"])) is not None:
                died[unfreed] = moment
            live[entry["addr"]] = len(blocks)
            blocks.append((entry["size"], entry.get("frames", ())))
            born.append(moment)
            died.append(never)
        elif action == frees:
            if (index := live.pop(entry["addr"], None)) is not None:
                died[index] = moment
            else:
                blocks.append((entry["size"], None))
                born.append(0)
                died.append(moment)
        elif action in _RESERVES:
            reserves[moment] = _RESERVES[action] * entry["size"]

    for address, (size, frames) in at_dump.items():
        if (index := live.get(address)) is not None:
            # The trace has the size that was asked for, and the block is a little larger.
            blocks[index] = size, frames or blocks[index][1]
        else:
            blocks.append((size, frames or (None if trace else ())))
            born.append(0)
            died.append(never)

    sizes = np.array([size for size, _ in blocks], dtype=np.int64)
    if sizes.min(initial=0) < 0 or max(map(_total, (sizes, reserves))) >= MOST_BYTES:
        raise ValueError("its sizes are out of range")
    births, deaths = np.array(born, dtype=np.int64), np.array(died, dtype=np.int64)
    changes = np.zeros(never + 1, dtype=np.int64)
    np.add.at(changes, births, sizes)
    np.subtract.at(changes, deaths, sizes)
    allocated = changes[:-1].cumsum()
    return Replay(
        allocated=allocated,
        reserved=np.maximum(reserves.cumsum() + (reserved - reserves.sum()), allocated),
        blocks=blocks,
        born=births,
        died=deaths,
    )


def _total(sizes: NDArray[np.int64]) -> float:
    return float(np.abs(sizes.astype(float)).sum())
