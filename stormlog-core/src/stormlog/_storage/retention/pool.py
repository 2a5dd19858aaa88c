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
class JobProcess:
    """A process of the enforcer's tree. Its times are the enforcer's."""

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
    # Its series among the enforcer's own.
    series: set[int] = attrs.field(factory=set)

    def covers(self, time_s: float) -> bool:
        return self.first_s - _EARLY_S <= time_s <= (self.ended_s or time_s) + _EARLY_S


class Pool:
    """The processes that have ended."""

    def __init__(self, folder: Path, spared: int) -> None:
        """`folder` is the enforcer's. The latest `spared` of each sort stay whole."""
        self.processes: list[JobProcess] = []
        self._folder, self._spared = folder, spared
        self._crowded_at = 2 * spared

    def find(self, pid: int, birth: int | None, time_s: float) -> JobProcess | None:
        """Only a birth is certain, since an end has the time at which the enforcer's look began."""
        for process in reversed(self.processes):
            if process.pid == pid and (
                birth == process.birth
                if birth and process.birth
                else time_s <= (process.ended_s or 0)
            ):
                return process
        return None

    def surplus(self, before_s: float, live: Mapping[int, JobProcess]) -> list[JobProcess]:
        """Those that ended by then and are no longer worth their room, once there are many."""
        if len(self.processes) <= self._crowded_at:
            return []
        settled = [process for process in self.processes if (process.ended_s or 0) <= before_s]
        self._examine([process for process in settled if not process.is_examined])
        highest: dict[tuple[str, str], JobProcess] = {}
        for process in settled:
            for level, peak in process.peaks.items():
                if peak > highest.setdefault(level, process).peaks[level]:
                    highest[level] = process
        spared, few = set(highest.values()), max(self._spared // 4, 1)
        for sort in ([p for p in settled if p.is_worker], [p for p in settled if not p.is_worker]):
            spared.update(sort[-self._spared :])
            for kind in _TROUBLE:
                troubled = [process for process in sort if process.kinds[kind]]
                spared.update(troubled[:few], troubled[-few:])
        spared.update({p.rank: p for p in settled if not p.is_worker}.values())
        spared.update(p for p in settled if (p.ended_s or 0) - p.first_s > _LONG_LIFE * before_s)
        # Who is a rank and who a worker is read from a process's ancestors.
        parents = {process.pid: process for process in settled}
        for process in [*spared, *live.values()]:
            while (parent := parents.get(process.parent_pid or 0)) and parent not in spared:
                spared.add(process := parent)
        self._crowded_at = len(spared) + self._spared
        return [process for process in settled if process not in spared]

    def _examine(self, processes: list[JobProcess]) -> None:
        if not processes:
            return
        by_pid = _by_pid(processes)
        since_s = min(process.first_s for process in processes) - _EARLY_S
        self._read(self._folder, since_s, lambda time_s, pid: _owner(by_pid, time_s, pid))
        for process in processes:
            for folder in filter(Path.exists, process.folders):
                self._read(folder, 0.0, lambda time_s, pid, process=process: process)  # type: ignore[misc]
            process.is_examined = True

    def _read(
        self, folder: Path, since_s: float, owner: Callable[[float, object], JobProcess | None]
    ) -> None:
        declared: dict[int, tuple[JobProcess, tuple[str, str]]] = {}
        for fields in segments.events(_since(folder, EVENTS, since_s)):
            series = fields["series"] if fields["kind"] == SeriesDeclared.kind else None
            if not (process := owner(fields["time_s"], (series or fields).get("pid"))):
                continue
            if series:
                declared[fields["id"]] = process, (series["name"], series["device"])
                if folder == self._folder:
                    process.series.add(fields["id"])
            else:
                process.kinds[fields["kind"]] += 1
            if fields["kind"] == Joined.kind:
                process.rank, process.is_worker = fields["rank"], False
        for _, number, value, _ in segments.rows(_since(folder, SAMPLES, since_s)):
            if number in declared:
                process, level = declared[number]
                process.readings += 1
                if level[0] in _LEVELS:
                    process.peaks[level] = max(value, process.peaks.get(level, 0))

    def totals(self, processes: list[JobProcess]) -> Iterator[Event]:
        """What is to stand for them."""
        ranks = defaultdict(list)
        for process in processes:
            ranks[process.rank].append(process)
        for rank, alike in ranks.items():
            peaks = (peak for p in alike for (name, _), peak in p.peaks.items() if name in _ON_HOST)
            peak = max(peaks, default=None)
            yield Pooled(rank=rank, count=len(alike), peak_bytes=int(peak) if peak else None)
        folders = [f for p in processes if p.kinds[PhaseRuns.kind] for f in p.folders if f.exists()]
        events = (
            fields for f in folders for fields in segments.events(segments.current(f, EVENTS))
        )
        for fields in totals.added_up(e for e in events if e["kind"] == PhaseRuns.kind):
            yield converter.structure(fields, PhaseRuns)

    def remove(self, processes: list[JobProcess]) -> None:
        gone, by_pid = set(processes), _by_pid(processes)
        self.processes = [process for process in self.processes if process not in gone]
        series = {number for process in processes for number in process.series}
        since_s = min(process.first_s for process in processes) - _EARLY_S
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
        for process in processes:
            for folder in filter(Path.exists, process.folders):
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


def _by_pid(processes: list[JobProcess]) -> dict[object, list[JobProcess]]:
    by_pid: dict[object, list[JobProcess]] = defaultdict(list)
    for process in processes:
        by_pid[process.pid].append(process)
    return by_pid


def _owner(by_pid: dict[object, list[JobProcess]], time_s: float, pid: object) -> JobProcess | None:
    """Over a long run, an id belongs to many processes in turn."""
    holders = by_pid.get(pid, ()) if isinstance(pid, int) else ()
    return next((process for process in holders if process.covers(time_s)), None)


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
