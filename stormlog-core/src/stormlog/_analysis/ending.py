"""The built-in `ending` analyzer: why the run did not complete, and what it survived."""

import signal

import attrs

from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog._analysis.status import Ending, ending_of
from stormlog._base.text import size
from stormlog._model import series_names
from stormlog._model.observations import OutOfMemory
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Finding


def findings_in(recording: Recording) -> list[Finding]:
    ending = ending_of(recording)
    findings = [found] if (found := _other_failure(recording, ending)) else []
    if ending.status == "oom" or recording.events(OutOfMemory):
        # Not at the top: few runs need it, and the summary's time is added to the job's.
        from stormlog._analysis.oom import analyzer

        findings += [analyzer.fatal(recording, ending)] if ending.status == "oom" else []
        findings += analyzer.caught(recording, ending)
    return findings


def _other_failure(recording: Recording, ending: Ending) -> Finding | None:
    if ending.first_rank:
        return None  # the `ranks` plugin tells it, with what became of the others
    if ending.status == "killed":
        finding = _killed(recording)
    elif ending.status != "failed":
        return None
    elif ending.failure:
        raised = ending.failure.chain[0]
        first_line = raised.message.strip().partition("\n")[0][:300]
        title = f"Uncaught {raised.type}: {first_line}".removesuffix(": ")
        finding = Finding(kind="failure", severity="low", title=title, location=raised.location)
    elif ending.ended and (number := ending.ended.signal):
        title = f"Ended by signal {number}"
        # The job may have run on a system that has more signals than this one.
        if number in signal.valid_signals():
            title += f": {signal.strsignal(number)}"
        finding = Finding(kind="failure", severity="low", title=title)
    else:
        return None
    return attrs.evolve(finding, process=ending.failure.process if ending.failure else None)


def _killed(recording: Recording) -> Finding:
    host = next((ledger for ledger in ledgers_of(recording) if ledger.device == HOST), None)
    used = capacity = None
    if host:
        last = host.fullest(host.times_s[-1] - 1, host.times_s[-1])
        used, capacity = last.in_use, host.total_bytes
    counted = recording.timeline(series_names.OOM_KILLS) is not None
    kernel = "counted no out-of-memory kill" if counted else "does not show its out-of-memory kills"
    return Finding(
        kind="killed",
        severity="medium",
        title="Killed by SIGKILL",
        why=f"the kernel {kernel}, and the job last used {size(used)} of {size(capacity)}",
        advice="Look for who sent it: a scheduler's time or memory limit, a pre-emption or a user.",
        device=HOST,
        evidence={"requested_bytes": None, "capacity_bytes": capacity, "allocated_bytes": used},
    )
