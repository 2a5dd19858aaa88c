"""The finding that names the rank which failed first."""

import signal
from collections.abc import Iterator
from typing import Any

from stormlog._analysis.rank_outcomes import FailedAttempt, How, RankOutcome, failed_attempts
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.status import ending_of, oom_in, oom_kills_at
from stormlog._base.text import duration, size
from stormlog._model import series_names
from stormlog._model.recording import Recording, grouped
from stormlog._model.records import Finding

_MOST_RESTARTS_SHOWN = 20
_AFTERWARDS: dict[How, str] = {
    "peer_error": "failed while communicating",
    "stopped": "had to be stopped",
    "vanished": "stopped with no error and no exit code",
    "signal": "died of a signal",
    "exit": "exited with an error code",
    "error": "also raised an error",
    "running": "kept running",
}
_ADVICE = {
    "oom": "Lower this rank's memory use. The other ranks' errors follow from its failure.",
    "killed": "Look for who sent SIGKILL: a scheduler's or container's memory limit, a pre-emption"
    " or a user. `dmesg` on that host shows the kernel's kills.",
    "signal": "Look at this rank's own output. PYTHONFAULTHANDLER=1 prints its stack at a crash.",
    "vanished": "Look at that host's kernel log and at the scheduler's, for a kill or a lost node.",
    "peer_error": "No recorded rank had an error of its own. Look at the network, at any missing"
    " rank, and for a rank that hung or skipped a collective.",
}


def first_failures(recording: Recording) -> Iterator[Finding]:
    found = failed_attempts(recording)
    if found and ending_of(recording).status in ("running", "completed"):
        found = [attempt for attempt in found if attempt.was_restarted]
    for attempt in found[-_MOST_RESTARTS_SHOWN:]:
        yield _finding(recording, attempt)


def _finding(recording: Recording, attempt: FailedAttempt) -> Finding:
    first = attempt.first
    process, code = first.process, first.returncode
    cause, words = _cause(recording, first)
    who = ranks_named(outcome.process.rank for outcome in (first, *attempt.tied))
    title = f"{'One of ' + who if attempt.tied else who.capitalize()} failed first: {words}"
    rss = recording.timeline(series_names.RSS, process=process)
    # What a dying process shows last is its teardown.
    held = rss and max(rss.at(first.time_s - 1) or 0, rss.at(first.time_s) or 0)
    why = [f"on {process.host}, after {duration(first.time_s)}"]
    why += (
        [f"with {size(held)} resident"] if held and cause in ("oom", "killed", "vanished") else []
    )
    by_how = grouped(attempt.others, lambda outcome: outcome.how)
    afterwards = {
        how: [f.process.rank for f in by_how[how]] for how in _AFTERWARDS if how in by_how
    }
    then = [f"{ranks_named(ranks)} {_AFTERWARDS[how]}" for how, ranks in afterwards.items()]
    then += ["the job was restarted"] if attempt.was_restarted else []
    evidence: dict[str, Any] = {
        "time_s": round(first.time_s, 1),
        "exit_code": code if code is None or code >= 0 else 128 - code,
        "signal": -code if code and code < 0 else None,
        "rss_bytes": int(held) if held else None,
        "restarted": attempt.was_restarted,
        "tied_ranks": [outcome.process.rank for outcome in attempt.tied],
        "other_ranks": afterwards,
    }
    located = (link.location for link in (first.failure.chain if first.failure else ()))
    return Finding(
        kind="rank_failure",
        severity="medium" if attempt.was_restarted else "high",
        title=title,
        cause=cause,
        why=", ".join(why) + (f". Then {', and '.join(then)}" if then else ""),
        advice=_ADVICE.get(cause, "Start from this rank's own output. The rest follows from it."),
        location=next(filter(None, located), None),
        process=process,
        evidence=evidence,
    )


def _cause(recording: Recording, outcome: RankOutcome) -> tuple[str, str]:
    code = outcome.returncode or 0
    if outcome.failure and outcome.failure.chain:
        if oom := oom_in(outcome.failure):
            asked = oom[1].requested_bytes
            return "oom", "out of memory" + (f", asking for {size(asked)}" if asked else "")
        raised = outcome.failure.chain[0]
        first_line = raised.message.strip().partition("\n")[0][:200]
        return outcome.how, f"{raised.type}: {first_line}".removesuffix(": ")
    if oom_kills_at(recording, outcome):
        return "oom", "the kernel killed it for lack of memory"
    if code == -9:
        return "killed", "killed by SIGKILL"
    if code < 0:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return "signal", f"ended by {name}"
    return (
        ("exit", f"exit code {code}")
        if code
        else ("vanished", "it stopped with no error and no exit code")
    )
