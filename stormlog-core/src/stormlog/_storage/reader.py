"""Open a recording: join its writers' parts on one clock."""

from collections import defaultdict
from pathlib import Path

import attrs
import numpy as np

from stormlog._errors import StormlogError
from stormlog._events import ProcessSeen
from stormlog._records import Process, Series
from stormlog._storage.format import (
    MANIFEST_FILE,
    RUN_FILE,
    Closed,
    Header,
    Manifest,
    read_header,
)
from stormlog._storage.recording import Recording, Source, Timeline
from stormlog._storage.segments import Floats, Part, read_part

_ProcessKey = tuple[str, int]


def read_folder(folder: Path) -> Recording:
    try:
        parts, skipped = _read_parts(folder)
    except OSError as error:
        raise StormlogError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    return assemble(folder, parts, skipped)


def assemble(path: Path, parts: list[Part], skipped: int = 0) -> Recording:
    starts = _starts_unix_s(parts)
    started_unix_s = min(starts, default=0.0)
    processes = _processes(parts)
    sources, events = [], []
    pieces: dict[tuple[Series, str | None, str], list[tuple[Floats, Floats]]] = defaultdict(list)
    for part, start in zip(parts, starts, strict=True):
        manifest, start_s = part.manifest, start - started_unix_s
        in_job = manifest.writer != "watcher"
        source = Source(
            manifest=manifest,
            process=processes[manifest.host, manifest.pid] if in_job else None,
            start_s=start_s,
            end_s=start_s + part.end_s,
            closed=any(event["kind"] == Closed.kind for event in part.events),
        )
        sources.append(source)
        events += [({**e, "time_s": round(e["time_s"] + start_s, 3)}, source) for e in part.events]
        for declared, times, values in part.samples:
            series = declared.series
            if series.scope == "process" and series.pid is None:
                series = attrs.evolve(series, pid=manifest.pid)
            times += round(start_s, 3)
            pieces[series, declared.plugin, manifest.host].append((times, values))

    timelines = []
    for (series, plugin, host), timeline_pieces in pieces.items():
        process = None
        if series.scope == "process" and series.pid is not None:
            unseen = Process(pid=series.pid, role="child", host=host)
            process = processes.setdefault((host, series.pid), unseen)
        times, values = _merge(timeline_pieces)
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
        processes=list(processes.values()),
        skipped_records=skipped + sum(part.skipped for part in parts),
        sources=sources,
        timelines=timelines,
        events=sorted(events, key=lambda pair: pair[0]["time_s"]),
    )


def _read_parts(folder: Path) -> tuple[list[Part], int]:
    folder.stat()
    if not (folder / RUN_FILE).is_file():
        inside = sorted(folder.glob(f"*/{RUN_FILE}")) if folder.is_dir() else []
        hint = f"Did you mean {inside[-1].parent}?" if inside else "`stormlog run` makes one."
        raise StormlogError(f"{folder} is not a recording: it has no {RUN_FILE} in it. {hint}")
    parts, skipped = [], 0
    try:
        read_header(folder / RUN_FILE, Header)
    except ValueError:
        skipped += 1
    for path in folder.glob(f"*/{MANIFEST_FILE}"):
        try:
            parts.append(read_part(path.parent, read_header(path, Manifest)))
        except ValueError:
            skipped += 1
    parts.sort(key=lambda part: (part.manifest.writer == "recorder", part.manifest.started_unix_s))
    return parts, skipped


def _starts_unix_s(parts: list[Part]) -> list[float]:
    """Each boot's first writer sets the wall clock, so a later jump in it moves nobody."""
    boots: dict[tuple[str, str | None], float] = {}
    starts = []
    for manifest in (part.manifest for part in parts):
        booted = manifest.started_unix_s - manifest.started_monotonic_s
        booted = boots.setdefault((manifest.host, manifest.boot_id), booted)
        starts.append(booted + manifest.started_monotonic_s)
    return starts


def _processes(parts: list[Part]) -> dict[_ProcessKey, Process]:
    parents: dict[_ProcessKey, int | None] = {}
    commands: dict[_ProcessKey, str] = {}
    ranks: dict[_ProcessKey, int | None] = {}  # of the processes that have a recorder
    for part in parts:
        manifest = part.manifest
        if manifest.writer != "watcher":
            key = manifest.host, manifest.pid
            parents.setdefault(key, manifest.parent_pid)
            commands[key], ranks[key] = manifest.command, manifest.rank
        for event in part.events:
            if event["kind"] == ProcessSeen.kind and isinstance(event.get("pid"), int):
                key = manifest.host, event["pid"]
                parents.setdefault(key, event.get("parent_pid"))
                commands[key] = str(event.get("command"))

    processes = {}
    for key in parents:
        host, pid = key
        ancestors: list[_ProcessKey] = []
        parent = parents[key]
        while parent is not None and (host, parent) in parents and (host, parent) not in ancestors:
            ancestors.append((host, parent))
            parent = parents[host, parent]
        # A shell or a launcher above a process does not make it a worker.
        above = [ranks[ancestor] for ancestor in ancestors if ancestor in ranks]
        rank = ranks.get(key, above[0] if above else None)
        is_main = not ancestors or (key in ranks and above[:1] != [rank])
        processes[key] = Process(
            pid=pid,
            role="main" if is_main else "child",
            rank=rank,
            host=host,
            command=commands[key],
        )
    return processes


def _merge(pieces: list[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """The watcher and a recorder both read a process's memory. Either may outlive the other."""
    if len(pieces) == 1 and (np.diff(pieces[0][0]) >= 0).all():
        return pieces[0]
    times, values = (np.concatenate(column) for column in zip(*pieces, strict=True))
    order = np.argsort(times, kind="stable")
    return times[order], values[order]
