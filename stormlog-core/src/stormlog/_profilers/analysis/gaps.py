"""The engine's findings of hidden memory as 0.4's `GapFinding`s, with 0.4's evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from stormlog._analysis.advice import Advisor
from stormlog._analysis.leak.by_sample import LEAST_DRIFT_SAMPLES
from stormlog._analysis.ledger.hidden_memory import ADVICE, hidden_memory
from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog._analysis.oom_advice import advice_for
from stormlog._analysis.settings_advice import SETTINGS_ADVICE
from stormlog._base.text import counted, size
from stormlog._model.oom.figures import Figures
from stormlog._model.recording import Recording
from stormlog._model.records import Finding
from stormlog._profilers.analysis.recordings import recording_of_stream
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.phases import PhaseAttribution, Phases
from stormlog._profilers.formats.samples import Stream, streams_of

# The thresholds that 0.4 states. It looks only at a gap that reaches a share of the device.
FRAGMENTED, _NOTABLE_SHARE, _SPIKE_ZSCORE, _DRIFT_R_SQUARED = 0.3, 0.05, 2.0, 0.6
_LEAST_SAMPLES = 3


@dataclass
class GapFinding:
    """A `transient_spike`, `persistent_drift` or `fragmentation_like` in memory outside the
    allocator. Its `severity` is warning or critical."""

    classification: str
    severity: str
    confidence: float
    evidence: dict[str, float]
    description: str
    remediation: list[str] = field(default_factory=list)
    evidence_timestamp_ns: int | None = None
    phase_attribution: PhaseAttribution | None = None


class Gap:
    """Device used less reserved, for each sample of a stream that has both."""

    def __init__(self, stream: Stream, started_ns: int) -> None:
        self.stream, self.started_ns, self.total_bytes = stream, started_ns, stream.total_bytes
        counters = map(stream.counter, ("device_used_bytes", "allocator_reserved_bytes"))
        known = [
            (event, used - reserved)
            for event, used, reserved in zip(stream.samples, *counters, strict=True)
            if used is not None and reserved is not None
        ]
        self.samples = [event for event, _ in known]
        self.bytes = np.array([gap for _, gap in known], float)
        self.times_s = np.array([(event.timestamp_ns - started_ns) / 1e9 for event in self.samples])

    def recording(self) -> Recording:
        return recording_of_stream(self.stream, self.started_ns)


def gaps_of(events: Sequence[TelemetryEventV4]) -> list[Gap]:
    started_ns = min((event.timestamp_ns for event in events), default=0)
    gaps = (Gap(stream, started_ns) for stream in streams_of(events))
    return [gap for gap in gaps if len(gap.samples) >= _LEAST_SAMPLES]


def _changes(recording: Recording) -> Iterator[tuple[Finding, int]]:
    """Each finding, with the capacity of its device."""
    for ledger in ledgers_of(recording):
        if total := ledger.total_bytes:
            yield from ((one, total) for one in hidden_memory(recording, ledger, by_sample=True))


def large_drifts(recording: Recording) -> Iterator[Finding]:
    for finding, total in _changes(recording):
        if finding.cause == "drift" and (finding.bytes or 0) >= _NOTABLE_SHARE * total:
            yield finding


def gap_findings(
    events: Sequence[TelemetryEventV4], phases: Phases, framework: str
) -> list[GapFinding]:
    findings = []
    for gap in gaps_of(events):
        if gap.total_bytes and gap.bytes.max() >= _NOTABLE_SHARE * gap.total_bytes:
            changes = [finding for finding, _ in _changes(gap.recording())]
            for found in (_drift(gap, changes), _spike(gap, changes), _fragmented(gap, framework)):
                if found:
                    found.phase_attribution = phases.of(gap.samples[0], found.evidence_timestamp_ns)
                    findings.append(found)
    return sorted(findings, key=lambda found: (found.severity != "critical", -found.confidence))


def _spike(gap: Gap, changes: list[Finding]) -> GapFinding | None:
    """To 0.4, a step in the last samples is a spike too."""
    mean, deviation, top = gap.bytes.mean(), gap.bytes.std(ddof=1), int(gap.bytes.argmax())
    if not changes or (zscore := float((gap.bytes[top] - mean) / deviation)) <= _SPIKE_ZSCORE:
        return None
    count = int((gap.bytes > mean + _SPIKE_ZSCORE * deviation).sum())
    evidence = {
        "spike_count": count,
        "max_gap_bytes": float(gap.bytes[top]),
        "max_zscore": round(zscore, 3),
        "mean_gap_bytes": float(mean),
        "std_gap_bytes": float(deviation),
    }
    severity = "critical" if zscore > 2 * _SPIKE_ZSCORE else "warning"
    confidence = round(min(zscore / (3 * _SPIKE_ZSCORE), 1.0), 3)
    words = (
        f"{counted(count, 'spike')} outside the allocator on {gap.stream.device},"
        f" of up to {size(gap.bytes[top] - np.median(gap.bytes))} above the usual gap."
    )
    details = words, [ADVICE["spike"]], gap.samples[top].timestamp_ns
    return GapFinding("transient_spike", severity, confidence, evidence, *details)


def _drift(gap: Gap, changes: list[Finding]) -> GapFinding | None:
    rise = next((change for change in changes if change.cause in ("drift", "step")), None)
    if not (rise and len(gap.bytes) >= LEAST_DRIFT_SAMPLES and np.ptp(gap.times_s)):
        return None
    r_squared = round(float(np.corrcoef(gap.times_s, gap.bytes)[0, 1]) ** 2, 4)
    if r_squared < _DRIFT_R_SQUARED:
        return None
    evidence = {
        "slope_bytes_per_sec": round(float(np.polyfit(gap.times_s, gap.bytes, 1)[0]), 1),
        "r_squared": r_squared,
        "gap_start_bytes": float(gap.bytes[0]),
        "gap_end_bytes": float(gap.bytes[-1]),
    }
    severity = "critical" if rise.cause == "drift" else "warning"
    details = f"{rise.title}.", [str(rise.advice)], gap.samples[-1].timestamp_ns
    return GapFinding("persistent_drift", severity, r_squared, evidence, *details)


def _fragmented(gap: Gap, framework: str) -> GapFinding | None:
    """The engine speaks of fragmentation only on a full device, and 0.4 whenever this is high."""
    ratios = {
        event.timestamp_ns: event.allocator_inactive_bytes / event.allocator_reserved_bytes
        for event in gap.samples
        if event.allocator_inactive_bytes is not None and event.allocator_reserved_bytes
    }
    if not ratios or (mean := fmean(ratios.values())) < FRAGMENTED:
        return None
    worst_ns = max(ratios, key=ratios.__getitem__)
    evidence = {
        "avg_fragmentation_ratio": round(mean, 4),
        "max_fragmentation_ratio": round(ratios[worst_ns], 4),
        "avg_gap_bytes": float(gap.bytes.mean()),
        "sample_count": len(ratios),
    }
    severity = "critical" if mean > 2 * FRAGMENTED else "warning"
    confidence = round(min(mean / (2 * FRAGMENTED), 1.0), 3)
    details = fragmentation_words(mean), [fragmentation_advice(framework)], worst_ns
    return GapFinding("fragmentation_like", severity, confidence, evidence, *details)


def fragmentation_words(share: float) -> str:
    return f"On average {share:.0%} of the reserved memory lay unused between blocks in use."


def fragmentation_advice(framework: str) -> str:
    return advice_for("fragmentation", Figures(framework=framework), Advisor(SETTINGS_ADVICE))
