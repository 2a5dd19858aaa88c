"""Decide how a run ended."""

import time
from typing import Literal

import attrs
import psutil

from stormlog import _series
from stormlog._analysis.oom_message import OomMessage, parse_oom
from stormlog._events import Ended, Failure, Raised
from stormlog._storage.identity import boot_id, host_name
from stormlog._storage.recording import Recording, Source

Status = Literal["completed", "failed", "oom", "killed", "interrupted", "running", "incomplete"]

_SIGHUP, _SIGINT, _SIGKILL, _SIGTERM = 1, 2, 9, 15
# The counter is shared, so only a kill shortly before the end can be the job's.
_KILL_WINDOW_S = 60.0
# A live writer adds a row about every second.
_SILENT_S = 3.0


@attrs.frozen(kw_only=True)
class Ending:
    status: Status
    ended: Ended | None = None
    failure: Failure | None = None
    # The link in the failure's chain that was the out-of-memory error, and what it says.
    oom: tuple[Raised, OomMessage] | None = None
    kernel_oom_kills: int = 0


def ending_of(recording: Recording) -> Ending:
    ended = next(reversed(recording.events(Ended)), None)
    if ended is None and any(_is_writing(recording, source) for source in recording._sources):
        return Ending(status="running")
    if ended and ended.exit_code == 0:
        return Ending(status="completed", ended=ended)

    failures = recording.events(Failure)
    for failure in failures:
        for raised in failure.chain:
            if message := parse_oom(f"{raised.type}: {raised.message}"):
                return Ending(status="oom", ended=ended, failure=failure, oom=(raised, message))
    first = failures[0] if failures else None
    code = ended.exit_code if ended else None
    # A shell reports its child's death by signal N as 128 + N.
    killed = code == 128 + _SIGKILL
    worker_killed = first is not None and "signal: Killed" in first.chain[0].message
    kills = _recent_oom_kills(recording)
    # A launcher hides a rank's SIGKILL behind an exit code of its own.
    vanished = any(
        s.process and not s.closed and s.process.rank is not None for s in recording._sources
    )
    if kills and (killed or worker_killed or (code and vanished)):
        return Ending(status="oom", ended=ended, failure=first, kernel_oom_kills=kills)

    status: Status = "failed"
    if ended is None or code is None:
        status = "failed" if first else "incomplete"
    elif killed:
        status = "killed"
    elif code - 128 in (_SIGHUP, _SIGINT, _SIGTERM) or (ended.interrupted and not ended.signal):
        status = "interrupted"
    return Ending(status=status, ended=ended, failure=first)


def _recent_oom_kills(recording: Recording) -> int:
    return sum(
        int(kills.last - (kills.at(recording.duration_s - _KILL_WINDOW_S) or kills.values[0]))
        for kills in recording.timelines(_series.OOM_KILLS)
    )


def _is_writing(recording: Recording, source: Source) -> bool:
    if source.closed:
        return False
    manifest = source.manifest
    if (manifest.host, manifest.boot_id) != (host_name(), boot_id()):
        silent_s = time.time() - recording.started_unix_s - source.end_s
        return silent_s < _SILENT_S + manifest.interval_s
    try:
        process = psutil.Process(manifest.pid)
        # A later process may have been given the same id.
        same = process.create_time() <= manifest.started_unix_s + _SILENT_S
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
