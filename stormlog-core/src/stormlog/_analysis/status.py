"""Decide how a run ended."""

import re
import time
from typing import Literal

import attrs
import psutil

from stormlog import _series
from stormlog._events import Ended, Failure, Raised
from stormlog._observations import OutOfMemory
from stormlog._oom.figures import Figures
from stormlog._oom.message import parse_oom
from stormlog._storage.identity import boot_id, host_name
from stormlog._storage.recording import Recording, Source

Status = Literal["completed", "failed", "oom", "killed", "interrupted", "running", "incomplete"]

_SIGHUP, _SIGINT, _SIGBUS, _SIGKILL, _SIGTERM = 1, 2, 7, 9, 15
# A kill or an error that the job outlived by longer is not what ended it.
ENDING_S = 60.0
# How DataLoader, concurrent.futures, subprocess and joblib report a worker's SIGKILL.
_WORKER_KILLED = re.compile("signal: Killed|terminated abruptly|SIGKILL")
# A full /dev/shm refuses a write to a file, and ends a write to a mapping with SIGBUS.
_NO_ROOM = re.compile("No space left on device|Bus error|SIGBUS")
_FULL_SHARE = 0.01
_JUST_BEFORE_S = 5.0
# A live writer adds a row about every second.
_SILENT_S = 3.0


@attrs.frozen(kw_only=True)
class Ending:
    status: Status
    ended: Ended | None = None
    failure: Failure | None = None
    # The link in the failure's chain that was the out-of-memory error, and what it says.
    oom: tuple[Raised, Figures] | None = None
    kernel_oom_kills: int = 0


def ending_of(recording: Recording) -> Ending:
    ended = next(reversed(recording.events(Ended)), None)
    if ended is None and any(_is_writing(recording, source) for source in recording._sources):
        return Ending(status="running")
    if ended and ended.exit_code == 0:
        return Ending(status="completed", ended=ended)

    code = ended.exit_code if ended else None
    failures = _last_failures(recording) or _given_up_on(recording)
    for failure in failures:
        for raised in failure.chain:
            if message := parse_oom(f"{raised.type}: {raised.message}"):
                return Ending(status="oom", ended=ended, failure=failure, oom=(raised, message))
    # The first rank to fail takes the rest with it. A worker's error may have been handled.
    mains = [failure for failure in failures if failure.process and failure.process.role == "main"]
    first = next(iter(mains or failures), None)
    # A shell reports its child's death by signal N as 128 + N.
    killed = code == 128 + _SIGKILL
    worker_killed = any(_WORKER_KILLED.search(link.message) for f in failures for link in f.chain)
    kills = _recent_oom_kills(recording)
    # A launcher hides a rank's SIGKILL behind an exit code of its own.
    vanished = any(_is_rank(source) and not source.closed for source in recording._sources)
    if kills and (killed or worker_killed or (code and vanished)):
        return Ending(status="oom", ended=ended, failure=first, kernel_oom_kills=kills)
    no_room = any(_NO_ROOM.search(link.message) for f in failures for link in f.chain)
    if (no_room or code == 128 + _SIGBUS) and _is_shm_full(recording):
        return Ending(status="oom", ended=ended, failure=first)

    status: Status = "failed"
    if ended is None or code is None:
        status = "failed" if first else "incomplete"
    elif killed:
        status = "killed"
    elif code - 128 in (_SIGHUP, _SIGINT, _SIGTERM) or (ended.interrupted and not ended.signal):
        status = "interrupted"
    return Ending(status=status, ended=ended, failure=first)


def _is_rank(source: Source) -> bool:
    process = source.process
    return process is not None and process.role == "main" and process.rank is not None


def _last_failures(recording: Recording) -> list[Failure]:
    """The other ranks can wait a long time for one that has died, so a rank's always count."""
    return [
        failure
        for failure, source in recording._sourced(Failure)
        if _is_rank(source) or recording.duration_s - source.end_s < ENDING_S
    ]


def _given_up_on(recording: Recording) -> list[Failure]:
    """A wrapper such as Hydra's catches the error, prints it and exits with a code of its own."""
    return [
        Failure(chain=(event.error,), process=event.process, time_s=event.time_s)
        for event, source in reversed(recording._sourced(OutOfMemory))
        if not event.caught
        and recording.duration_s - source.end_s < ENDING_S
        and parse_oom(f"{event.error.type}: {event.error.message}")
    ]


def _is_shm_full(recording: Recording) -> bool:
    free, used = recording.timeline(_series.SHM_FREE), recording.timeline(_series.SHM_USED)
    if not (free and used):
        return False
    recent = free.values[free.times_s >= free.times_s[-1] - _JUST_BEFORE_S]
    return bool(recent.min() < _FULL_SHARE * (free.last + used.last))


def _recent_oom_kills(recording: Recording) -> int:
    return sum(
        int(kills.last - (kills.at(recording.duration_s - ENDING_S) or kills.values[0]))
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
