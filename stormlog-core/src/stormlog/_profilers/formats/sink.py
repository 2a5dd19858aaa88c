"""The sink: a folder of JSON Lines segments that outlives the tracker that writes it."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stormlog._base.text import MIB
from stormlog._process.threads import fork_safe_lock
from stormlog._profilers.formats.files import plain, write_json
from stormlog._profilers.formats.rollups import ROLLUPS_FORMAT, rollups
from stormlog._profilers.formats.sessions import SessionSummary

if sys.platform != "win32":
    import fcntl

MANIFEST = "manifest.json"
FORMAT = "stormlog.append_only_telemetry_sink"
COUNTS = (
    *("rollover_count", "pruned_segment_count", "pruned_bytes"),
    *("final_retained_files", "final_retained_bytes"),
)
_SEGMENT = re.compile(r"segment-(\d+)\.jsonl")


@dataclass
class TelemetrySinkConfig:
    """Where a tracker appends its events, how soon, and how much of them is kept."""

    root_dir: Path
    flush_every_events: int = 50
    flush_every_seconds: float = 2.0
    rollover_max_bytes: int = 64 * MIB
    rollover_max_events: int = 10000
    retention_max_files: int = 8
    retention_max_total_bytes: int = 512 * MIB

    def __post_init__(self) -> None:
        self.root_dir = Path(self.root_dir)
        for name, value in vars(self).items():
            if name != "root_dir" and not value > 0:
                raise ValueError(f"{name} must be > 0, not {value}")
        if self.retention_max_total_bytes < self.rollover_max_bytes:
            raise ValueError("retention_max_total_bytes must be >= rollover_max_bytes")


def segments_in(root: Path) -> dict[int, Path]:
    """The segments by number, oldest first."""
    named = ((_SEGMENT.fullmatch(path.name), path) for path in root.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in named if match))


class AppendOnlyTelemetrySink:
    """Appends one session's events. Several processes may share the folder.

    An unusable folder raises OSError at once. A write that fails later never raises: its events
    are counted as dropped, and the session ends as `incomplete`.
    """

    def __init__(self, config: TelemetrySinkConfig) -> None:
        self.config = config
        self._root = config.root_dir.absolute()
        self._lock = fork_safe_lock()
        self._session: SessionSummary | None = None
        self._segment: dict[str, Any] | None = None
        self._lines: list[bytes] = []
        self._flushed_at = time.monotonic()
        self._dropped, self._counts = 0, dict.fromkeys(COUNTS, 0)
        self._last_error: str | None = None
        self._root.mkdir(parents=True, exist_ok=True)
        with self._manifest() as manifest:
            # A writer that is still alive corrects this with its next flush.
            for session in manifest["sessions"]:
                if session.get("status") == "running":
                    session.update(status="interrupted", ended_at_ns=time.time_ns())

    def start_session(self, summary: SessionSummary) -> None:
        """Begin a session, and end the one before it."""
        with self._lock:
            self.close("interrupted")
            self._session = summary
            self._dropped, self._last_error = 0, None
            self.flush()

    def append(self, record: Mapping[str, Any]) -> None:
        """Add a version 4 record, and flush if that is due."""
        line = json.dumps(plain(record), sort_keys=True).encode() + b"\n"
        with self._lock:
            self._lines.append(line)
            due = time.monotonic() - self._flushed_at >= self.config.flush_every_seconds
            if due or len(self._lines) >= self.config.flush_every_events:
                self.flush()

    def flush(self) -> None:
        """Write what is waiting, and bring the manifest up to date."""
        with self._lock:
            if (session := self._session) is None:
                return
            self._flushed_at = time.monotonic()
            try:
                with self._manifest() as manifest:
                    _put(manifest["sessions"], "session_id", vars(session))
                    self._write(manifest["segments"], session)
                    self._prune(manifest)
            except OSError as error:
                if self._last_error is None:
                    logging.getLogger("stormlog").warning("Cannot write the sink: %s", error)
                self._last_error = str(error)
                self._dropped += len(self._lines)
                # The segment may now end in a torn line, so it takes no more.
                self._lines, self._segment = [], None

    def close(self, session_status: str = "completed") -> SessionSummary | None:
        """End the session, and return it with the status that it has in the end."""
        with self._lock:
            if self._session is None:
                return None
            self.flush()
            self._session = self._session.ended("incomplete" if self._dropped else session_status)
            self.flush()
            with suppress(OSError), self._manifest() as manifest:
                path = self._root / "rollups.json"
                if _is_ours(path, ROLLUPS_FORMAT):
                    write_json(path, rollups(self._root, manifest))
            ended, self._session, self._segment = self._session, None, None
            return ended

    def get_diagnostics(self) -> dict[str, Any]:
        """What the folder keeps, and how many of this session's events could not be written."""
        lost = {"sink_dropped_events": self._dropped, "sink_last_error": self._last_error}
        return self._counts | lost

    def _write(self, segments: list[dict[str, Any]], session: SessionSummary) -> None:
        config = self.config
        while self._lines:
            segment = self._segment = self._segment or {
                "filename": f"segment-{max(segments_in(self._root), default=0) + 1:06}.jsonl",
                "event_count": 0,
                "size_bytes": 0,
                "closed": False,
                "session_id": session.session_id,
            }
            taken = 0
            with (self._root / segment["filename"]).open("ab") as file:
                while taken < len(self._lines) and not segment["closed"]:
                    segment["size_bytes"] += file.write(self._lines[taken])
                    segment["event_count"] += 1
                    taken += 1
                    segment["closed"] = (
                        segment["event_count"] >= config.rollover_max_events
                        or segment["size_bytes"] >= config.rollover_max_bytes
                    )
            del self._lines[:taken]
            _put(segments, "filename", segment)
            if segment["closed"]:
                self._segment = None
                self._counts["rollover_count"] += 1
        if self._segment and session.status != "running":
            _put(segments, "filename", {**self._segment, "closed": True})

    def _prune(self, manifest: dict[str, Any]) -> None:
        running = {s["session_id"] for s in manifest["sessions"] if s.get("status") == "running"}
        for segment in manifest["segments"]:
            segment["closed"] = segment.get("closed") or segment.get("session_id") not in running
        busy = {segment["filename"] for segment in manifest["segments"] if not segment["closed"]}
        listed = {segment["filename"] for segment in manifest["segments"]}
        sizes = {
            path.name: path.stat().st_size
            for path in segments_in(self._root).values()
            if path.name in listed or _is_ours(path, "allocator_allocated_bytes")
        }
        for name in list(sizes)[:-1]:
            too_many = len(sizes) > self.config.retention_max_files
            too_large = sum(sizes.values()) > self.config.retention_max_total_bytes
            if (too_many or too_large) and name not in busy:
                (self._root / name).unlink()
                self._counts["pruned_segment_count"] += 1
                self._counts["pruned_bytes"] += sizes.pop(name)
        self._counts.update(
            final_retained_files=len(sizes), final_retained_bytes=sum(sizes.values())
        )
        manifest["segments"] = [s for s in manifest["segments"] if s["filename"] in sizes]

    @contextmanager
    def _manifest(self) -> Iterator[dict[str, Any]]:
        path = self._root / MANIFEST
        with _exclusive(self._root):
            if not _is_ours(path, FORMAT):
                raise FileExistsError(f"{path} belongs to something else. Use another folder.")
            found: Any = {}
            # The segments can be read without it, so a damaged manifest is begun again.
            with suppress(FileNotFoundError, TypeError, ValueError):
                found = dict(json.loads(path.read_bytes()))
            manifest: dict[str, Any] = {"schema_version": 2, "format": FORMAT}
            for part, key in (("sessions", "session_id"), ("segments", "filename")):
                entries = found[part] if isinstance(found.get(part), list) else []
                manifest[part] = [e for e in entries if isinstance(e, dict) and key in e]
            yield manifest
            write_json(path, manifest)


def _is_ours(path: Path, word: str) -> bool:
    """Whether it holds `word`, as our files of that name do even when damaged, or nothing."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        content = file.read(MIB).strip(b"\0")
        return not content or f'"{word}"'.encode() in content
    return True


def _put(entries: list[dict[str, Any]], key: str, entry: dict[str, Any]) -> None:
    index = next((i for i, old in enumerate(entries) if old[key] == entry[key]), len(entries))
    entries[index : index + 1] = [dict(entry)]


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some shared file systems have no locks.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # Closing is not enough, if a child was forked meanwhile.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
