"""Append one writer's samples and events to its own folder."""

import json
import math
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stormlog._model.events import Event
from stormlog._model.format import (
    EVENTS,
    MANIFEST_FILE,
    SAMPLES,
    SAMPLES_HEADER,
    Dropped,
    Manifest,
    SeriesDeclared,
    converter,
)
from stormlog._model.interfaces import Readings
from stormlog._model.records import Series
from stormlog._process.originals import os
from stormlog._process.threads import with_room
from stormlog._storage.write.atomic import write_all
from stormlog._storage.write.secrets import hide_secrets

SEGMENT_BYTES = 8 * 2**20
# A value that has not changed is written again after this long, to show that it was still read.
REPEAT_S = 1.0
_MOST_QUEUED_ROWS = 50_000
_MOST_QUEUED_EVENTS = 5_000
# Series that have been silent for this long are forgotten, since workers come and go.
_FORGET_S = 120.0
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class _Segments:
    def __init__(self, folder: Path, pattern: str, header: str = "") -> None:
        self._folder, self._pattern, self._header = folder, pattern, header
        self.number = self._size = 0
        self._unwritten = bytearray()

    def add(self, text: str, segment_bytes: int) -> None:
        if text and (self._size >= segment_bytes or not self.number):
            self.number, self._size, text = self.number + 1, 0, self._header + text
            self._path = str(self._folder / self._pattern.format(f"{self.number:06}"))
        self._unwritten = bytearray(text.encode())
        self._size += len(self._unwritten)

    def write(self) -> None:
        if self._unwritten:
            write_all(self._path, os.O_APPEND, self._unwritten)


class Writer:
    """Queues records in bounded memory. Only `flush` touches the disk."""

    def __init__(self, run_folder: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        host = re.sub(r"[^\w.-]", "_", manifest.host)[:64]
        self.folder = run_folder / f"{manifest.writer}-{host}-{manifest.pid}-{os.urandom(3).hex()}"
        self.forget_s = max(_FORGET_S, 4 * manifest.interval_s)
        self.segment_bytes = SEGMENT_BYTES
        self._samples = _Segments(self.folder, SAMPLES, SAMPLES_HEADER)
        self._events = _Segments(self.folder, EVENTS)
        self._queued_rows: deque[str] = deque()
        self._queued_events: deque[tuple[float, str | None, Event]] = deque()
        self._written: dict[str | None, dict[Series, tuple[int, float, float]]] = {}
        self._ended_pids: deque[int] = deque(maxlen=_MOST_QUEUED_EVENTS)
        self._last_id = 0
        self._dropped = 0
        self._forgot_s = 0.0
        self._opened = False

    @property
    def segments_begun(self) -> int:
        return self._samples.number + self._events.number

    def add_samples(
        self, time_s: float, plugin: str | None, readings: Readings, *, repeat: bool = False
    ) -> None:
        """Queue what has changed, or with `repeat` everything. One thread calls this."""
        if self._ended_pids:
            ended = set(_drain(self._ended_pids))
            self._forget(lambda series, written_s: series.pid in ended)
        written = self._written.setdefault(plugin, {})
        stamp = f"{time_s:.3f}"
        for series, value in readings.items():
            if value is None:
                continue
            last = written.get(series)
            if last and value == last[1] and time_s - last[2] < REPEAT_S and not repeat:
                continue
            if not math.isfinite(value):
                continue
            if len(self._queued_rows) >= _MOST_QUEUED_ROWS:
                self._dropped += 1
                continue
            number = last[0] if last else self._declare(time_s, plugin, series)
            written[series] = (number, value, time_s)
            text = value if type(value) is int else float(value)
            self._queued_rows.append(f"{stamp},{number},{text}\n")
        if time_s - self._forgot_s > self.forget_s:
            self._forgot_s = time_s
            self._forget(lambda series, written_s: written_s <= time_s - self.forget_s)

    def end_series_of(self, pid: int) -> None:
        """The next process with this id gets series of its own, as the old ones may be removed."""
        self._ended_pids.append(pid)

    def _forget(self, is_over: Callable[[Series, float], bool]) -> None:
        for name, known in self._written.items():
            self._written[name] = {s: w for s, w in known.items() if not is_over(s, w[2])}

    def _declare(self, time_s: float, plugin: str | None, series: Series) -> int:
        if not isinstance(series, Series):
            raise TypeError(f"a sample's keys must be Series, not {type(series).__name__}")
        self._last_id += 1
        declared = SeriesDeclared(id=self._last_id, series=series)
        self._queued_events.append((time_s, plugin, declared))
        return self._last_id

    def add_event(self, time_s: float, plugin: str | None, event: Event) -> None:
        # The core's own events, such as how the run ended, keep some room to themselves.
        if len(self._queued_events) < _MOST_QUEUED_EVENTS * (1 if plugin else 2):
            self._queued_events.append((time_s, plugin, event))
        else:
            self._dropped += 1

    def flush(self, time_s: float) -> None:
        """Write what is queued. Raises OSError when the disk refuses, and can be tried again."""
        if not self._opened:
            with suppress(FileExistsError):
                os.mkdir(self.folder)
            manifest = _encode(hide_secrets(_unstructured(self.manifest)))
            write_all(str(self.folder / MANIFEST_FILE), os.O_TRUNC, bytearray(manifest.encode()))
            self._opened = True
        self._write()
        if self._dropped:
            count, self._dropped = self._dropped, 0
            self._queued_events.append((time_s, None, Dropped(count=count)))
        # Rows are taken first and written last, so that none precedes its series' declaration.
        rows = _drain(self._queued_rows)
        if self._queued_events:
            events = [self._unstructure(*queued) for queued in _drain(self._queued_events)]
            self._events.add("".join(map(self._line, hide_secrets(events))), self.segment_bytes)
        self._samples.add("".join(rows), self.segment_bytes)
        self._write()

    def _write(self) -> None:
        self._events.write()
        self._samples.write()

    def _unstructure(self, time_s: float, plugin: str | None, event: Event) -> Any:
        try:
            fields = _unstructured(event)
            del fields["process"]
            return {"kind": event.kind, **fields, "time_s": round(time_s, 3), "plugin": plugin}
        except Exception:  # noqa: BLE001 - a plugin's class
            return None

    def _line(self, fields: Any) -> str:
        try:
            if fields is not None:
                return _encode(fields) + "\n"
        except (TypeError, ValueError):
            pass
        self._dropped += 1
        return ""


def _unstructured(record: object) -> Any:
    # cattrs generates code for each new class.
    return with_room(lambda: converter.unstructure(record))


def _drain(queue: deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]
