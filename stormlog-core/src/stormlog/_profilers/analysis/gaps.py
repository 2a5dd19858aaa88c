"""Classify the gap between what a device uses and what the allocator has reserved.

The thresholds are those that 0.4 states. The engine's growth detector tells a drift from a step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stormlog._analysis.leak.by_sample import LEAST_DRIFT_SAMPLES, NOTABLE_SHARE, growth_in
from stormlog._analysis.ledger.hidden_memory import ADVICE
from stormlog._analysis.oom_advice import advice_for
from stormlog._base.text import counted, size
from stormlog._model.oom.figures import Figures
from stormlog._profilers.analysis.attribution import PhaseAttribution, Phases
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.samples import Stream, streams_of

FRAGMENTED = 0.3

_LEAST_SAMPLES = 3
# The share of a device from which a change in the gap is more than noise.
_NOISE = 0.005
_SPIKE_ZSCORE, _DRIFT_R_SQUARED = 2.0, 0.6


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


@dataclass(frozen=True)
class Gap:
    """Device used less reserved, for each sample that has both."""

    device: str
    samples: list[TelemetryEventV4]
    bytes: NDArray[np.float64]
    total_bytes: int | None


def gaps_of(events: list[TelemetryEventV4]) -> list[Gap]:
    return [gap for gap in map(_gap, streams_of(events)) if len(gap.samples) >= _LEAST_SAMPLES]


def _gap(stream: Stream) -> Gap:
    counters = map(stream.counter, ("device_used_bytes", "allocator_reserved_bytes"))
    known = [
        (event, used - reserved)
        for event, used, reserved in zip(stream.samples, *counters, strict=True)
        if used is not None and reserved is not None
    ]
    total = max(filter(None, stream.counter("device_total_bytes")), default=None)
    return Gap(stream.device, [e for e, _ in known], np.array([g for _, g in known], float), total)


def gap_findings(
    events: list[TelemetryEventV4], phases: Phases, framework: str
) -> list[GapFinding]:
    findings = []
    for gap in gaps_of(events):
        if gap.total_bytes and gap.bytes.max() >= NOTABLE_SHARE * gap.total_bytes:
            total = gap.total_bytes
            for finding, index in (
                *_drift(gap, total),
                *_spike(gap, total),
                *_split(gap, framework),
            ):
                finding.evidence_timestamp_ns = gap.samples[index].timestamp_ns
                finding.phase_attribution = phases.of(gap.samples[index])
                findings.append(finding)
    return sorted(findings, key=lambda found: (found.severity != "critical", -found.confidence))


def _spike(gap: Gap, total: int) -> Iterator[tuple[GapFinding, int]]:
    mean, deviation, top = gap.bytes.mean(), gap.bytes.std(ddof=1), int(gap.bytes.argmax())
    height = gap.bytes[top] - np.median(gap.bytes)
    if height < _NOISE * total:
        return
    scores = (gap.bytes - mean) / deviation
    if count := int((scores > _SPIKE_ZSCORE).sum()):
        evidence = {
            "spike_count": count,
            "max_gap_bytes": float(gap.bytes[top]),
            "max_zscore": round(float(scores[top]), 3),
            "mean_gap_bytes": float(mean),
            "std_gap_bytes": float(deviation),
        }
        words = f"{counted(count, 'spike')} outside the allocator on {gap.device}, of up to"
        words += f" {size(height)} above the usual gap."
        severity = "critical" if scores[top] > 2 * _SPIKE_ZSCORE else "warning"
        confidence = round(min(float(scores[top]) / (3 * _SPIKE_ZSCORE), 1.0), 3)
        yield (
            GapFinding("transient_spike", severity, confidence, evidence, words, [ADVICE["spike"]]),
            top,
        )


def _drift(gap: Gap, total: int) -> Iterator[tuple[GapFinding, int]]:
    times_s = [(event.timestamp_ns - gap.samples[0].timestamp_ns) / 1e9 for event in gap.samples]
    if len(times_s) < LEAST_DRIFT_SAMPLES or not (times_s[-1] and np.ptp(gap.bytes)):
        return
    slope = float(np.polyfit(times_s, gap.bytes, 1)[0])
    r_squared = round(float(np.corrcoef(times_s, gap.bytes)[0, 1]) ** 2, 4)
    if r_squared >= _DRIFT_R_SQUARED and slope * times_s[-1] >= _NOISE * total:
        is_steady = growth_in(times_s, gap.bytes.tolist(), _NOISE * total)
        first, last = float(gap.bytes[0]), float(gap.bytes[-1])
        evidence = {
            "slope_bytes_per_sec": round(slope, 1),
            "r_squared": r_squared,
            "gap_start_bytes": first,
            "gap_end_bytes": last,
        }
        words = f"Memory outside the allocator on {gap.device} rose from {size(first)} to"
        words += f" {size(last)}, {'steadily' if is_steady else 'but not steadily'}."
        severity, shape = ("critical", "drift") if is_steady else ("warning", "step")
        yield (
            GapFinding("persistent_drift", severity, r_squared, evidence, words, [ADVICE[shape]]),
            -1,
        )


def _split(gap: Gap, framework: str) -> Iterator[tuple[GapFinding, int]]:
    ratios = {
        index: event.allocator_inactive_bytes / event.allocator_reserved_bytes
        for index, event in enumerate(gap.samples)
        if event.allocator_inactive_bytes is not None and event.allocator_reserved_bytes
    }
    if ratios and (mean := sum(ratios.values()) / len(ratios)) >= FRAGMENTED:
        worst = max(ratios, key=ratios.__getitem__)
        evidence = {
            "avg_fragmentation_ratio": round(mean, 4),
            "max_fragmentation_ratio": round(ratios[worst], 4),
            "avg_gap_bytes": float(gap.bytes.mean()),
            "sample_count": len(ratios),
        }
        words = f"On average {mean:.0%} of what the allocator reserved on {gap.device} lay unused"
        words += " between blocks in use."
        severity = "critical" if mean > 2 * FRAGMENTED else "warning"
        confidence = round(min(mean / (2 * FRAGMENTED), 1.0), 3)
        advice = [fragmentation_advice(framework)]
        yield GapFinding("fragmentation_like", severity, confidence, evidence, words, advice), worst


def fragmentation_advice(framework: str) -> str:
    return advice_for("fragmentation", Figures(framework=framework))
