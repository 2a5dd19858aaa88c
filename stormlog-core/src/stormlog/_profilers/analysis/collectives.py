"""The engine's jumps outside the allocator as 0.4's results of collective attribution."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog._analysis.ranks.collectives import (
    Jump,
    confidence,
    grade,
    jumps_of,
    simultaneous,
    synchrony_of,
)
from stormlog._base.text import MIB
from stormlog._profilers.analysis.gaps import Gap, gaps_of
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.phases import PhaseAttribution, Phases

_MS = 10**6
# The standard deviation of a normal distribution, in median absolute deviations.
_MAD_SCALE = 1.4826


@dataclass(frozen=True)
class Thresholds:
    preset: str
    min_samples_per_rank: int
    min_gap_bytes: int
    min_gap_ratio: float
    robust_zscore_threshold: float
    marker_window_ns: int
    interval_padding_ns: int
    synchrony_window_ns: int
    min_synchrony_ratio: float
    min_confidence: float


_PRESETS = {
    "low": (8, 256 * MIB, 0.06, 3.0, 120 * _MS, 100 * _MS, 100 * _MS, 0.6, 0.7),
    "medium": (6, 128 * MIB, 0.04, 2.5, 150 * _MS, 120 * _MS, 120 * _MS, 0.5, 0.5),
    "high": (5, 64 * MIB, 0.025, 1.8, 180 * _MS, 160 * _MS, 180 * _MS, 0.34, 0.35),
}


@dataclass(frozen=True)
class CollectiveAttributionEvidence:
    marker_hits: int
    synchronized_ranks: int
    expected_world_size: int
    synchrony_ratio: float
    peak_gap_bytes: int
    peak_gap_ratio: float | None
    robust_zscore: float


@dataclass(frozen=True)
class CollectiveAttributionResult:
    rank: int
    interval_start_ns: int
    interval_end_ns: int
    classification: str
    confidence: float
    reason_codes: list[str]
    evidence: CollectiveAttributionEvidence
    phase_attribution: PhaseAttribution | None


def thresholds_of(preset: str, overrides: Mapping[str, Any] | None) -> Thresholds:
    if preset not in _PRESETS:
        raise ValueError(f"Unknown collective_sensitivity {preset!r}. Use low, medium or high.")
    known = [field.name for field in fields(Thresholds)]
    if unknown := sorted(set(overrides or ()).difference(known)):
        raise ValueError(f"Unknown collective_threshold_overrides {unknown}. There are: {known}.")
    return replace(Thresholds(preset, *_PRESETS[preset]), **(overrides or {}))


def collective_spikes(
    events: Sequence[TelemetryEventV4], phases: Phases, limits: Thresholds
) -> list[CollectiveAttributionResult]:
    gaps = {jump: gap for gap in gaps_of(events) for jump in _outliers(gap, limits)}
    results = []
    for moment in simultaneous(gaps, limits.synchrony_window_ns / 1e9):
        ranks = len({gaps[jump].samples[0].rank for jump in moment})
        results += [_result(jump, gaps[jump], ranks, phases, limits) for jump in moment]
    return [result for result in results if result.confidence >= limits.min_confidence]


def _outliers(gap: Gap, limits: Thresholds) -> Iterator[Jump]:
    if len(gap.samples) < limits.min_samples_per_rank or not np.ptp(gap.bytes):
        return
    least = max(limits.min_gap_bytes, limits.min_gap_ratio * (gap.total_bytes or 0))
    recording, near_s = gap.recording(), limits.marker_window_ns / 1e9
    for ledger in ledgers_of(recording):
        for usage in (usage for usage in ledger.usages if usage.rest):
            jumps = jumps_of(
                recording, ledger, usage, near_s=near_s, least_bytes=least, by_sample=True
            )
            yield from (j for j in jumps if _top(j, gap)[1] >= limits.robust_zscore_threshold)


def _top(jump: Jump, gap: Gap) -> tuple[int, float]:
    """The index of the jump's highest sample, and its robust z-score."""
    heights = gap.bytes - np.median(gap.bytes)
    inside = (gap.times_s >= jump.time_s) & (gap.times_s <= jump.end_s)
    top = int(np.where(inside, heights, -np.inf).argmax())
    return top, float(heights[top] / (_MAD_SCALE * np.median(abs(heights)) or heights.std(ddof=1)))


def _result(
    jump: Jump, gap: Gap, ranks: int, phases: Phases, limits: Thresholds
) -> CollectiveAttributionResult:
    index, zscore = _top(jump, gap)
    top, gap_bytes = gap.samples[index], int(gap.bytes[index])
    synchrony = synchrony_of(ranks, top.world_size)
    is_synchronous = ranks > 1 and synchrony >= limits.min_synchrony_ratio
    score = confidence(
        near_a_call=bool(jump.calls), synchrony=synchrony if is_synchronous else None
    )
    reasons = {
        "allocator_device_divergence": True,
        "cross_rank_synchrony": is_synchronous,
        "gap_spike_statistical_outlier": True,
        "marker_collective_token": jump.calls,
        "marker_spike_overlap": jump.calls,
        "single_rank_only": top.world_size == 1,
        "weak_marker_signal": not jump.calls,
    }
    start_ns, end_ns = (gap.started_ns + round(s * 1e9) for s in (jump.time_s, jump.end_s))
    return CollectiveAttributionResult(
        rank=top.rank,
        interval_start_ns=max(start_ns - limits.interval_padding_ns, 0),
        interval_end_ns=end_ns + limits.interval_padding_ns,
        classification=f"collective_{grade(score)}",
        confidence=score,
        reason_codes=[reason for reason, applies in reasons.items() if applies],
        evidence=CollectiveAttributionEvidence(
            marker_hits=len(jump.calls),
            synchronized_ranks=ranks,
            expected_world_size=top.world_size,
            synchrony_ratio=round(synchrony, 4),
            peak_gap_bytes=gap_bytes,
            peak_gap_ratio=round(gap_bytes / gap.total_bytes, 4) if gap.total_bytes else None,
            robust_zscore=round(zscore, 4),
        ),
        phase_attribution=phases.of(top),
    )
