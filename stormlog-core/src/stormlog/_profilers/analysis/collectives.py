"""Judge whether a spike outside the allocator is a collective's, from its timing on each rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from stormlog._analysis.ranks.attribution import (
    COLLECTIVE_NAME,
    LEAST_JUMP_BYTES,
    LEAST_SYNCHRONY,
    confidence,
    grade,
    synchrony_of,
)
from stormlog._analysis.timelines.levels import stretches
from stormlog._base.text import MIB
from stormlog._profilers.analysis.attribution import PhaseAttribution, Phases
from stormlog._profilers.analysis.gaps import Gap, gaps_of
from stormlog._profilers.formats.events import TelemetryEventV4

_MS = 10**6
# The standard deviation of a normal distribution, in median absolute deviations.
_MAD_SCALE = 1.4826


@dataclass(frozen=True)
class CollectiveAttributionConfig:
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


_PRESETS: dict[str, tuple[Any, ...]] = {
    "low": (8, 256 * MIB, 0.06, 3.0, 120 * _MS, 100 * _MS, 100 * _MS, 0.6, 0.7),
    "medium": (
        6,
        LEAST_JUMP_BYTES,
        0.04,
        2.5,
        150 * _MS,
        120 * _MS,
        120 * _MS,
        LEAST_SYNCHRONY,
        0.5,
    ),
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


@dataclass(frozen=True)
class _Spike:
    start_ns: int
    end_ns: int
    top: TelemetryEventV4
    gap_bytes: int
    zscore: float


def collective_config(
    preset: str, overrides: Mapping[str, Any] | None
) -> CollectiveAttributionConfig:
    if preset not in _PRESETS:
        raise ValueError(
            f"Unknown collective attribution preset: {preset!r}. Use low, medium or high."
        )
    known = [field.name for field in fields(CollectiveAttributionConfig)]
    if unknown := set(overrides or ()).difference(known):
        raise ValueError(
            f"Unknown collective attribution overrides: {sorted(unknown)}. There are: {known}."
        )
    return replace(CollectiveAttributionConfig(preset, *_PRESETS[preset]), **(overrides or {}))


def collective_spikes(
    events: list[TelemetryEventV4], phases: Phases, config: CollectiveAttributionConfig
) -> list[CollectiveAttributionResult]:
    spikes = [spike for gap in gaps_of(events) for spike in _spikes(gap, config)]
    markers = [event for event in events if COLLECTIVE_NAME.search(_words(event))] if spikes else []
    results = (_judged(spike, spikes, markers, phases, config) for spike in spikes)
    likely = [result for result in results if result.confidence >= config.min_confidence]
    return sorted(likely, key=lambda result: (result.interval_start_ns, result.rank))


def _words(event: TelemetryEventV4) -> str:
    return f"{event.event_type} {event.context} {list(event.metadata.values())}"


def _spikes(gap: Gap, config: CollectiveAttributionConfig) -> Iterator[_Spike]:
    if len(gap.samples) < config.min_samples_per_rank or not np.ptp(gap.bytes):
        return
    heights = gap.bytes - np.median(gap.bytes)
    scores = heights / (_MAD_SCALE * np.median(abs(heights)) or gap.bytes.std(ddof=1))
    least = max(config.min_gap_bytes, config.min_gap_ratio * (gap.total_bytes or 0))
    # The context alone can be a large gap, so it is the rise that has to be large.
    high = (scores >= config.robust_zscore_threshold) & (heights >= least)
    for first, after in stretches(high):
        top = first + int(heights[first:after].argmax())
        start_ns, end_ns = gap.samples[first].timestamp_ns, gap.samples[after - 1].timestamp_ns
        yield _Spike(start_ns, end_ns, gap.samples[top], int(gap.bytes[top]), float(scores[top]))


def _judged(
    spike: _Spike,
    spikes: list[_Spike],
    markers: list[TelemetryEventV4],
    phases: Phases,
    config: CollectiveAttributionConfig,
) -> CollectiveAttributionResult:
    def is_near(start_ns: int, end_ns: int, window_ns: int) -> bool:
        return start_ns - window_ns <= spike.end_ns and spike.start_ns <= end_ns + window_ns

    top, phase = spike.top, phases.of(spike.top)
    hits = sum(
        is_near(marker.timestamp_ns, marker.timestamp_ns, config.marker_window_ns)
        for marker in markers
        if marker.rank == top.rank
    )
    # A long phase that is named for a collective has both its events far from the spike.
    hits = hits or int(bool(phase and COLLECTIVE_NAME.search(str(phase.phase_paths))))
    ranks = {
        s.top.rank for s in spikes if is_near(s.start_ns, s.end_ns, config.synchrony_window_ns)
    }
    synchrony = synchrony_of(len(ranks), top.world_size)
    is_synchronous = len(ranks) > 1 and synchrony >= config.min_synchrony_ratio
    score = confidence(near_a_call=bool(hits), synchrony=synchrony if is_synchronous else None)
    reasons = ["allocator_device_divergence", "gap_spike_statistical_outlier"]
    reasons += (
        ["marker_collective_token", "marker_spike_overlap"] if hits else ["weak_marker_signal"]
    )
    reasons += ["cross_rank_synchrony"] if is_synchronous else []
    reasons += ["single_rank_only"] if top.world_size == 1 else []
    total = top.device_total_bytes
    evidence = CollectiveAttributionEvidence(
        marker_hits=hits,
        synchronized_ranks=len(ranks),
        expected_world_size=top.world_size,
        synchrony_ratio=round(synchrony, 4),
        peak_gap_bytes=spike.gap_bytes,
        peak_gap_ratio=round(spike.gap_bytes / total, 4) if total else None,
        robust_zscore=round(spike.zscore, 4),
    )
    return CollectiveAttributionResult(
        rank=top.rank,
        interval_start_ns=max(spike.start_ns - config.interval_padding_ns, 0),
        interval_end_ns=spike.end_ns + config.interval_padding_ns,
        classification=f"collective_{grade(score)}",
        confidence=score,
        reason_codes=sorted(reasons),
        evidence=evidence,
        phase_attribution=phase,
    )
