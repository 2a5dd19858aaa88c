"""How each rank ended, and which one took the others with it."""

import re
import signal
from collections.abc import Iterator
from typing import Literal

import attrs

from stormlog._model.events import Ended, Failure, ProcessGone, ProcessSeen, Raised, RankEnded
from stormlog._model.recording import Recording, Source, grouped
from stormlog._model.records import Process
from stormlog._storage.liveness import is_writing

# "peer_error" is an error about another rank, and "stopped" is the work of a launcher or a user.
How = Literal["error", "signal", "exit", "vanished", "peer_error", "stopped", "ended", "running"]

_ASKED_TO_STOP = (1, 2, 15)
_ABOUT_A_PEER = re.compile(
    r"Connection (?:closed|reset|refused)|Broken pipe|Socket closed|[Ss]ocket [Tt]imeout"
    r"|remote process exited|ncclRemoteError|communicator was aborted|collective operation timeout"
    r"|Timed out (?:waiting|after)|[Cc]oordination ?[Ss]ervice|heartbeat|[Bb]arrier timed out"
    r"|failed to connect to all addresses|Collective ops is aborted|DistNetworkError|DistStoreError"
    r"|Gloo .* failed"
)
# How torch.multiprocessing.spawn reports the first of its processes to fail.
_SPAWNED = re.compile(r"[Pp]rocess (\d+) terminated with (?:exit code (\d+)|signal (\w+)|the f)")
_QUOTED = re.compile(r"exitcode *: (-?\d+) \(pid: (\d+)\)")
# A recorder notices an error up to half a second late. One that is killed last wrote earlier still.
_NOTICED_LATE_S = 1.0
_UNWRITTEN_S = 1.5
_SAME_SAMPLE_S = 0.02


@attrs.frozen(kw_only=True)
class RankOutcome:
    process: Process
    how: How
    time_s: float
    failure: Failure | None = None
    # As `subprocess` gives it: -N for signal N.
    returncode: int | None = None
    # The launcher found it dead, so the launcher did not kill it.
    is_reported: bool = False
    # How much later than `time_s` it may have died.
    doubt_s: float = 0.0

    @property
    def is_own_fault(self) -> bool:
        return self.how in ("error", "signal", "exit", "vanished")

    @property
    def surely_by_s(self) -> float:
        """For ordering, with the benefit of the doubt to an error, which explains itself."""
        if self.is_reported and self.how == "signal":
            return self.time_s - _UNWRITTEN_S - _NOTICED_LATE_S
        return self.time_s + (-_NOTICED_LATE_S if self.how == "error" else self.doubt_s)


@attrs.frozen(kw_only=True)
class FailedAttempt:
    """One attempt at the job, which `first` ended."""

    first: RankOutcome
    others: list[RankOutcome]
    # Those that also died with no word, too close to `first` to tell the order.
    tied: list[RankOutcome]
    was_restarted: bool


def failed_attempts(recording: Recording) -> list[FailedAttempt]:
    """One for each attempt in which a rank failed, in order."""
    if not is_of_many_ranks(recording):
        return []
    attempts = grouped(_outcomes(recording), lambda outcome: outcome.process.restart)
    has_failed = any(
        e.exit_code and not (e.signal or e.interrupted) for e in recording.events(Ended)
    )
    found = (
        _failed_attempt(outcomes, has_failed, was_restarted=number < max(attempts))
        for number, outcomes in sorted(attempts.items())
        if not _was_just_run_again(recording, outcomes, attempts.get(number + 1, []))
    )
    return list(filter(None, found))


def _was_just_run_again(
    recording: Recording, outcomes: list[RankOutcome], later: list[RankOutcome]
) -> bool:
    """Ranks that leave by `os._exit` vanish too, but no peer suffers and no launcher counts it."""
    counts = {recording._places[outcome.process].restart for outcome in (*outcomes, *later)}
    is_quiet = all(outcome.how in ("vanished", "ended") for outcome in outcomes)
    return bool(later) and len(counts) == 1 and is_quiet


def is_of_many_ranks(recording: Recording) -> bool:
    places = recording._places
    return len(places) > 1 or any((place.world_size or 1) > 1 for place in places.values())


def _failed_attempt(
    outcomes: list[RankOutcome], has_failed: bool, *, was_restarted: bool
) -> FailedAttempt | None:
    suspects = [outcome for outcome in outcomes if outcome.is_own_fault]
    # Ranks that vanish all at once were killed together, unless their launcher lived to fail.
    last_s = max(outcome.time_s for outcome in outcomes)
    if all(outcome.how == "vanished" for outcome in outcomes) and not has_failed:
        suspects = [f for f in suspects if last_s - f.time_s > 2 * max(f.doubt_s, _UNWRITTEN_S)]
    suspects = suspects or [outcome for outcome in outcomes if outcome.how == "peer_error"]
    if not suspects:
        return None
    first = min(suspects, key=lambda outcome: outcome.surely_by_s)
    others = [outcome for outcome in outcomes if outcome is not first]
    tied = [
        outcome
        for outcome in others
        if {outcome.how, first.how} <= {"vanished", "signal"}
        and outcome.time_s <= first.surely_by_s + _SAME_SAMPLE_S
    ]
    return FailedAttempt(first=first, others=others, tied=tied, was_restarted=was_restarted)


def _outcomes(recording: Recording) -> list[RankOutcome]:
    ranks = recording._places
    by_pid = grouped(ranks, lambda process: (process.host, process.pid))
    reported: dict[Process, tuple[float, int | None]] = {}
    for seen, source in (*recording._sourced(RankEnded), *_quoted_ends(recording)):
        process = _alive(recording, by_pid.get((source.manifest.host, seen.pid)), seen.time_s)
        # What became of a rank that was told to stop is the launcher's doing.
        if process and process not in reported:
            reported[process] = seen.time_s, seen.returncode
    gone = {
        _alive(recording, by_pid.get((source.manifest.host, seen.pid)), seen.time_s): seen
        for seen, source in recording._sourced(ProcessGone)
    }
    ends = _ends_of_commands(recording)
    spawned = _spawned(recording)
    last_attempt = max(process.restart for process in ranks)
    outcomes = []
    for process in ranks:
        ended, is_own = ends.get(process, (None, False))
        ended = ended if is_own or process.restart == last_attempt else None
        outcome = _outcome(
            recording, process, reported.get(process), gone.get(process), ended, is_own
        )
        if process in spawned and outcome.how != "error":
            outcome = attrs.evolve(
                spawned[process], time_s=min(outcome.time_s, spawned[process].time_s)
            )
        outcomes.append(outcome)
    return outcomes


def _quoted_ends(recording: Recording) -> Iterator[tuple[RankEnded, Source]]:
    """torchrun logs only one rank's code, which may be a bystander's. Its last error has all."""
    for failure, source in recording._sourced(Failure):
        for link in failure.chain[:1]:
            for code, pid in (
                _QUOTED.findall(link.message) if link.type == "ChildFailedError" else ()
            ):
                yield RankEnded(pid=int(pid), returncode=int(code), time_s=failure.time_s), source


def _alive(recording: Recording, processes: list[Process] | None, time_s: float) -> Process | None:
    """Of the ranks that had one pid, the last to have started by then."""
    sources = [s for p in processes or () for s in recording._sources_of.get(p, ())]
    started = [source for source in sources if source.start_s <= time_s]
    return max(started, key=lambda source: source.start_s).process if started else None


def _outcome(
    recording: Recording,
    process: Process,
    reported: tuple[float, int | None] | None,
    gone: ProcessGone | None,
    ended: Ended | None,
    is_own: bool,
) -> RankOutcome:
    source = next(reversed(recording._sources_of.get(process, ())), None)
    times_s = [float(timeline.times_s[-1]) for timeline in recording.timelines(process=process)]
    time_s, code = max([*times_s, source.end_s if source else 0.0]), None
    unwritten_s = _UNWRITTEN_S + (max(source.manifest.interval_s - 0.5, 0) if source else 0)
    if gone:
        time_s, code = gone.time_s, gone.returncode
    if reported and reported[1] is not None:
        # torchrun tells of a death only once it has stopped the others.
        time_s, code = min(reported[0], time_s + unwritten_s), reported[1]
    elif ended and is_own:
        time_s, code = ended.time_s, -ended.signal if ended.signal else ended.exit_code
        # A shell between us and the rank reports signal N as 128 + N.
        code = 128 - code if code and 128 < code < 160 else code
    failure = next(iter(recording.events(Failure, process=process)), None)

    how: How = "ended"
    if code == 0 or (ended and ended.exit_code == 0):
        how = "ended"
    elif failure:
        how, time_s = _kind_of(failure), failure.time_s
        # A handler may answer the launcher's signal with an exception.
        how = (
            "stopped"
            if how == "error" and reported and reported[1] is None and reported[0] < time_s
            else how
        )
    elif (reported and reported[1] is None) or (ended and ended.interrupted):
        how = "stopped"
    elif code:
        how = "stopped" if -code in _ASKED_TO_STOP else "signal" if code < 0 else "exit"
    elif source and not source.closed:
        how = "running" if not gone and is_writing(recording, source) else "vanished"
    doubt_s = unwritten_s if how == "vanished" and not gone else 0.0
    return RankOutcome(
        process=process,
        how=how,
        time_s=time_s,
        failure=failure,
        returncode=code,
        is_reported=bool(reported),
        doubt_s=doubt_s,
    )


def _kind_of(failure: Failure) -> How:
    words = " ".join(f"{link.type}: {link.message}" for link in failure.chain)
    if failure.chain and failure.chain[0].type == "KeyboardInterrupt":
        return "stopped"
    return "peer_error" if _ABOUT_A_PEER.search(words) else "error"


def _ends_of_commands(recording: Recording) -> dict[Process, tuple[Ended, bool]]:
    """How the command above each rank ended, and whether that command was the rank alone."""
    parents = {
        (source.manifest.host, source.manifest.pid): source.manifest.parent_pid
        for source in recording._sources
    }
    for seen, source in recording._sourced(ProcessSeen):
        parents.setdefault((source.manifest.host, seen.pid), seen.parent_pid)
    ends = {(s.manifest.host, s.manifest.pid): ended for ended, s in recording._sourced(Ended)}

    pythons = {(s.manifest.host, s.manifest.pid) for s in recording._sources if s.process}

    def line_of(process: Process) -> list[tuple[str, int]]:
        line = [(process.host, process.pid)]
        while line[-1] not in ends and (parent := parents.get(line[-1])) is not None:
            if (process.host, parent) in line:
                break
            line.append((process.host, parent))
        return line

    found = {}
    for command, ranks in grouped(recording._places, lambda process: line_of(process)[-1]).items():
        is_alone = len({process.rank for process in ranks}) == 1
        for process in ranks if command in ends else ():
            # A shell passes its last program's exit code on, and a launcher does not.
            has_launcher = pythons.intersection(line_of(process)[1:])
            found[process] = ends[command], is_alone and process is ranks[-1] and not has_launcher
    return found


def _spawned(recording: Recording) -> dict[Process, RankOutcome]:
    """The ranks whose error or exit code only their parent has told."""
    found = {}
    for failure, parent in recording._sourced(Failure):
        match = _SPAWNED.search(failure.chain[0].message) if failure.chain else None
        children = _ranks_below(recording, parent) if match else []
        if match and int(match[1]) < len(children):
            process = children[int(match[1])]
            outcome = RankOutcome(process=process, how="error", time_s=failure.time_s)
            if match[2]:
                found[process] = attrs.evolve(outcome, how="exit", returncode=int(match[2]))
            elif number := getattr(signal, match[3] or "", None):
                found[process] = attrs.evolve(outcome, how="signal", returncode=-int(number))
            else:
                # The parent quotes the rank's traceback, whose last line is the error.
                last = failure.chain[0].message.strip().rpartition("\n")[2]
                kind, _, message = last.partition(": ")
                quoted = Failure(chain=(Raised(type=kind, message=message),), process=process)
                found[process] = attrs.evolve(outcome, failure=quoted)
            stopped = [child for child in children if child is not process]
            found |= {
                c: RankOutcome(process=c, how="stopped", time_s=failure.time_s) for c in stopped
            }
    return found


def _ranks_below(recording: Recording, parent: Source) -> list[Process]:
    below = {
        source.process
        for source in recording._sources
        if source.process in recording._places
        and (source.manifest.host, source.manifest.parent_pid)
        == (parent.manifest.host, parent.manifest.pid)
    }
    return sorted(filter(None, below), key=lambda process: process.rank or 0)
