"""Put jumps outside the allocator down to communication buffers, where their timing says so."""

import re
from collections.abc import Iterable, Iterator

import attrs
import numpy as np

from stormlog._analysis.ledger.hidden_memory import settled_s
from stormlog._analysis.ledger.ledger import Ledger, ledgers_of
from stormlog._analysis.ledger.process_usage import ProcessUsage
from stormlog._analysis.peak.phases import phase_totals
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.timelines.levels import held, stretches
from stormlog._base.text import MIB, duration, size
from stormlog._model.events import Collective, PhaseRuns
from stormlog._model.recording import Recording, grouped
from stormlog._model.records import Finding, Process

COLLECTIVE_NAME = re.compile(
    r"[nr]ccl|collective|all[-_ .]?(?:reduce|gather|to[-_ ]?all)|reduce[-_ .]?scatter|broadcast"
    r"|barrier|\bp(?:sum|mean|permute)\b",
    re.IGNORECASE,
)

# The driver is read less often than the allocator, and clocks agree only so well.
_NEAR_S = 2.0
_LEAST_BYTES, _LEAST_SYNCHRONY = 128 * MIB, 0.5
_MOST_JUMPS = 64
_MOST_FINDINGS = 3
_WORDS = {"confident": "are", "likely": "are likely to be", "suspect": "may be"}
_ADVICE = (
    "Leave this much free. Each process group has buffers of its own, so reuse groups, and run"
    " each one's first collective at the start. NCCL_BUFFSIZE and NCCL_MAX_NCHANNELS set the size."
)


@attrs.frozen(kw_only=True, eq=False)
class Jump:
    process: Process
    ledger: Ledger
    time_s: float
    end_s: float
    bytes: float
    # The collectives near it in time, nearest first.
    calls: list[str]
    in_start_up: bool


def communication_buffers(recording: Recording) -> Iterator[Finding]:
    usages = [
        (ledger, usage)
        for ledger in ledgers_of(recording)
        for usage in ledger.usages
        if usage.process in recording._places and usage.rest and usage.is_itemised
    ]
    attempts = grouped((t.process for _, t in usages if t.process), lambda p: p.restart)
    moments = simultaneous(jump for pair in usages for jump in jumps_of(recording, *pair))
    found = filter(None, (_judged(m, len(set(attempts[m[0].process.restart]))) for m in moments))
    # The same call, made every epoch, is one finding.
    same = grouped(found, lambda f: (f.severity == "info", f.evidence["call"]))
    for findings in sorted(same.values(), key=lambda each: -_largest(each))[:_MOST_FINDINGS]:
        worst = max(findings, key=lambda finding: finding.bytes or 0)
        worst.evidence["times_s"] = [finding.evidence["time_s"] for finding in findings]
        yield worst


def _largest(findings: list[Finding]) -> int:
    return max(finding.bytes or 0 for finding in findings)


def simultaneous(jumps: Iterable[Jump], near_s: float = _NEAR_S) -> list[list[Jump]]:
    moments: list[list[Jump]] = []
    for jump in sorted(jumps, key=lambda jump: jump.time_s):
        if moments and jump.time_s - moments[-1][0].time_s <= near_s:
            moments[-1].append(jump)
        else:
            moments.append([jump])
    return moments


def jumps_of(
    recording: Recording,
    ledger: Ledger,
    usage: ProcessUsage,
    *,
    near_s: float = _NEAR_S,
    least_bytes: float = _LEAST_BYTES,
    by_sample: bool = False,
) -> Iterator[Jump]:
    """With `by_sample`, every stretch above the usual level is a jump, however many there are."""
    outside, process = usage.rest, usage.process
    assert outside and process
    if np.ptp(outside.values) < least_bytes:
        return
    times_s, values = outside.times_s, outside.values
    before = np.median(values) if by_sample else held(outside, times_s - near_s / 2, values[0])
    # What came before the context was there is the context.
    rises = np.where(by_sample | (before > 0), values - before, 0.0)
    rising = stretches(rises >= least_bytes)
    found = [(rises[a:b].max(), times_s[a], times_s[b - 1 if by_sample else a]) for a, b in rising]
    largest = sorted(found, reverse=True)[: None if by_sample else _MOST_JUMPS]
    for amount, time_s, end_s in np.array(largest).tolist():
        # A steady climb is as steep before and after.
        earlier = held(outside, np.array([time_s - 1.5 * near_s, time_s - near_s]), values[0])
        slope = held(outside, np.array([time_s + near_s, time_s + 1.5 * near_s]))
        if by_sample or max(np.diff(earlier)[0], np.diff(slope)[0]) < amount / 2:
            yield Jump(
                process=process,
                ledger=ledger,
                time_s=time_s,
                end_s=end_s,
                bytes=amount,
                calls=_calls_near(recording, process, time_s, end_s, near_s),
                in_start_up=time_s <= settled_s(recording, usage),
            )


def _calls_near(
    recording: Recording, process: Process, time_s: float, end_s: float, near_s: float
) -> list[str]:
    collectives = recording.events(Collective, process=process)
    calls = [(max(time_s - c.time_s, c.time_s - end_s), c.what) for c in collectives]
    is_named = any(COLLECTIVE_NAME.search(r.path[-1]) for r in phase_totals(recording))
    for runs in recording.events(PhaseRuns, process=process) if is_named else ():
        if COLLECTIVE_NAME.search(runs.path[-1]):
            # The event is written once the runs have ended.
            apart_s = max(time_s - runs.time_s, runs.time_s - runs.duration_s - end_s, 0.0)
            calls.append((apart_s, f"the phase {runs.path[-1]}"))
    return [what for apart_s, what in sorted(calls) if apart_s <= near_s]


def synchrony_of(jumped: int, ranks: int) -> float:
    """Of the ranks beside one that jumped, the share that jumped too."""
    return min((jumped - 1) / max(ranks - 1, 1), 1.0)


def confidence(*, near_a_call: bool, synchrony: float | None) -> float:
    """A score from 0 to 1. `synchrony` is the share of the other ranks that jumped, if enough did.

    Either sign alone makes a suspect, and only both together are convincing.
    """
    signs = (0.3 if near_a_call else 0.0), (0.0 if synchrony is None else 0.15 + 0.15 * synchrony)
    return round(0.25 + sum(signs) + (0.15 if all(signs) else 0.0), 3)


def grade(score: float) -> str:
    return "confident" if score >= 0.8 else "likely" if score >= 0.6 else "suspect"


def _judged(jumps: list[Jump], measured: int) -> Finding | None:
    ranks = sorted({jump.process.rank or 0 for jump in jumps})
    share = synchrony_of(len(ranks), measured)
    synchrony = share if share >= _LEAST_SYNCHRONY else None
    top = max(jumps, key=lambda jump: (bool(jump.calls), jump.bytes))
    call = next(iter(top.calls), None)
    # At the start all ranks also load the same kernels and libraries at once.
    if not (call or (synchrony and not top.in_start_up)):
        return None
    score = confidence(near_a_call=call is not None, synchrony=synchrony)
    spread_s = jumps[-1].time_s - jumps[0].time_s
    signs = [f"it came with {call}"] if call else []
    if len(ranks) > 1:
        signs.append(f"{ranks_named(ranks)} of {measured:,} jumped within {duration(spread_s)}")
    is_tight = top.ledger.was_tight(top.time_s, top.time_s + _NEAR_S)
    return Finding(
        kind="hidden_memory",
        severity="medium" if is_tight else "info" if top.in_start_up else "low",
        title=f"{size(top.bytes)} outside the allocator on {top.ledger.device}, after"
        f" {duration(top.time_s)}, {_WORDS[grade(score)]} communication buffers",
        cause="communication",
        why=f"{', and '.join(signs)} (confidence {score:.2f})",
        advice=_ADVICE,
        process=top.process,
        device=top.ledger.device,
        bytes=int(top.bytes),
        evidence={
            "time_s": round(top.time_s, 1),
            "confidence": score,
            "call": call,
            "ranks": ranks,
            "measured_ranks": measured,
            "spread_s": round(spread_s, 1),
        },
    )
