"""Patterns in the results of profiled calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from stormlog._analysis.leak.by_sample import LEAK_ADVICE, growth_by_sample
from stormlog._base.text import MIB, counted, duration, size
from stormlog._model.growth import LEAST_BYTES
from stormlog._model.recording import grouped
from stormlog._profilers.analysis.gaps import FRAGMENTED, fragmentation_advice, fragmentation_words

_LEAST_CALLS = 3
_OUTLIER = 3


@dataclass
class MemoryPattern:
    """Something in how calls use memory. Its `severity` is info, warning or critical."""

    pattern_type: str
    description: str
    severity: str
    affected_functions: list[str]
    metrics: dict[str, Any]
    suggestions: list[str]


@dataclass
class PerformanceInsight:
    """Something in how calls compare. Its `impact` is low, medium or high."""

    category: str
    title: str
    description: str
    impact: str
    confidence: float
    data: dict[str, Any]
    recommendations: list[str]


def _by_name(results: Sequence[Any]) -> dict[str, list[Any]]:
    return grouped(results, lambda result: result.function_name)


def patterns_in(results: Sequence[Any], framework: str) -> Iterator[MemoryPattern]:
    for name, calls in _by_name(results).items():
        kept = [call.memory_diff() for call in calls]
        # The first call may set things up. What each later one keeps has to stay, too.
        levels = [call.memory_after.allocated_memory for call in calls]
        rising = sum(change > 0 for change in kept) / len(kept)
        if (
            len(calls) >= _LEAST_CALLS
            and rising >= 0.7
            and min(sum(kept[1:]), levels[-1] - levels[0]) >= MIB
        ):
            metrics = {
                "total_memory_growth": sum(kept),
                "average_growth_per_call": sum(kept) / len(kept),
                "positive_growth_ratio": rising,
                "call_count": len(calls),
            }
            words = f"{name} kept {size(sum(kept))} over {counted(len(calls), 'call')}"
            severity = "critical" if sum(kept) >= 1024 * MIB else "warning"
            yield MemoryPattern("memory_leak", words, severity, [name], metrics, [LEAK_ADVICE])
    yield from _spikes(results)
    yield from _fragmentation(results, framework)


def _spikes(results: Sequence[Any]) -> Iterator[MemoryPattern]:
    if len(results) < _LEAST_CALLS:
        return
    usual = median(result.memory_allocated for result in results)
    least = max(_OUTLIER * usual, 4 * LEAST_BYTES)
    if spikes := [result for result in results if result.memory_allocated > least]:
        most = max(result.memory_allocated for result in spikes)
        yield MemoryPattern(
            "memory_spikes",
            f"{counted(len(spikes), 'call')} allocated up to {size(most)}, against {size(usual)}",
            "warning",
            list(_by_name(spikes)),
            {
                "spike_count": len(spikes),
                "spike_threshold": least,
                "max_allocation": most,
                "median_allocation": usual,
            },
            ["These calls set the peak. Work on smaller pieces in them, or checkpoint."],
        )


def _fragmentation(results: Sequence[Any], framework: str) -> Iterator[MemoryPattern]:
    ratios = [
        (result, result.memory_after.inactive_memory / result.memory_after.reserved_memory)
        for result in results
        if result.memory_after.reserved_memory >= LEAST_BYTES
    ]
    if ratios and (mean := sum(ratio for _, ratio in ratios) / len(ratios)) >= FRAGMENTED:
        yield MemoryPattern(
            "fragmentation",
            fragmentation_words(mean),
            "warning",
            list(_by_name([result for result, ratio in ratios if ratio >= FRAGMENTED])),
            {"average_fragmentation": mean, "max_fragmentation": max(r for _, r in ratios)},
            [fragmentation_advice(framework)],
        )


def correlation(first: Sequence[float], second: Sequence[float]) -> float | None:
    if len(first) < _LEAST_CALLS or not (np.ptp(first) and np.ptp(second)):
        return None
    return float(np.corrcoef(first, second)[0, 1])


def insights_in(results: Sequence[Any]) -> Iterator[PerformanceInsight]:
    calls = _by_name(results)
    for category, title, field, spelled in (
        ("execution_time", "Slow Functions", "execution_time", duration),
        ("memory_usage", "Memory-Intensive Functions", "memory_allocated", size),
    ):
        totals = {name: sum(getattr(call, field) for call in own) for name, own in calls.items()}
        top = max(totals, key=totals.__getitem__, default="")
        if len(totals) > 1 and totals[top] > sum(totals.values()) / 2:
            share = totals[top] / sum(totals.values())
            words = f"{top} accounts for {spelled(totals[top])}, {share:.0%} of all profiled calls"
            data = {"function": top, "totals": totals}
            yield PerformanceInsight(
                category, title, words, "medium", share, data, [f"Begin with {top}."]
            )

    times_s = [result.execution_time for result in results]
    related = correlation(times_s, [result.memory_allocated for result in results])
    if related and related > 0.7:
        yield PerformanceInsight(
            "correlation",
            "Time-Memory Correlation",
            f"Calls that allocate more take longer (correlation {related:.2f})",
            "medium",
            related,
            {"correlation_coefficient": related, "interpretation": "positive"},
            ["Smaller inputs to the largest calls would save both time and memory."],
        )

    ends = sorted((r.memory_after.timestamp, r.memory_after.allocated_memory) for r in results)
    moments_s, levels = [end[0] for end in ends], [end[1] for end in ends]
    if growth := growth_by_sample(moments_s, levels, LEAST_BYTES):
        yield PerformanceInsight(
            "temporal",
            "Memory Growth Trend",
            f"Memory rose steadily from call to call, by {size(growth.bytes)} in all",
            "high",
            max(correlation(moments_s, levels) or 0.0, 0.0),
            {"growth_rate": growth.bytes_per_s, "time_span": growth.duration_s},
            [LEAK_ADVICE],
        )
