"""On the host, PyTorch's smaller arrays come from glibc's heap, which keeps what it has had."""

from collections.abc import Iterator

import attrs

from stormlog._analysis.peak.labels import FREED
from stormlog._analysis.remedies import reading
from stormlog._base.text import MIB
from stormlog._model import repeats
from stormlog._model.peak import Moment, PeakPart, PeakTraced
from stormlog._model.remedies import Change, Situation, is_passing

# glibc maps larger blocks one by one, and returns each as it is freed.
_LARGEST_IN_THE_HEAP = 32 * MIB
SETTING = f"MALLOC_MMAP_THRESHOLD_={MIB}"


def with_the_heap(situation: Situation, change: Change, share: float = 1) -> Change:
    """For a change after which the step's arrays have this share of their size."""
    parts = situation.parts(is_passing)
    sizes = [(part.bytes, size) for part in parts if (size := repeats.array_bytes(part))]
    in_the_heap = sum(n for n, size in sizes if size * share <= _LARGEST_IN_THE_HEAP)
    traces = [each for each in situation.events(PeakTraced) if each.device == situation.device]
    is_glibc = any(each.freed_bytes or each.largest_blocks_bytes for each in traces)
    is_mostly = in_the_heap > sum(n for n, _ in sizes) / 2
    if not (is_glibc and is_mostly and reading.framework(situation, parts) == "torch"):
        return change
    own = change.replay

    def replay(moment: Moment) -> Iterator[PeakPart]:
        return (part for part in (own(moment) if own else ()) if part.holder != FREED)

    return attrs.evolve(
        change,
        advice=f"{change.advice} Set {SETTING} too, or the C allocator keeps much of the saving.",
        replay=replay if own else None,
    )
