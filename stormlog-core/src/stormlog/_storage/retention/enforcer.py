"""Keep the folders of one tree of processes under their cap.

A writer only ever appends to its last segments, so the enforcer may replace the others at any time.
It runs on the thread that writes its own folder, and so may rewrite all of that.
"""

from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import attrs

from stormlog._base.text import MIB
from stormlog._model.events import ProcessSeen
from stormlog._model.format import (
    EVENTS,
    INBOX,
    MANIFEST_FILE,
    SAMPLES,
    SAMPLES_HEADER,
    Manifest,
    RolledUp,
    read_header,
)
from stormlog._process.host.listing import exists
from stormlog._process.originals import os
from stormlog._storage import segments
from stormlog._storage.retention import files, rollup
from stormlog._storage.retention.pool import JobProcess, Pool, forget_events
from stormlog._storage.write.atomic import write_atomically
from stormlog._storage.write.writer import Writer

# Shares of the cap. The rest is for what is written before the enforcer's next look.
_ROLL_FROM, _ROLL_TO = 0.7, 0.5
_ROLLUP_SHARES = {SAMPLES: 0.25, EVENTS: 0.1}
_LEAST_ROLLUP_BYTES = 4000
_MOST_FILES = 1024
# So much is read at a time, and then the enforcer's own samples get written.
_BATCH_BYTES = 2 * MIB
_MEASURE_ALL_EVERY_S = 30.0
_CHECK_ENDS_EVERY_S = 2.0
# Samples of a process can be on their way for a moment after it has ended.
_SETTLE_S = 1.0
_BYTES_PER_SPARED_WORKER = MIB // 2
_FEWEST_SPARED, _MOST_SPARED = 2, 32
_MOST_UNREAD = 10_000


@attrs.define(kw_only=True)
class _Folder:
    path: Path
    # None for the enforcer's own.
    process: JobProcess | None = None
    started_s: float = 0.0
    # For samples and for events, the size of each segment.
    sizes: dict[str, dict[Path, int]] = attrs.field(factory=dict)
    other_bytes: int = 0

    def measure(self) -> None:
        self.sizes, self.other_bytes = {}, 0
        with suppress(FileNotFoundError):
            self.other_bytes = sum(map(files.disk_bytes, (self.path, self.path / MANIFEST_FILE)))
            for pattern in _ROLLUP_SHARES:
                paths = segments.current(self.path, pattern)
                self.sizes[pattern] = {path: files.disk_bytes(path) for path in paths}

    @property
    def bytes(self) -> int:
        return self.other_bytes + sum(sum(sizes.values()) for sizes in self.sizes.values())

    def span_s(self, now_s: float) -> float:
        return max(((self.process and self.process.ended_s) or now_s) - self.started_s, 1.0)

    def closed(self, pattern: str) -> dict[Path, int]:
        has_ended = self.process and self.process.ended_s is not None
        return dict(list(self.sizes.get(pattern, {}).items())[: None if has_ended else -1])


class Enforcer:
    def __init__(self, writer: Writer, cap_bytes: int) -> None:
        self._writer, self._cap_bytes = writer, cap_bytes
        self._own = _Folder(path=writer.folder)
        self._folders = {writer.folder: self._own}
        self._inbox = writer.folder / INBOX
        self._has_inbox = False
        self._seen: deque[tuple[float, ProcessSeen]] = deque(maxlen=_MOST_UNREAD)
        self._live: dict[int, JobProcess] = {}
        spared = min(max(cap_bytes // _BYTES_PER_SPARED_WORKER, _FEWEST_SPARED), _MOST_SPARED)
        self._pool = Pool(writer.folder, spared)
        self._own_segments = 0
        self._measured_s = self._checked_s = 0.0
        self._is_over = False

    def see(self, time_s: float, seen: ProcessSeen) -> None:
        """Any thread may call this."""
        self._seen.append((time_s, seen))

    def enforce(self, now_s: float, last: bool) -> None:
        if self._is_over:
            return
        self._is_over = last
        stale = self._admit()
        if last or stale or now_s - self._checked_s >= _CHECK_ENDS_EVERY_S:
            self._checked_s = now_s
            self._notice_ends(now_s)
        if last:
            # One that has only just ended may have left a note, and there is no next look.
            self._admit()
        if surplus := self._pool.surplus(now_s if last else now_s - _SETTLE_S, self._live):
            self._replace_with_count(surplus, now_s)
        if surplus or self._own_segments != self._writer.segments_begun:
            self._own_segments = self._writer.segments_begun
            stale.append(self._own)
        if last or now_s - self._measured_s >= _MEASURE_ALL_EVERY_S:
            self._measured_s, stale = now_s, list(self._folders.values())
        for folder in stale:
            folder.measure()
        if stale and self._exceeds(_ROLL_FROM):
            self._shrink(now_s)
        if last:
            files.remove_if_empty(self._inbox)

    def _admit(self) -> list[_Folder]:
        """Learn of new processes, and return the folders that have grown."""
        while self._seen:
            time_s, seen = self._seen.popleft()
            self._process(seen, time_s)
        if not self._has_inbox:
            self._inbox.mkdir(exist_ok=True)
            self._has_inbox = True
        grown = []
        # Their names hold their ids, and a parent's is usually below its children's.
        for name in sorted(filter(files.is_writer_name, os.listdir(self._inbox))):
            (self._inbox / name).unlink()
            path = self._own.path.with_name(name)
            with suppress(FileNotFoundError, ValueError):
                grown.append(self._folders.get(path) or self._new_folder(path))
        return grown

    def _process(self, heard: ProcessSeen | Manifest, time_s: float) -> JobProcess:
        pid, birth = heard.pid, heard.birth
        # Its recorder's note and the watcher's sighting can fall on either side of its end.
        process = self._live.get(pid) or self._pool.find(pid, birth, time_s)
        if not process:
            parent = self._live.get(heard.parent_pid or 0)
            rank = parent.rank if parent else None
            process = self._live[pid] = JobProcess(
                pid=pid, birth=birth, parent_pid=heard.parent_pid, first_s=time_s, rank=rank
            )
        process.first_s = min(process.first_s, time_s)
        if process.ended_s is not None:
            process.ended_s = max(process.ended_s, time_s)
        return process

    def _new_folder(self, path: Path) -> _Folder:
        manifest, own = read_header(path / MANIFEST_FILE, Manifest), self._writer.manifest
        started_s = manifest.started_monotonic_s - own.started_monotonic_s
        process = self._process(manifest, started_s)
        parent = self._live.get(process.parent_pid or 0)
        above = parent.manifest if parent else None
        if process.parent_pid == own.pid and own.writer != "watcher":
            above = own
        alike = above and (above.rank, above.placement) == (manifest.rank, manifest.placement)
        process.manifest, process.rank, process.is_worker = manifest, manifest.rank, bool(alike)
        process.folders.append(path)
        self._folders[path] = _Folder(path=path, process=process, started_s=started_s)
        return self._folders[path]

    def _notice_ends(self, now_s: float) -> None:
        for pid in [pid for pid in self._live if not exists(pid)]:
            process = self._live.pop(pid)
            process.ended_s = now_s
            self._pool.processes.append(process)
            self._writer.end_series_of(pid)
            for path in process.folders:
                self._folders[path].measure()

    def _replace_with_count(self, processes: list[JobProcess], now_s: float) -> None:
        for event in self._pool.totals(processes):
            self._writer.add_event(now_s, None, event)
        lost = sum((process.kinds for process in processes), Counter[str]())
        notable = {kind: count for kind, count in lost.items() if kind in rollup.EVIDENCE}
        self._note(now_s, sum(process.readings for process in processes), notable)
        for path in (path for process in processes for path in process.folders):
            del self._folders[path]
        self._pool.remove(processes)

    def _note(
        self,
        now_s: float,
        readings: int,
        events: dict[str, int],
        window_s: float = 0.0,
        until_s: float = 0.0,
    ) -> None:
        event = RolledUp(
            count=readings,
            events=events,
            cap_bytes=self._cap_bytes,
            window_s=window_s,
            until_s=until_s,
        )
        self._writer.add_event(now_s, None, event)
        self._writer.flush(now_s)

    def _exceeds(self, share: float) -> bool:
        folders = self._folders.values()
        # Every live writer has two files, however much is rolled up.
        count = sum(max(len(sizes) - 2, 0) for f in folders for sizes in f.sizes.values())
        used = max(sum(f.bytes for f in folders) / self._cap_bytes, count / _MOST_FILES)
        return used > share

    def _shrink(self, now_s: float) -> None:
        """Roll up the oldest segments of whoever has most, and spare the latest while we can."""
        all_spans_s = sum(folder.span_s(now_s) for folder in self._folders.values())
        rooms = {
            (path, pattern): max(
                share * self._cap_bytes * folder.span_s(now_s) / all_spans_s, _LEAST_ROLLUP_BYTES
            )
            for path, folder in self._folders.items()
            for pattern, share in _ROLLUP_SHARES.items()
        }

        def excess(key: tuple[Path, str]) -> float:
            closed = self._folders[key[0]].closed(key[1])
            rolled = sum(size for path, size in closed.items() if segments.is_rollup(path))
            # Rounded up to whole blocks, a roll-up that fits may seem not to.
            return sum(closed.values()) - min(rolled, rooms[key] + _LEAST_ROLLUP_BYTES + 96)

        while rooms and self._exceeds(_ROLL_TO) and excess(key := max(rooms, key=excess)) > 0:
            folder, pattern = self._folders[key[0]], key[1]
            closed = folder.closed(pattern)
            paths = _oldest(closed)
            if pattern == SAMPLES:
                self._roll_samples(folder, paths, rooms[key], now_s)
            else:
                kept, dropped = rollup.roll_events(segments.events(paths), rooms[key])
                _replace_with_rollup(paths, EVENTS, b"".join(kept))
                if dropped:
                    self._note(now_s, 0, dict(dropped))
            folder.measure()
            if len(paths) == len(closed):
                del rooms[key]

    def _roll_samples(self, folder: _Folder, paths: list[Path], room: float, now_s: float) -> None:
        end_s = max((row[0] for row in segments.rows(paths[-1:])), default=folder.span_s(now_s))
        rolled = rollup.roll_samples(segments.rows(paths), end_s, room, self._writer.forget_s)
        _replace_with_rollup(paths, SAMPLES, SAMPLES_HEADER.encode() + rolled.kept)
        if rolled.given_up:
            forget_events(folder.closed(EVENTS), rolled.given_up)
        until_s = round(folder.started_s + end_s, 3)
        self._note(now_s, rolled.dropped, {}, window_s=rolled.window_s, until_s=until_s)


def _replace_with_rollup(paths: list[Path], pattern: str, content: bytes) -> None:
    """`paths` are a folder's first segments."""
    rolled = segments.rollup_up_to(paths[-1])
    # It holds the whole run so far, which a host that goes down must not take with it.
    write_atomically(rolled, content, sync=True)
    listed = segments.on_disk(rolled.parent, pattern)
    files.remove_files(listed[: listed.index(rolled)])


def _oldest(closed: dict[Path, int]) -> list[Path]:
    """The roll-up so far, and the older half of the rest or a batch of it."""
    raw = {path: size for path, size in closed.items() if not segments.is_rollup(path)}
    chosen, left = (
        [path for path in closed if path not in raw],
        min(sum(raw.values()) / 2, _BATCH_BYTES),
    )
    for path, size in raw.items():
        chosen.append(path)
        if (left := left - size) <= 0:
            break
    return chosen
