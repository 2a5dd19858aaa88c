"""Put jumps outside the allocator down to communication buffers, where their timing says so."""

from collections.abc import Iterator

import attrs
import numpy as np

from stormlog._analysis.ledger.hidden_memory import settled_s
from stormlog._analysis.ledger.ledger import Ledger, ledgers_of
from stormlog._analysis.ledger.process_usage import Tenant
from stormlog._analysis.peak.phase_totals import phase_totals
from stormlog._analysis.ranks.attribution import (
    COLLECTIVE_NAME,
    LEAST_JUMP_BYTES,
    LEAST_SYNCHRONY,
    confidence,
    grade,
    synchrony_of,
)
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.timelines.levels import held, stretches
from stormlog._base.text import duration, size
from stormlog._model.events import Collective, PhaseRuns
from stormlog._model.recording import Recording, grouped
from stormlog._model.records import Finding, Process

# The driver is read less often than the allocator, and clocks agree only so well.
NEAR_S = 2.0
_MOST_JUMPS = 64
_MOST_FINDINGS = 3
_WORDS = {"confident": "are", "likely": "are likely to be", "suspect": "may be"}
_ADVICE = (
    "Leave this much free. Each process group has buffers of its own, so reuse groups, and run"
    " each one's first collective at the start. NCCL_BUFFSIZE and NCCL_MAX_NCHANNELS set the size."
)


@attrs.frozen(kw_only=True)
class _Jump:
    process: Process
    ledger: Ledger
    time_s: float
    bytes: float
    call: str | None
    in_start_up: bool


def communication_buffers(recording: Recording) -> Iterator[Finding]:
    tenants = [
        (ledger, tenant)
        for ledger in ledgers_of(recording)
        for tenant in ledger.tenants
        if tenant.process in recording._places and tenant.rest and tenant.is_itemised
    ]
    attempts = grouped((t.process for _, t in tenants if t.process), lambda p: p.restart)
    jumps = [jump for ledger, tenant in tenants for jump in _jumps(recording, ledger, tenant)]
    moments: list[list[_Jump]] = []
    for jump in sorted(jumps, key=lambda jump: jump.time_s):
        if moments and jump.time_s - moments[-1][0].time_s <= NEAR_S:
            moments[-1].append(jump)
        else:
            moments.append([jump])
    found = filter(None, (_judged(m, len(set(attempts[m[0].process.restart]))) for m in moments))
    # The same call, made every epoch, is one finding.
    same = grouped(found, lambda f: (f.severity == "info", f.evidence["call"]))
    for findings in sorted(same.values(), key=lambda each: -_largest(each))[:_MOST_FINDINGS]:
        worst = max(findings, key=lambda finding: finding.bytes or 0)
        worst.evidence["times_s"] = [finding.evidence["time_s"] for finding in findings]
        yield worst


def _largest(findings: list[Finding]) -> int:
    return max(finding.bytes or 0 for finding in findings)


def _jumps(recording: Recording, ledger: Ledger, tenant: Tenant) -> Iterator[_Jump]:
    outside, process = tenant.rest, tenant.process
    assert outside and process
    if np.ptp(outside.values) < LEAST_JUMP_BYTES:
        return
    times_s, values = outside.times_s, outside.values
    before = held(outside, times_s - NEAR_S / 2, values[0])
    # What came before the context was there is the context.
    rises = np.where(before > 0, values - before, 0.0)
    rising = stretches(rises >= LEAST_JUMP_BYTES)
    found = [(float(rises[a:b].max()), float(times_s[a])) for a, b in rising]
    for amount, time_s in sorted(found, reverse=True)[:_MOST_JUMPS]:
        # A steady climb is as steep before and after.
        earlier = held(outside, np.array([time_s - 1.5 * NEAR_S, time_s - NEAR_S]), values[0])
        slope = held(outside, np.array([time_s + NEAR_S, time_s + 1.5 * NEAR_S]))
        if max(np.diff(earlier)[0], np.diff(slope)[0]) < amount / 2:
            yield _Jump(
                process=process,
                ledger=ledger,
                time_s=time_s,
                bytes=amount,
                call=_call_near(recording, process, time_s),
                in_start_up=time_s <= settled_s(recording, tenant),
            )


def _call_near(recording: Recording, process: Process, time_s: float) -> str | None:
    calls = [
        (abs(c.time_s - time_s), c.what) for c in recording.events(Collective, process=process)
    ]
    is_named = any(COLLECTIVE_NAME.search(r.path[-1]) for r in phase_totals(recording))
    for runs in recording.events(PhaseRuns, process=process) if is_named else ():
        if COLLECTIVE_NAME.search(runs.path[-1]):
            # The event is written once the runs have ended.
            apart_s = max(time_s - runs.time_s, runs.time_s - runs.duration_s - time_s, 0.0)
            calls.append((apart_s, f"the phase {runs.path[-1]}"))
    apart_s, what = min(calls, default=(np.inf, ""))
    return what if apart_s <= NEAR_S else None


def _judged(jumps: list[_Jump], measured: int) -> Finding | None:
    ranks = sorted({jump.process.rank or 0 for jump in jumps})
    share = synchrony_of(len(ranks), measured)
    synchrony = share if share >= LEAST_SYNCHRONY else None
    top = max(jumps, key=lambda jump: (jump.call is not None, jump.bytes))
    # At the start all ranks also load the same kernels and libraries at once.
    if not (top.call or (synchrony and not top.in_start_up)):
        return None
    score = confidence(near_a_call=top.call is not None, synchrony=synchrony)
    spread_s = jumps[-1].time_s - jumps[0].time_s
    signs = [f"it came with {top.call}"] if top.call else []
    if len(ranks) > 1:
        signs.append(f"{ranks_named(ranks)} of {measured:,} jumped within {duration(spread_s)}")
    is_tight = top.ledger.was_tight(top.time_s, top.time_s + NEAR_S)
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
            "call": top.call,
            "ranks": ranks,
            "measured_ranks": measured,
            "spread_s": round(spread_s, 1),
        },
    )
