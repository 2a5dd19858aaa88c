"""Run the engine's growth detector by the sample, since 0.4's series are often short."""

from collections.abc import Iterator, Sequence

import numpy as np

from stormlog._analysis.leak import analyzer
from stormlog._analysis.ledger import analyzer as ledger_analyzer
from stormlog._analysis.ledger.hidden_memory import ADVICE
from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog._base.text import duration, size
from stormlog._model import series_names
from stormlog._model.growth import LEAST_BYTES, Growth, find_growth
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import Finding

LEAST_LEAK_SAMPLES, LEAST_DRIFT_SAMPLES = 10, 5
# The share of a device from which 0.4 looks at a gap.
NOTABLE_SHARE = 0.05
LEAK_ADVICE = "Run the job under `stormlog run`, which names what holds the memory, and the line."

_FEWEST_POINTS, _MOST_POINTS = 10, 120
# The engine's own analyzers have enough to judge a longer session by.
_BRIEF_S = 30.0


def growth_in(times_s: Sequence[float], levels: Sequence[float], least: float) -> Growth | None:
    """A steady rise of at least `least` that lasts until about the last sample."""
    count = len(levels)
    if count < LEAST_DRIFT_SAMPLES:
        return None
    if count < _FEWEST_POINTS:
        places = np.linspace(0, count - 1, 4 * (count - 1) + 1)
        lows = np.interp(places, range(count), levels)
    else:
        places = np.linspace(0, count, min(count, _MOST_POINTS), endpoint=False).round()
        lows = np.minimum.reduceat(np.asarray(levels, float), places.astype(int))
    found = find_growth(
        places.tolist(), lows.tolist(), least_s=max(count / 8, 4), least_bytes=max(least, 1e-9)
    )
    if found is None:
        return None
    start_s, end_s = np.interp([found.start_s, found.end_s], range(count), times_s).tolist()
    if end_s <= start_s:
        return None
    return Growth(start_s=start_s, end_s=end_s, start_bytes=found.start_bytes, bytes=found.bytes)


def is_large(growth: Growth) -> bool:
    return growth.bytes >= 0.25 * growth.start_bytes


def in_brief_session(recording: Recording) -> Iterator[Finding]:
    """The leaks and drifts in a session that is too short for the engine's analyzers."""
    if recording.duration_s > _BRIEF_S:
        return
    engine = (*analyzer.findings_in(recording), *ledger_analyzer.findings_in(recording))
    told = {(finding.kind, finding.process, finding.device) for finding in engine}
    candidates = [
        ("leak", timeline, float(LEAST_BYTES))
        for timeline in (
            *recording.timelines(series_names.RSS),
            *recording.timelines(series_names.ALLOCATED),
        )
        if len(timeline.values) >= LEAST_LEAK_SAMPLES
    ]
    candidates += [
        ("hidden_memory", tenant.rest, NOTABLE_SHARE * ledger.total_bytes)
        for ledger in ledgers_of(recording)
        for tenant in ledger.tenants
        if tenant.rest and tenant.is_itemised and ledger.total_bytes
    ]
    for kind, timeline, least in candidates:
        growth = growth_in(timeline.times_s.tolist(), timeline.values.tolist(), least)
        if growth and (kind, timeline.process, timeline.series.device) not in told:
            yield _finding(kind, timeline, growth)


def _finding(kind: str, timeline: Timeline, growth: Growth) -> Finding:
    device, is_leak = timeline.series.device, kind == "leak"
    what = "Leak" if is_leak else "Drift outside the allocator"
    return Finding(
        kind=kind,
        severity="high" if is_large(growth) and growth.bytes >= 4 * LEAST_BYTES else "medium",
        title=f"{what} of {size(growth.bytes_per_s)} a second on {device},"
        f" {size(growth.bytes)} in all",
        cause="unknown" if is_leak else "drift",
        why=f"it rose steadily to the end, but {duration(growth.duration_s)} is too short to rule"
        " out warm-up",
        advice=LEAK_ADVICE if is_leak else ADVICE["drift"],
        process=timeline.process,
        device=device,
        bytes=int(growth.bytes),
        evidence={"bytes_per_s": round(growth.bytes_per_s, 1), "samples": len(timeline.values)},
    )
