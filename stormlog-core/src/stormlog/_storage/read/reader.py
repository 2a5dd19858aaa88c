"""Open a recording: join its writers' parts on one clock."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import numpy as np

from stormlog._base.errors import StormlogError
from stormlog._model import series_names
from stormlog._model.format import Closed
from stormlog._model.recording import Recording, Source, Timeline
from stormlog._model.records import Process, Series
from stormlog._storage.foreign.parsing import uncollected
from stormlog._storage.read.clocks import starts_unix_s
from stormlog._storage.read.gather import gather
from stormlog._storage.read.part import Part
from stormlog._storage.read.process_roles import ProcessRoles
from stormlog._storage.read.sample_rows import Floats

_Piece = tuple[Floats, Floats]

# With a watcher for each rank, a host has several. Each sees its own processes and its own cgroup.
_OVER_WATCHERS = {
    series_names.JOB: np.add,
    series_names.OOM_KILLS: np.fmax,
    series_names.CGROUP_FREE: np.fmin,
}


@uncollected()
def read_folder(folder: Path, *more: Path) -> Recording:
    """Each is a recording, or holds the recordings that the hosts of one job made."""
    try:
        parts, unread = gather([folder, *more])
    except OSError as error:
        raise StormlogError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    return assemble(folder, parts, unread)


def assemble(path: Path, parts: list[Part], unread: Sequence[str] = ()) -> Recording:
    starts, clocks_ahead_s = starts_unix_s(parts)
    started_unix_s = min(starts, default=0.0)
    starts_s = [start - started_unix_s for start in starts]
    roles = ProcessRoles(parts, starts_s)
    sources, events = [], []
    pieces: dict[tuple[Series, str | None, str, Process | None], list[_Piece]] = defaultdict(list)
    for number, (part, start_s) in enumerate(zip(parts, starts_s, strict=True)):
        manifest = part.manifest
        source = Source(
            manifest=manifest,
            process=roles.writer(number),
            start_s=start_s,
            end_s=start_s + part.end_s,
            closed=any(event["kind"] == Closed.kind for event in part.events),
        )
        sources.append(source)
        for event in part.events:
            event["time_s"] = round(event["time_s"] + start_s, 3)
        events += [(event, source) for event in part.events]
        for series, plugin, piece in _shifted(part, round(start_s, 3)):
            if series.scope != "process" or series.pid is None:
                pieces[series, plugin, manifest.host, None].append(piece)
            elif source.process and series.pid == manifest.pid:
                pieces[series, plugin, manifest.host, source.process].append(piece)
            else:
                owners = roles.owners(number, manifest.host, series.pid)
                for owner, own in _divided(piece, owners):
                    pieces[series, plugin, manifest.host, owner].append(own)
        # So that a piece is freed once it has been merged.
        part.samples.clear()

    timelines = []
    for key in list(pieces):
        series, plugin, host, process = key
        combine = _OVER_WATCHERS.get(series.name) if process is None else None
        times, values = _merge(pieces.pop(key), combine)
        timelines.append(
            Timeline(
                series=series,
                plugin=plugin,
                host=host,
                process=process,
                times_s=times,
                values=values,
            )
        )
    return Recording(
        path=path,
        command=parts[0].manifest.command if parts else "",
        started_unix_s=started_unix_s,
        duration_s=max((source.end_s for source in sources), default=0.0),
        processes=roles.processes,
        skipped_records=len(unread) + sum(part.skipped for part in parts),
        unread=[*unread, *(name for part in parts for name in part.unread)],
        sources=sources,
        timelines=timelines,
        events=sorted(events, key=lambda pair: pair[0]["time_s"]),
        places=roles.places,
        clocks_ahead_s=clocks_ahead_s,
    )


def _shifted(part: Part, by_s: float) -> Iterator[tuple[Series, str | None, _Piece]]:
    shifted = np.empty(0)
    for declared, times, values in part.samples:
        series = declared.series
        if series.scope == "process" and series.pid is None:
            series = attrs.evolve(series, pid=part.manifest.pid)
        yield series, declared.plugin, (shifted := _unless_same(times + by_s, shifted), values)


def _unless_same(new: Floats, old: Floats) -> Floats:
    """Series that were read together share their times, which are half of a recording's size."""
    return old if np.array_equal(new, old) else new


def _divided(
    piece: _Piece, owners: list[tuple[float, Process]]
) -> Iterator[tuple[Process, _Piece]]:
    """Readings of one pid, among the processes that had it in turn."""
    # A process is sampled in the same moment as it is seen, and both times are rounded.
    cuts = piece[0].searchsorted([start_s - 0.002 for start_s, _ in owners[1:]])
    times, values = (np.split(column, cuts) for column in piece)
    for (_, process), own in zip(owners, zip(times, values, strict=True), strict=True):
        if len(own[0]):
            yield process, own


def _merge(pieces: list[_Piece], combine: np.ufunc | None) -> _Piece:
    """The watcher and a recorder both read a process's memory. Either may outlive the other."""
    if len(pieces) == 1 and (np.diff(pieces[0][0]) >= 0).all():
        return pieces[0]
    times, values = (np.concatenate(column) for column in zip(*pieces, strict=True))
    order = np.argsort(times, kind="stable")
    times, values = times[order], values[order]
    if combine is None or len(pieces) == 1:
        return times, values
    times = np.unique(times)
    values = np.full_like(times, 0.0 if combine is np.add else np.nan)
    for own_times, own_values in pieces:
        # A count stands after its watcher has gone, and a level does not.
        end_s = np.inf if combine is np.fmax else own_times.max()
        inside = (times >= own_times.min()) & (times <= end_s)
        held = own_values[own_times.searchsorted(times[inside], side="right") - 1]
        values[inside] = combine(values[inside], held)
    return times, values
