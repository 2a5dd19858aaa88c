"""Read only what a recording has gained, and keep no more of it than a screen can show."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import attrs
import numpy as np

from stormlog._model.events import DeviceSeen, Ended, Failure, Joined, ProcessSeen, RankEnded
from stormlog._model.format import (
    EVENTS,
    MANIFEST_FILE,
    SAMPLES,
    SAMPLES_HEADER,
    Closed,
    Manifest,
    SeriesDeclared,
    read_header,
)
from stormlog._model.observations import Forecast, OutOfMemory, Search
from stormlog._model.recording import Recording, Timeline
from stormlog._storage import segments
from stormlog._storage.read.gather import recordings_in
from stormlog._storage.read.part import Part, read_events
from stormlog._storage.read.reader import assemble
from stormlog._storage.read.sample_rows import Floats, by_series, parse_samples

_KEPT = {cls.kind for cls in (DeviceSeen, Ended, Joined, ProcessSeen, Closed)}
_NEWS = {cls.kind for cls in (Search, Forecast, OutOfMemory, Failure, RankEnded)}
_WANTED = re.compile(f'"kind": ?"(?:{"|".join([SeriesDeclared.kind, *_KEPT, *_NEWS])})"'.encode())
_WINDOWS = 256
# Enough of the old samples to say when a writer last wrote.
_LOOK_BACK_BYTES = 1024
# Workers come and go without end.
_FORGET_S = 120.0


class Tail:
    """Its recordings have the named series, thinned, and only the events that say who is who.

    It skips the samples that are there when it is made. `remember` gives it those. Those of
    the last `exact_s` seconds are not thinned.
    """

    def __init__(self, paths: Sequence[Path], names: Collection[str], exact_s: float = 0.0) -> None:
        self._paths, self._names, self._exact_s = paths, names, exact_s
        self._writers: dict[Path, _WriterTail] = {}
        self._past: dict[object, Timeline] = {}
        for writer in self._relisted():
            with suppress(OSError):
                writer.skip_samples()

    def remember(self, recording: Recording) -> None:
        for timeline in (t for name in self._names for t in recording.timelines(name)):
            times_s, values = _thinned(timeline.times_s, timeline.values)
            self._past[_key(timeline)] = attrs.evolve(timeline, times_s=times_s, values=values)

    @property
    def news(self) -> int:
        """How many events have been read that may change the findings."""
        return sum(writer.news for writer in self._writers.values())

    def read(self) -> Recording:
        parts = []
        for writer in self._relisted():
            with suppress(OSError, ValueError):  # it is being rolled up, or it is damaged
                writer.advance()
            parts.append(writer.part())
        parts.sort(key=lambda part: part.manifest.order)
        recent = assemble(self._paths[0], parts)
        present = {None, *recent.processes}
        timelines = {key: past for key, past in self._past.items() if past.process in present}
        for timeline in recent.timelines():
            timelines[_key(timeline)] = _after(self._past.get(_key(timeline)), timeline)
        return attrs.evolve(recent, timelines=list(timelines.values()))

    def _relisted(self) -> list["_WriterTail"]:
        known, self._writers = self._writers, {}
        recordings = (found for path in self._paths for found in recordings_in(path))
        for folder in (folder for found in recordings for folder in found.glob("*")):
            # A writer's folder is empty at first, and not all that is here is a writer's.
            with suppress(OSError, ValueError):
                writer = known.get(folder) or _WriterTail(folder, self._names, self._exact_s)
                self._writers[folder] = writer
        return list(self._writers.values())


def _key(timeline: Timeline) -> object:
    return timeline.host, timeline.plugin, timeline.series, timeline.process


def _after(past: Timeline | None, recent: Timeline) -> Timeline:
    if not past:
        return recent
    count = past.times_s.searchsorted(recent.times_s[0])
    return attrs.evolve(
        recent,
        times_s=np.concatenate([past.times_s[:count], recent.times_s]),
        values=np.concatenate([past.values[:count], recent.values]),
    )


def _thinned(times_s: Floats, values: Floats, exact_s: float = 0.0) -> tuple[Floats, Floats]:
    """Each window's peak, at its first time, and the last reading. Windows nest as they widen."""
    if len(times_s) <= 2 * _WINDOWS:
        return times_s, values
    window_s = 2.0 ** np.ceil(np.log2(max(times_s[-1], 1.0) / _WINDOWS))
    starts = np.unique(times_s.searchsorted(np.arange(_WINDOWS) * window_s))
    first_exact = times_s.searchsorted(times_s[-1] - exact_s)
    starts = np.append(starts[starts < first_exact], np.arange(first_exact, len(values)))
    return times_s[starts], np.maximum.reduceat(values, starts)


@attrs.define
class _Bookmark:
    """A place in a writer's samples, or in its events."""

    pattern: str
    # The one that `offset` is in, and those after it.
    segments: list[Path] = attrs.field(factory=list)
    offset: int = 0

    def relist(self, folder: Path) -> bool:
        """False if its segment has been rolled up."""
        listed = segments.current(folder, self.pattern)
        if self.segments and self.segments[0] not in listed:
            return False
        self.segments = listed[listed.index(self.segments[0]) :] if self.segments else listed
        return True

    def skip(self, folder: Path) -> None:
        for path in segments.current(folder, self.pattern)[-1:]:
            with open(path, "rb") as file:
                if start := max(path.stat().st_size - _LOOK_BACK_BYTES, 0):
                    file.seek(start)
                    file.readline()
                self.segments, self.offset = [path], file.tell()

    def unread(self) -> Iterator[bytes]:
        """Whole lines."""
        while self.segments:
            with open(self.segments[0], "rb", 0) as file:
                file.seek(self.offset)
                whole, newline, _ = file.read().rpartition(b"\n")
            self.offset += len(whole) + len(newline)
            if whole:
                yield whole + newline
            if len(self.segments) == 1:
                return
            self.segments, self.offset = self.segments[1:], 0


class _WriterTail:
    def __init__(self, folder: Path, names: Collection[str], exact_s: float) -> None:
        self._folder, self._names, self._exact_s = folder, names, exact_s
        self._manifest = read_header(folder / MANIFEST_FILE, Manifest)
        self._start_over()

    def _start_over(self) -> None:
        self._listing: list[str] = []
        self._in_events, self._in_samples = _Bookmark(EVENTS), _Bookmark(SAMPLES)
        self._events: list[segments.Fields] = []
        self._declared: dict[float, SeriesDeclared] = {}
        self._samples: dict[float, tuple[Floats, Floats]] = {}
        self._is_whole = False
        self.news = 0

    def skip_samples(self) -> None:
        self._in_samples.skip(self._folder)

    def part(self) -> Part:
        known = ((self._declared.get(number), own) for number, own in self._samples.items())
        # Copies, since assembling moves their times.
        events = [dict(event) for event in self._events]
        return Part(self._manifest, events, [(d, *own) for d, own in known if d])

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
        for text in self._in_events.unread():
            self._add_events(text)
        for text in self._in_samples.unread():
            self._add_samples(text.removeprefix(SAMPLES_HEADER.encode()))
        self._forget()
        self._is_whole = was_closed

    def _add_events(self, text: bytes) -> None:
        wanted = b"".join(filter(_WANTED.search, text.splitlines(keepends=True)))
        events, _ = read_events(wanted.decode(errors="replace"), self._declared)
        self._events += (event for event in events if event["kind"] in _KEPT)
        self.news += sum(event["kind"] in _NEWS for event in events)

    def _add_samples(self, text: bytes) -> None:
        rows, _ = parse_samples(SAMPLES_HEADER.encode() + text)
        for number, times_s, values in by_series(rows):
            if self._is_wanted(number):
                if old := self._samples.get(number):
                    times_s, values = np.append(old[0], times_s), np.append(old[1], values)
                self._samples[number] = _thinned(times_s, values, self._exact_s)

    def _is_wanted(self, number: float) -> bool:
        # It may have been declared between our reading of the events and of the samples.
        return number not in self._declared or self._declared[number].series.name in self._names

    def _forget(self) -> None:
        """Drop the processes that are long gone, but for the writer's own children."""
        end_s = max((times_s[-1] for times_s, _ in self._samples.values()), default=0.0)
        since_s = end_s - max(_FORGET_S, 4 * self._manifest.interval_s)
        seen = [event for event in self._events if event["kind"] == ProcessSeen.kind]
        pids = [None, self._manifest.pid]
        pids += [
            event.get("pid")
            for event in seen
            if event.get("parent_pid") == self._manifest.pid or event["time_s"] > since_s
        ]
        owners = {n: self._declared[n].series.pid for n in self._samples if n in self._declared}
        pids += {pid for n, pid in owners.items() if self._samples[n][0][-1] > since_s}
        for number, pid in owners.items():
            if pid not in pids or not self._is_wanted(number):
                del self._samples[number]
        self._events = [
            e for e in self._events if e["kind"] != ProcessSeen.kind or e.get("pid") in pids
        ]
