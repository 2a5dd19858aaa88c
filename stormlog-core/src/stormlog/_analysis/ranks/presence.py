"""Which ranks a recording has, and which it lacks."""

from collections.abc import Iterator

import attrs

from stormlog._analysis.rank_outcomes import is_of_many_ranks
from stormlog._analysis.ranks.names import ranks_named
from stormlog._base.text import counted, duration
from stormlog._model.events import Imported
from stormlog._model.recording import Recording
from stormlog._model.records import Process

_MOST_CLOCKS_TOLD = 3
# A damaged manifest must not make us list a billion ranks.
LARGEST_WORLD = 2**20


@attrs.frozen(kw_only=True)
class Member:
    process: Process
    local_rank: int | None
    # TensorFlow's "chief", "worker", "ps" or "evaluator".
    task: str | None


@attrs.frozen(kw_only=True)
class Roster:
    # Of the last attempt, as are the missing.
    world_size: int | None
    missing: list[int]
    hosts: list[str]
    restarts: int
    # The hosts whose times were corrected.
    clocks_ahead_s: dict[str, float]
    members: list[Member]


def roster_of(recording: Recording) -> Roster | None:
    if not is_of_many_ranks(recording):
        return None
    places = recording._places
    last = max(process.restart for process in places)
    size = max(place.world_size or 0 for p, place in places.items() if p.restart == last) or None
    present = {process.rank for process in places if process.restart == last}
    expected = min(size or max(rank or 0 for rank in present), LARGEST_WORLD)
    return Roster(
        world_size=size,
        missing=[rank for rank in range(expected) if rank not in present],
        hosts=sorted({process.host for process in places}),
        restarts=last,
        clocks_ahead_s=recording._clocks_ahead_s,
        members=[
            Member(
                process=process, local_rank=places[process].local_rank, task=places[process].task
            )
            for process in sorted(places, key=lambda process: (process.restart, process.rank))
        ],
    )


def roster_notes(recording: Recording) -> Iterator[str]:
    roster = roster_of(recording)
    if roster and roster.missing and not recording.events(Imported):
        yield (
            f"Nothing is recorded here of {ranks_named(roster.missing)}. If other hosts wrote to"
            " their own disks, give `stormlog analyze` all of the folders."
        )
    if roster and roster.restarts:
        yield f"The ranks were restarted {counted(roster.restarts, 'time')}."
    clocks = sorted(recording._clocks_ahead_s.items(), key=lambda pair: -abs(pair[1]))
    for host, ahead_s in clocks[:_MOST_CLOCKS_TOLD]:
        how = f"{duration(abs(ahead_s))} {'ahead' if ahead_s > 0 else 'behind'}"
        yield f"The clock of {host} was {how}, and its times are corrected."
    if more := clocks[_MOST_CLOCKS_TOLD:]:
        yield f"So are those of {counted(len(more), 'more host')}."
    if reused := sum(bool(process.reuse) for process in recording.processes):
        yield f"{counted(reused, 'pid')} came round again. Each use is a process of its own."
