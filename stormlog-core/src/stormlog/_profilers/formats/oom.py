"""The flight recorder: the last events before an out-of-memory error, kept as a bundle."""

import itertools
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stormlog._analysis.oom_text.message import parse_oom
from stormlog._base.errors import message_of
from stormlog._base.text import MIB
from stormlog._model.error_text import harmless_message
from stormlog._process.threads import fork_safe_lock
from stormlog._profilers.formats.files import new_folder, system_info, write_json
from stormlog._profilers.formats.sessions import SessionSummary, session_fields

_BUNDLE = re.compile(r"oom_dump_\d{8}T\d{6}Z_\d+_.+_(\d+)")
_CLASSES = {
    "OutOfMemoryError": "torch.cuda.OutOfMemoryError",
    "ResourceExhaustedError": "tensorflow.ResourceExhaustedError",
    "MemoryError": "MemoryError",
}
_WORDS = re.compile("out of memory|resource exhausted|failed to allocate|allocation failed")


@dataclass(frozen=True)
class OOMExceptionClassification:
    """Whether an exception means that memory ran out, and what gave it away."""

    is_oom: bool
    reason: str | None = None


def classify_oom_exception(exc: BaseException) -> OOMExceptionClassification:
    """Tell an out-of-memory error of the host or of any framework from other errors."""
    message = message_of(exc)
    reason = next((_CLASSES[c.__name__] for c in type(exc).__mro__ if c.__name__ in _CLASSES), None)
    if reason is None and (words := _WORDS.search(message.lower())):
        reason = f"message_pattern:{words[0]}"
    if reason is None and parse_oom(f"{type(exc).__name__}: {message}"):
        reason = "message_pattern:allocation failed"
    return OOMExceptionClassification(reason is not None, reason)


@dataclass(frozen=True)
class OOMFlightRecorderConfig:
    """Where bundles go, how many events each holds, and how many bundles are kept."""

    enabled: bool = False
    dump_dir: str = "oom_dumps"
    buffer_size: int = 10000
    max_dumps: int = 5
    max_total_mb: int = 256


class OOMFlightRecorder:
    """Keeps the latest events, and writes them out when asked."""

    def __init__(self, config: OOMFlightRecorderConfig) -> None:
        self.config = config
        self._events: deque[dict[str, Any]] = deque(maxlen=max(config.buffer_size, 1))
        self._lock = fork_safe_lock()
        self._numbers = itertools.count(1)

    def record_event(self, event: Mapping[str, Any]) -> None:
        """Keep a copy of `event`, in place of the oldest if the buffer is full."""
        with self._lock:
            self._events.append(dict(event))

    def snapshot_events(self) -> list[dict[str, Any]]:
        """Copies of the kept events, oldest first."""
        with self._lock:
            return [dict(event) for event in self._events]

    def clear(self) -> None:
        """Forget the kept events."""
        with self._lock:
            self._events.clear()

    def dump(
        self,
        *,
        reason: str,
        exception: BaseException,
        context: str | None,
        backend: str,
        metadata: Mapping[str, Any] | None = None,
        session_summary: SessionSummary | None = None,
    ) -> str | None:
        """Write a bundle and return its path, or None if the recorder is not enabled."""
        if not self.config.enabled:
            return None
        now, events = time.gmtime(), self.snapshot_events()
        bundle = self._new_bundle(time.strftime("%Y%m%dT%H%M%SZ", now), backend)
        shared = {"reason": reason, "backend": backend, **session_fields(session_summary)}
        files = {
            "events.json": events,
            "metadata.json": {
                **shared,
                "exception_type": type(exception).__name__,
                "exception_module": type(exception).__module__,
                "exception_message": harmless_message(exception),
                "context": context,
                "captured_event_count": len(events),
                "custom_metadata": metadata or {},
            },
            "environment.json": {"pid": os.getpid(), "cwd": os.getcwd(), "system": system_info()},
        }
        files["manifest.json"] = {
            "schema_version": 2,
            "bundle_name": bundle.name,
            "created_at_utc": time.strftime("%Y-%m-%dT%H:%M:%SZ", now),
            **shared,
            "event_count": len(events),
            "files": ["manifest.json", *files],
        }
        for name, content in files.items():
            write_json(bundle / name, content)
        # Another rank may be pruning the same folder.
        with suppress(OSError):
            self._prune(bundle)
        return str(bundle)

    def _new_bundle(self, stamp: str, backend: str) -> Path:
        root = Path(self.config.dump_dir)
        root.mkdir(parents=True, exist_ok=True)
        prefix = "_".join(("oom_dump", stamp, str(os.getpid()), re.sub(r"\W", "-", backend)))
        return new_folder(root / f"{prefix}_{number}" for number in self._numbers)

    def _prune(self, newest: Path) -> None:
        """Remove the oldest bundles that are past a limit, but never the one just written."""
        older = sorted(
            (path.stat().st_mtime_ns, int(named[1]), path)
            for path in newest.parent.iterdir()
            if (named := _BUNDLE.fullmatch(path.name)) and path.is_dir() and path != newest
        )
        total = 0
        for count, path in enumerate([newest, *(path for *_, path in reversed(older))]):
            total += sum(file.stat().st_size for file in path.iterdir())
            if count and (count >= self.config.max_dumps or total > self.config.max_total_mb * MIB):
                shutil.rmtree(path)
