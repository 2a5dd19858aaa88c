"""Replace the records of processes that came and went by a count, but for those that matter."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import filterfalse
from pathlib import Path

import attrs

from stormlog._model import series_names
from stormlog._model.events import Event, Failure, Joined, PhaseRuns
from stormlog._model.format import (
    EVENTS,
    SAMPLES,
    SAMPLES_HEADER,
    Manifest,
    Pooled,
    SeriesDeclared,
    converter,
)
from stormlog._model.observations import Forecast, OutOfMemory, Search
from stormlog._storage import segments, totals
from stormlog._storage.retention import files
from stormlog._storage.write.atomic import write_atomically

_TROUBLE = {cls.kind for cls in (Failure, OutOfMemory, Search, Forecast)}
_ON_HOST = (series_names.RSS, series_names.RSS_PEAK)
# The job's peaks are taken from these.
_LEVELS = (
    *_ON_HOST,
    *(
        series_names.ALLOCATED,
        series_names.ALLOCATED_PEAK,
        series_names.RESERVED,
        series_names.RESERVED_PEAK,
    ),
    series_names.DRIVER,
)
# The watcher may sample a process for a moment before it has described it.
_EARLY_S = 2.0
# A process that was there for this share of the run did not come and go.
_LONG_LIFE = 0.25


@attrs.define(eq=False, kw_only=True)
class Member:
    """A process of the keeper's tree. Its times are the keeper's."""

    pid: int
    birth: int | None
    parent_pid: int | None
    first_s: float
    rank: int | None = None
    # Otherwise it is a rank's own process, or a script of a shell's.
    is_worker: bool = True
    ended_s: float | None = None
    # Its recorders', of which each `exec` starts another.
    folders: list[Path] = attrs.field(factory=list)
    manifest: Manifest | None = None

    # What `Pool` has read of it.
    is_examined: bool = False
    peaks: dict[tuple[str, str], float] = attrs.field(factory=dict)
    kinds: Counter[str] = attrs.field(factory=Counter)
    readings: int = 0
    # Its series among the keeper's own.
    series: set[int] = attrs.field(factory=set)

    def covers(self, time_s: float) -> bool:
        return self.first_s - _EARLY_S <= time_s <= (self.ended_s or time_s) + _EARLY_S


class Pool:
    """The members that have ended."""

    def __init__(self, folder: Path, spared: int) -> None:
        """`folder` is the keeper's. The latest `spared` of each sort stay whole."""
        self.members: list[Member] = []
        self._folder, self._spared = folder, spared
        self._crowded_at = 2 * spared

    def find(self, pid: int, birth: int | None, time_s: float) -> Member | None:
        """Only a birth is certain, since an end has the time at which the keeper's look began."""
        for member in reversed(self.members):
            if member.pid == pid and (
                birth == member.birth if birth and member.birth else time_s <= (member.ended_s or 0)
            ):
                return member
        return None

    def surplus(self, before_s: float, live: Mapping[int, Member]) -> list[Member]:
        """Those that ended by then and are no longer worth their room, once there are many."""
        if len(self.members) <= self._crowded_at:
            return []
        settled = [member for member in self.members if (member.ended_s or 0) <= before_s]
        self._examine([member for member in settled if not member.is_examined])
        highest: dict[tuple[str, str], Member] = {}
        for member in settled:
            for level, peak in member.peaks.items():
                if peak > highest.setdefault(level, member).peaks[level]:
                    highest[level] = member
        spared, few = set(highest.values()), max(self._spared // 4, 1)
        for sort in ([m for m in settled if m.is_worker], [m for m in settled if not m.is_worker]):
            spared.update(sort[-self._spared :])
            for kind in _TROUBLE:
                troubled = [member for member in sort if member.kinds[kind]]
                spared.update(troubled[:few], troubled[-few:])
        spared.update({m.rank: m for m in settled if not m.is_worker}.values())
        spared.update(m for m in settled if (m.ended_s or 0) - m.first_s > _LONG_LIFE * before_s)
        # Who is a rank and who a worker is read from a process's ancestors.
        parents = {member.pid: member for member in settled}
        for member in [*spared, *live.values()]:
            while (parent := parents.get(member.parent_pid or 0)) and parent not in spared:
                spared.add(member := parent)
        self._crowded_at = len(spared) + self._spared
        return [member for member in settled if member not in spared]

    def _examine(self, members: list[Member]) -> None:
        if not members:
            return
        by_pid = _by_pid(members)
        since_s = min(member.first_s for member in members) - _EARLY_S
        self._read(self._folder, since_s, lambda time_s, pid: _owner(by_pid, time_s, pid))
        for member in members:
            for folder in filter(Path.exists, member.folders):
                self._read(folder, 0.0, lambda time_s, pid, member=member: member)  # type: ignore[misc]
            member.is_examined = True

    def _read(
        self, folder: Path, since_s: float, owner: Callable[[float, object], Member | None]
    ) -> None:
        declared: dict[int, tuple[Member, tuple[str, str]]] = {}
        for fields in segments.events(_since(folder, EVENTS, since_s)):
            series = fields["series"] if fields["kind"] == SeriesDeclared.kind else None
            if not (member := owner(fields["time_s"], (series or fields).get("pid"))):
                continue
            if series:
                declared[fields["id"]] = member, (series["name"], series["device"])
                if folder == self._folder:
                    member.series.add(fields["id"])
            else:
                member.kinds[fields["kind"]] += 1
            if fields["kind"] == Joined.kind:
                member.rank, member.is_worker = fields["rank"], False
        for _, number, value, _ in segments.rows(_since(folder, SAMPLES, since_s)):
            if number in declared:
                member, level = declared[number]
                member.readings += 1
                if level[0] in _LEVELS:
                    member.peaks[level] = max(value, member.peaks.get(level, 0))

    def totals(self, members: list[Member]) -> Iterator[Event]:
        """What is to stand for them."""
        ranks = defaultdict(list)
        for member in members:
            ranks[member.rank].append(member)
        for rank, alike in ranks.items():
            peaks = (peak for m in alike for (name, _), peak in m.peaks.items() if name in _ON_HOST)
            peak = max(peaks, default=None)
            yield Pooled(rank=rank, count=len(alike), peak_bytes=int(peak) if peak else None)
        folders = [f for m in members if m.kinds[PhaseRuns.kind] for f in m.folders if f.exists()]
        events = (
            fields for f in folders for fields in segments.events(segments.current(f, EVENTS))
        )
        for fields in totals.added_up(e for e in events if e["kind"] == PhaseRuns.kind):
            yield converter.structure(fields, PhaseRuns)

    def remove(self, members: list[Member]) -> None:
        gone, by_pid = set(members), _by_pid(members)
        self.members = [member for member in self.members if member not in gone]
        series = {number for member in members for number in member.series}
        since_s = min(member.first_s for member in members) - _EARLY_S
        # Rows go before their declarations, so that a reader never meets one without.
        for path in _since(self._folder, SAMPLES, since_s):
            if any(row[1] in series for row in segments.rows([path])):
                kept = (row[3] for row in segments.rows([path]) if row[1] not in series)
                write_atomically(path, SAMPLES_HEADER.encode() + segments.joined(kept))
        forget_events(
            _since(self._folder, EVENTS, since_s),
            series,
            lambda fields: bool(_owner(by_pid, fields["time_s"], fields.get("pid"))),
        )
        for member in members:
            for folder in filter(Path.exists, member.folders):
                files.remove_writer(folder)


def forget_events(
    paths: Iterable[Path],
    series: Collection[int],
    also: Callable[[segments.Fields], bool] = lambda fields: False,
) -> None:
    """Rewrite segments without the declarations of these series."""

    def is_unwanted(fields: segments.Fields) -> bool:
        return (fields["kind"] == SeriesDeclared.kind and fields["id"] in series) or also(fields)

    for path in paths:
        if any(map(is_unwanted, segments.events([path]))):
            kept = filterfalse(is_unwanted, segments.events([path]))
            write_atomically(path, segments.joined(map(segments.encoded, kept)))


def _by_pid(members: list[Member]) -> dict[object, list[Member]]:
    by_pid: dict[object, list[Member]] = defaultdict(list)
    for member in members:
        by_pid[member.pid].append(member)
    return by_pid


def _owner(by_pid: dict[object, list[Member]], time_s: float, pid: object) -> Member | None:
    """Over a long run, an id belongs to many processes in turn."""
    holders = by_pid.get(pid, ()) if isinstance(pid, int) else ()
    return next((member for member in holders if member.covers(time_s)), None)


def _since(folder: Path, pattern: str, since_s: float) -> list[Path]:
    """The segments that may hold records from that time on."""
    paths = segments.current(folder, pattern)
    for index in reversed(range(len(paths))):
        path = [paths[index]]
        if pattern == SAMPLES:
            times_s = (row[0] for row in segments.rows(path))
        else:
            times_s = (fields["time_s"] for fields in segments.events(path))
        if next(times_s, since_s) < since_s:
            return paths[index:]
    return paths
