"""Decide how a run ended."""

import re
from typing import Literal

import attrs

from stormlog._analysis.oom_text.message import parse_oom
from stormlog._analysis.rank_outcomes import RankOutcome, failed_attempts, is_of_many_ranks
from stormlog._model import series_names
from stormlog._model.events import Ended, FailedRequest, Failure, Imported, Raised
from stormlog._model.observations import OutOfMemory
from stormlog._model.oom.figures import Figures
from stormlog._model.recording import Recording, Source
from stormlog._storage.liveness import is_writing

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


@attrs.frozen(kw_only=True)
class Ending:
    status: Status
    ended: Ended | None = None
    failure: Failure | None = None
    # The link in the failure's chain that was the out-of-memory error, and what it says.
    oom: tuple[Raised, Figures] | None = None
    kernel_oom_kills: int = 0
    # Of several ranks, the one that took the others with it.
    first_rank: RankOutcome | None = None


def ending_of(recording: Recording) -> Ending:
    ended = _ended(recording)
    if ended is None and any(is_writing(recording, source) for source in recording._sources):
        return Ending(status="running")
    if ended and ended.exit_code == 0:
        return Ending(status="completed", ended=ended)
    last = next(reversed(failed_attempts(recording)), None)
    if last is None or last.was_restarted:
        return _unsuccessful(recording, ended)

    first = last.first
    ending = Ending(status="failed", ended=ended, failure=first.failure, first_rank=first)
    if first.failure and (oom := oom_in(first.failure)):
        return attrs.evolve(ending, status="oom", oom=oom)
    if kills := oom_kills_at(recording, first):
        return attrs.evolve(ending, status="oom", kernel_oom_kills=kills)
    if first.returncode == -_SIGKILL:
        return attrs.evolve(ending, status="killed")
    # The rank may have failed for want of memory in a worker, or behind a wrapper's exit code.
    general = _unsuccessful(recording, ended)
    if general.status == "oom":
        culprit = general.failure and general.failure.process
        if not culprit or culprit.rank in (None, first.process.rank) or not first.failure:
            return attrs.evolve(general, first_rank=first)
    return ending


def _ended(recording: Recording) -> Ended | None:
    """Of a job's commands, the first to fail. All of them must end for the job to succeed."""

    def attempt(source: Source) -> int:
        return source.manifest.placement.restart if source.manifest.placement else 0

    commands = [source for source in recording._sources if source.manifest.writer != "recorder"]
    last = max(map(attempt, commands), default=0)
    if len(commands) <= 1 or recording.events(Imported):
        return next(reversed(recording.events(Ended)), None)
    # An elastic job goes on without a host that it has lost.
    restarts = {p.host: p.restart for p in sorted(recording._places, key=lambda p: p.restart)}
    most = max(restarts.values(), default=0)
    awaited = {
        id(source)
        for source in commands
        if attempt(source) == last and restarts.get(source.manifest.host, most) == most
    }
    ends = {id(s): ended for ended, s in recording._sourced(Ended) if id(s) in awaited}
    failed = [ended for ended in ends.values() if ended.exit_code != 0]
    if failed:
        return min(failed, key=lambda ended: (ended.interrupted, ended.time_s))
    return next(reversed(ends.values()), None) if len(ends) == len(awaited) else None


def figures_in(raised: Raised) -> Figures | None:
    """What the error's text says, and over that what its own plugin said of it."""
    figures = parse_oom(f"{raised.type}: {raised.message}", or_symptom=raised.plugin is not None)
    request = raised.request or FailedRequest()
    if raised.plugin is None:
        return (
            figures.as_pinned() if figures and figures.may_be_pinned and request.pinned else figures
        )
    said = attrs.asdict(request, filter=lambda _, v: v is not None)
    figures = attrs.evolve(figures or Figures(), framework=raised.plugin, confirmed=True, **said)
    return figures.as_pinned() if figures.pinned else figures


def oom_in(failure: Failure) -> tuple[Raised, Figures] | None:
    said = ((raised, figures_in(raised)) for raised in failure.chain)
    return next(((raised, figures) for raised, figures in said if figures), None)


def oom_kills_at(recording: Recording, outcome: RankOutcome) -> int:
    """The kernel's kills on a rank's host at about the time that it died unannounced."""
    if outcome.how != "vanished" and outcome.returncode != -_SIGKILL:
        return 0
    return _oom_kills(
        recording,
        outcome.time_s - _JUST_BEFORE_S,
        outcome.time_s + _JUST_BEFORE_S,
        outcome.process.host,
    )


def _unsuccessful(recording: Recording, ended: Ended | None) -> Ending:
    code = ended.exit_code if ended else None
    failures = _last_failures(recording) or _given_up_on(recording)
    for failure in failures:
        if oom := oom_in(failure):
            return Ending(status="oom", ended=ended, failure=failure, oom=oom)
    # The first rank to fail takes the rest with it. A worker's error may have been handled.
    mains = [failure for failure in failures if failure.process and failure.process.role == "main"]
    first = next(iter(mains or failures), None)
    # A shell reports its child's death by signal N as 128 + N.
    killed = code == 128 + _SIGKILL
    worker_killed = any(_WORKER_KILLED.search(link.message) for f in failures for link in f.chain)
    kills = _oom_kills(recording, recording.duration_s - ENDING_S, recording.duration_s + 1)
    # A launcher hides a rank's SIGKILL behind an exit code of its own.
    vanished = not is_of_many_ranks(recording) and any(
        _is_rank(source) and not source.closed for source in recording._sources
    )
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
    last = max((process.restart for process in recording.processes), default=0)
    return [
        failure
        for failure, source in recording._sourced(Failure)
        if (_is_rank(source) or recording.duration_s - source.end_s < ENDING_S)
        and not (
            source.process and source.process.rank is not None and source.process.restart < last
        )
    ]


def _given_up_on(recording: Recording) -> list[Failure]:
    """A wrapper such as Hydra's catches the error, prints it and exits with a code of its own."""
    return [
        Failure(chain=(event.error,), process=event.process, time_s=event.time_s)
        for event, source in reversed(recording._sourced(OutOfMemory))
        if not event.caught
        and recording.duration_s - source.end_s < ENDING_S
        and figures_in(event.error)
    ]


def _is_shm_full(recording: Recording) -> bool:
    free, used = (
        recording.timeline(series_names.SHM_FREE),
        recording.timeline(series_names.SHM_USED),
    )
    if not (free and used):
        return False
    recent = free.values[free.times_s >= free.times_s[-1] - _JUST_BEFORE_S]
    return bool(recent.min() < _FULL_SHARE * (free.last + used.last))


def _oom_kills(recording: Recording, start_s: float, end_s: float, host: str | None = None) -> int:
    return sum(
        int((kills.at(end_s) or kills.values[0]) - (kills.at(start_s) or kills.values[0]))
        for kills in recording.timelines(series_names.OOM_KILLS)
        if host in (None, kills.host)
    )
