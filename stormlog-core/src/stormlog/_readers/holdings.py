"""Sum memory by the line that made it."""

from collections import Counter
from collections.abc import Iterable

from stormlog._model.file_events import Holding, Holdings
from stormlog._model.records import Location

_MOST_LINES = 50


def holdings(
    device: str, moment: str, blocks: Iterable[tuple[Location | str, int, int]], time_s: float = 0.0
) -> Holdings:
    """Each of `blocks` is a line or the reason for none, some bytes, and the count of blocks."""
    sizes: Counter[Location | str] = Counter()
    counts: Counter[Location | str] = Counter()
    for made, size, count in blocks:
        sizes[made] += size
        counts[made] += count
    lines = tuple(
        Holding(
            location=made if isinstance(made, Location) else None,
            origin=made if isinstance(made, str) else None,
            bytes=size,
            blocks=counts[made],
        )
        for made, size in sizes.most_common(_MOST_LINES)
        if size > 0
    )
    return Holdings(
        time_s=time_s, device=device, moment=moment, total_bytes=sizes.total(), lines=lines
    )
