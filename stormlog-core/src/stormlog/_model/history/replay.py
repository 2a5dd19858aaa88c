"""Replay an allocator's trace, to learn how full it was and when each block lived."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import attrs

Entry = Mapping[str, Any]

# The first that a trace has is the one that counts. Memory stops being allocated when its release
# is requested, and an old or a filtered trace has only the others.
_FREES = ("free_requested", "free", "free_completed")
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
# Below this, no sum of two totals leaves 64 bits.
MOST_BYTES = 2**60
_PAIRS_COMPARED, _FRAMES_COMPARED = 32, 256


@attrs.define(eq=False)
class Block:
    size: int
    # As the snapshot has them, innermost first.
    frames: Sequence[Any]
    # The allocator rounds this up.
    requested: int
    # The moment at which it appears, and the first at which it is gone.
    born: int = 0
    died: int = 0


@attrs.frozen(kw_only=True)
class Replay:
    """Moment 0 is just before the trace, and moment N just after its Nth entry."""

    allocated: list[int]
    # How much was reserved at each moment, beyond what was at the end.
    reserved_more: list[int]
    # In the order of their birth.
    blocks: list[Block]
    # The requests that failed, as blocks that die as they are born.
    failures: list[Block]

    @property
    def peak(self) -> int:
        """The first of equal highs, unless the last has less from before the trace began."""
        first = self.allocated.index(highest := max(self.allocated))
        last = len(self.allocated) - 1 - self.allocated[::-1].index(highest)
        without_stacks = (block for block in self.blocks if not (block.born or block.frames))
        return last if any(first < block.died <= last for block in without_stacks) else first

    def alive_at(self, moment: int) -> list[Block]:
        return [block for block in self.blocks if block.born <= moment < block.died]


def replay(trace: Sequence[Entry], at_end: Mapping[int, Block], unit: int = 1) -> Replay:
    """A trace may lack its start, so it is anchored in the blocks at its end, by their address.

    It has only the sizes that were requested, which are rounded up to `unit`.
    """
    actions = {entry["action"] for entry in trace}
    frees = next((action for action in _FREES if action in actions), None)
    never = len(trace) + 1
    older: list[Block] = []
    newer: list[Block] = []
    failures: list[Block] = []
    live: dict[int, Block] = {}
    reserves = [0] * never
    # Unless a release was told to keep its own stack, it has that of the allocation.
    same_stacks: list[bool] = []
    for moment, entry in enumerate(trace, 1):
        action = entry["action"]
        if action == "alloc":
            if unfreed := live.get(entry["addr"]):
                unfreed.died = moment
            live[entry["addr"]] = block = _block(entry, unit, moment, never)
            newer.append(block)
        elif action == frees:
            if freed := live.pop(entry["addr"], None):
                freed.died = moment
                if freed.frames and len(same_stacks) < _PAIRS_COMPARED:
                    same_stacks.append(_are_alike(freed.frames, entry.get("frames") or ()))
            else:
                older.append(_block(entry, unit, 0, moment))
        elif action == "oom":
            failures.append(_block(entry, unit, moment, moment))
        elif action in _RESERVES:
            reserves[moment] = _RESERVES[action] * int(entry["size"])
    if not (same_stacks and all(same_stacks)):
        for block in older:
            block.frames = ()
    for address, last in at_end.items():
        if same := live.get(address):
            same.size, same.frames = last.size, last.frames or same.frames
        else:
            older.append(attrs.evolve(last, born=0, died=never))

    blocks, changes = older + newer, [0] * (never + 1)
    for block in blocks:
        changes[block.born] += block.size
        changes[block.died] -= block.size
    sizes = [block.size for block in blocks]
    if min(sizes, default=0) < 0 or max(sum(sizes), sum(map(abs, reserves))) >= MOST_BYTES:
        raise ValueError("its sizes are out of range")
    reserves[0] = -sum(reserves)
    return Replay(
        allocated=list(accumulate(changes[:-1])),
        reserved_more=list(accumulate(reserves)),
        blocks=blocks,
        failures=failures,
    )


def _block(entry: Entry, unit: int, born: int, died: int) -> Block:
    requested = int(entry["size"])
    return Block(requested + -requested % unit, entry.get("frames") or (), requested, born, died)


def _are_alike(frames: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whole frames are not compared, since those of a damaged file may nest without end."""
    return frames is others or (
        len(frames) == len(others)
        and all(
            isinstance(a, dict) and isinstance(b, dict) and _line_of(a) == _line_of(b)
            for a, b in zip(frames[:_FRAMES_COMPARED], others, strict=False)
        )
    )


def _line_of(frame: dict[str, Any]) -> int | None:
    return line if isinstance(line := frame.get("line"), int) else None
