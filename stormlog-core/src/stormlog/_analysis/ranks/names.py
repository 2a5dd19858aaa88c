"""Sets of ranks, as people read them."""

from collections.abc import Iterable
from itertools import groupby

_MOST_RANGES = 6


def ranks_named(ranks: Iterable[int | None]) -> str:
    """Such as "rank 3" or "ranks 0-2, 7"."""
    numbers = sorted({rank for rank in ranks if rank is not None})
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    more = sum(map(len, runs[_MOST_RANGES:]))
    listed = ", ".join(words[:_MOST_RANGES]) + (f" and {more:,} more" if more else "")
    return f"rank{'s' * (len(numbers) != 1)} {listed}"
