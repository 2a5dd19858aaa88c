"""Which ranks a recording has, and which it lacks."""

from collections.abc import Iterator

import attrs

from stormlog._analysis.rank_outcomes import is_of_many_ranks
from stormlog._analysis.ranks.names import ranks_named
from stormlog._base.text import counted, duration
from stormlog._model.events import Imported
from stormlog._model.recording import Recording
from stormlog._model.records import Process

_MOST_CLOCKS_SHOWN = 3
# A damaged manifest must not make us list a billion ranks.
LARGEST_WORLD = 2**20


@attrs.frozen(kw_only=True)
class Rank:
    process: Process
    local_rank: int | None
    # TensorFlow's "chief", "worker", "ps" or "evaluator".
    task: str | None


@attrs.frozen(kw_only=True)
class RankList:
    # Of the last attempt, as are the missing.
    world_size: int | None
    missing: list[int]
    hosts: list[str]
    restarts: int
    # The hosts whose times were corrected.
    clocks_ahead_s: dict[str, float]
    members: list[Rank]


def rank_list(recording: Recording) -> RankList | None:
    if not is_of_many_ranks(recording):
        return None
    places = recording._places
    last = max(process.restart for process in places)
    size = max(place.world_size or 0 for p, place in places.items() if p.restart == last) or None
    present = {process.rank for process in places if process.restart == last}
    expected = min(size or max(rank or 0 for rank in present), LARGEST_WORLD)
    return RankList(
        world_size=size,
        missing=[rank for rank in range(expected) if rank not in present],
        hosts=sorted({process.host for process in places}),
        restarts=last,
        clocks_ahead_s=recording._clocks_ahead_s,
        members=[
            Rank(process=process, local_rank=places[process].local_rank, task=places[process].task)
            for process in sorted(places, key=lambda process: (process.restart, process.rank))
        ],
    )


def rank_notes(recording: Recording) -> Iterator[str]:
    ranks = rank_list(recording)
    if ranks and ranks.missing and not recording.events(Imported):
        yield (
            f"Nothing is recorded here of {ranks_named(ranks.missing)}. If other hosts wrote to"
            " their own disks, give `stormlog analyze` all of the folders."
        )
    if ranks and ranks.restarts:
        yield f"The ranks were restarted {counted(ranks.restarts, 'time')}."
    clocks = sorted(recording._clocks_ahead_s.items(), key=lambda pair: -abs(pair[1]))
    for host, ahead_s in clocks[:_MOST_CLOCKS_SHOWN]:
        how = f"{duration(abs(ahead_s))} {'ahead' if ahead_s > 0 else 'behind'}"
        yield f"The clock of {host} was {how}, and its times are corrected."
    if more := clocks[_MOST_CLOCKS_SHOWN:]:
        yield f"The times of {counted(len(more), 'more host')} are corrected too."
    if reused := sum(bool(process.reuse) for process in recording.processes):
        yield f"A process id was reused {counted(reused, 'time')}. Each use counts as one process."
