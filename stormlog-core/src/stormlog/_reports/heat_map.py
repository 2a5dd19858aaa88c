"""Each rank's memory over time, as a grid."""

from collections.abc import Iterator

import attrs
import numpy as np

from stormlog._analysis.ranks.imbalance import accelerator_level, host_level
from stormlog._analysis.timelines.levels import Floats, highs
from stormlog._model.recording import Recording, Timeline, grouped

# A row thinner than a pixel would not show, and it may be the one that matters.
_MOST_ROWS = 128
_MOST_COLUMNS, _MOST_CELLS = 200, 16_000


@attrs.frozen(kw_only=True, eq=False)
class HeatMap:
    title: str
    # Each row's first rank, and its description.
    ranks: list[int]
    labels: list[str]
    edges_s: Floats
    # The highest level in each cell, or NaN where the rank was not running.
    levels: Floats

    @property
    def color_range(self) -> tuple[float, float]:
        """Start-up is left out, and ranks that are all alike stay at the cool end."""
        low, high = np.nanpercentile(self.levels, [10, 100])
        return float(0.9 * low), float(max(high, 1.5 * low, 1))


def heat_maps(recording: Recording) -> Iterator[HeatMap]:
    mains = [p for p in recording.processes if p.rank is not None and p.role == "main"]
    kinds = {"Each rank's accelerator": accelerator_level, "Each rank's host memory": host_level}
    for title, pick in kinds.items():
        picked = [(p.rank or 0, timeline) for p in mains if (timeline := pick(recording, p))]
        by_rank = grouped(picked, lambda pair: pair[0])
        if len(by_rank) > 1 and recording.duration_s:
            yield _heat_map(title, picked, sorted(by_rank), recording.duration_s)


def _heat_map(
    title: str, timelines: list[tuple[int, Timeline]], ranks: list[int], duration_s: float
) -> HeatMap:
    per_row = -(-len(ranks) // _MOST_ROWS)
    rows = [ranks[first : first + per_row] for first in range(0, len(ranks), per_row)]
    edges_s = np.linspace(0, duration_s, min(_MOST_CELLS // len(rows), _MOST_COLUMNS) + 1)
    levels = np.full((len(rows), len(edges_s) - 1), np.nan)
    row_of = {rank: index for index, row in enumerate(rows) for rank in row}
    peaks = dict.fromkeys(ranks, 0.0)
    for rank, timeline in timelines:
        present = (edges_s[1:] >= timeline.times_s[0]) & (edges_s[:-1] <= timeline.times_s[-1])
        own = np.where(present, highs(timeline, edges_s), np.nan)
        levels[row_of[rank]] = np.fmax(levels[row_of[rank]], own)
        peaks[rank] = max(peaks[rank], timeline.peak)
    labels = [
        f"ranks {row[0]}-{row[-1]}, of which {max(row, key=peaks.__getitem__)} peaks highest"
        if len(row) > 1
        else f"rank {row[0]}"
        for row in rows
    ]
    if per_row > 1:
        title += f", the highest of every {per_row}"
    firsts = [row[0] for row in rows]
    return HeatMap(title=title, ranks=firsts, labels=labels, edges_s=edges_s, levels=levels)
