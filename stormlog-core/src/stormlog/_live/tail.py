"""Read only what a recording has gained, and keep no more of it than a screen can show."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import cattrs
import numpy as np

from stormlog._events import DeviceSeen, Ended, Failure, Joined, ProcessSeen, RankEnded
from stormlog._observations import Forecast, OutOfMemory, Search
from stormlog._storage import files
from stormlog._storage.format import (
    EVENTS,
    MANIFEST_FILE,
    SAMPLES,
    SAMPLES_HEADER,
    Closed,
    Manifest,
    SeriesDeclared,
    converter,
    read_header,
)
from stormlog._storage.gather import recordings_in
from stormlog._storage.reader import assemble
from stormlog._storage.recording import Recording
from stormlog._storage.segments import Floats, Part, _parse_rows

_EVENTS = {cls.kind for cls in (DeviceSeen, Ended, Joined, ProcessSeen, Closed)}
_NEWS = {cls.kind for cls in (Search, Forecast, OutOfMemory, Failure, RankEnded)}
_WINDOWS = 256
# Workers come and go without end.
_FORGET_S = 120.0


class Tail:
    """Its recordings have the named series, thinned, and only the events that say who is who."""

    def __init__(self, paths: Sequence[Path], names: Collection[str]) -> None:
        self._paths, self._names = paths, names
        self._writers: dict[Path, _WriterTail] = {}

    @property
    def news(self) -> int:
        """How many events have been read that may change the findings."""
        return sum(writer.news for writer in self._writers.values())

    def read(self) -> Recording:
        known, self._writers = self._writers, {}
        recordings = (found for path in self._paths for found in recordings_in(path))
        for folder in (folder for found in recordings for folder in found.glob("*")):
            # A folder is empty at first, and a worker's is removed when it has been pooled.
            with suppress(OSError, ValueError):
                writer = known.get(folder) or _WriterTail(folder, self._names)
                self._writers[folder] = writer
                writer.advance()
        parts = [writer.part() for writer in self._writers.values()]
        parts.sort(key=lambda p: (p.manifest.writer == "recorder", p.manifest.started_unix_s))
        return assemble(self._paths[0], parts)


@attrs.define
class _Bookmark:
    """A place in a writer's samples, or in its events."""

    pattern: str
    segments: list[Path] = attrs.field(factory=list)
    current: Path | None = None
    offset: int = 0

    def relist(self, folder: Path) -> bool:
        """False if some of what is unread has been rolled up."""
        listed = files.segments(folder, self.pattern)
        is_there = self.current in listed
        self.segments = (
            listed[listed.index(self.current) :] if self.current and is_there else listed
        )
        return is_there or not self.current

    def unread(self) -> Iterator[bytes]:
        while self.segments:
            if self.current != self.segments[0]:
                self.current, self.offset = self.segments[0], 0
            with open(self.current, "rb", 0) as file:
                file.seek(self.offset)
                whole, newline, _ = file.read().rpartition(b"\n")
            self.offset += len(whole) + len(newline)
            if whole:
                yield whole + newline
            if len(self.segments) == 1:
                return
            del self.segments[0]


class _WriterTail:
    def __init__(self, folder: Path, names: Collection[str]) -> None:
        self._folder, self._names = folder, names
        self._manifest = read_header(folder / MANIFEST_FILE, Manifest)
        self._start_over()

    def _start_over(self) -> None:
        self._listing: list[str] = []
        self._in_events, self._in_samples = _Bookmark(EVENTS), _Bookmark(SAMPLES)
        self._events: list[dict[str, Any]] = []
        self._declared: dict[float, SeriesDeclared] = {}
        self._rows = np.empty((0, 3))
        self._thinned_count = 0
        self._samples: list[tuple[SeriesDeclared, Floats, Floats]] = []
        self._is_whole = False
        self.news = 0

    def part(self) -> Part:
        return Part(self._manifest, self._events, list(self._samples))

    def advance(self) -> None:
        if self._is_whole:
            return
        if (listing := os.listdir(self._folder)) != self._listing:
            if not all(mark.relist(self._folder) for mark in (self._in_events, self._in_samples)):
                self._start_over()
                self.advance()
                return
            self._listing = listing
        # The last samples are written after the last event.
        was_closed = bool(self._events) and self._events[-1]["kind"] == Closed.kind
        # Samples come first, so that each one's series has been declared by the time it is known.
        for text in self._in_samples.unread():
            rows = _parse_rows(text.removeprefix(SAMPLES_HEADER.encode()), Part(self._manifest))
            self._rows = np.concatenate([self._rows, rows])
            if len(self._rows) > 2 * self._thinned_count + _WINDOWS:
                self._rows = _thinned(self._rows)
                self._thinned_count = len(self._rows)
        lines = (line for text in self._in_events.unread() for line in text.splitlines())
        for event in files.decoded(lines):
            if event["kind"] == SeriesDeclared.kind:
                with suppress(cattrs.BaseValidationError):
                    declared = converter.structure(event, SeriesDeclared)
                    self._declared[declared.id] = declared
            elif event["kind"] in _EVENTS:
                self._events.append(event)
            self.news += event["kind"] in _NEWS
        self._sort_out()
        self._is_whole = was_closed

    def _sort_out(self) -> None:
        """Divide the rows among the wanted series, and forget the rest and long-gone workers."""
        rows = self._rows[np.argsort(self._rows[:, 1], kind="stable")]
        numbers, starts = np.unique(rows[:, 1], return_index=True)
        since_s = rows[:, 0].max(initial=0) - max(_FORGET_S, 4 * self._manifest.interval_s)
        job = self._manifest.pid
        own = {e.get("pid") for e in self._events if e.get("parent_pid") == job} | {job, None}
        kept, self._samples = [rows[:0]], []
        for number, its in zip(numbers.tolist(), np.split(rows, starts[1:]), strict=False):
            declared = self._declared.get(number)
            if not declared:
                kept.append(its)
            elif declared.series.name in self._names and (
                declared.series.pid in own or its[-1, 0] > since_s
            ):
                kept.append(its)
                self._samples.append((declared, its[:, 0], its[:, 2]))
        self._rows = np.concatenate(kept)
        pids = own | {declared.series.pid for declared, _, _ in self._samples}
        self._events = [
            event
            for event in self._events
            if event["kind"] != ProcessSeen.kind
            or event.get("pid") in pids
            or event["time_s"] > since_s
        ]


def _thinned(rows: Floats) -> Floats:
    """Each series' peak and last row in each window. Windows nest, so this can be done again."""
    times_s, numbers, values = rows.T
    window_s = 2.0 ** np.ceil(np.log2(max(times_s.max(), 1.0) / _WINDOWS))
    groups = numbers * (2 * _WINDOWS) + times_s // window_s
    keep = np.zeros(len(rows), dtype=bool)
    for order in (np.lexsort((values, groups)), np.lexsort((times_s, groups))):
        keep[order[np.append(np.diff(groups[order]) != 0, True)]] = True
    return rows[keep]
