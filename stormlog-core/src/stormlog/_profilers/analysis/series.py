"""The base of the analyzers that take a profiler's or a tracker's series of levels."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean, median
from typing import Any

import numpy as np

from stormlog._analysis.leak.by_sample import (
    LEAK_ADVICE,
    LEAST_LEAK_SAMPLES,
    growth_by_sample,
    severity_by_sample,
)
from stormlog._base.text import MIB, counted, duration, size
from stormlog._model.growth import Growth
from stormlog._profilers.analysis.analyzers import EventAnalyzer
from stormlog._profilers.analysis.calls import correlation
from stormlog._profilers.analysis.gaps import FRAGMENTED, fragmentation_advice
from stormlog._profilers.formats.events import AnyEvent

_HEAVY_BYTES, _SLOW_S = 1024 * MIB, 1.0
SCORE_WITH_LEAK = 5.0


class SeriesAnalyzer(EventAnalyzer):
    # The bytes in one unit of a result's `memory_usage`, and the best efficiency.
    _UNIT: int
    _BEST: float
    # The `type` of a leak and of a cycle, and a snapshot's fields for its use and its reserve.
    _LEAK: str
    _CYCLE: str
    _USE_AND_RESERVE: tuple[str, str]
    _LEAST_SAMPLES = LEAST_LEAK_SAMPLES

    def __init__(
        self,
        sensitivity: float = 0.05,
        collective_sensitivity: str = "medium",
        collective_threshold_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(collective_sensitivity, collective_threshold_overrides)
        self.sensitivity = sensitivity

    def _series(self, result: Any) -> tuple[list[float], list[float]]:
        """A result's times, and its bytes at each."""
        usage, times_s = (_listed(result, name) for name in ("memory_usage", "timestamps"))
        pairs = zip(
            times_s if len(times_s) == len(usage) else range(len(usage)), usage, strict=True
        )
        known = [(t, level) for t, level in pairs if level is not None and math.isfinite(level)]
        return [float(t) for t, _ in known], [float(level) * self._UNIT for _, level in known]

    def _growth(self, times_s: list[float], levels: list[float]) -> Growth | None:
        if len(levels) < self._LEAST_SAMPLES:
            return None
        return growth_by_sample(times_s, levels, self.sensitivity * min(levels))

    def detect_memory_leaks(self, tracking_results: Any) -> list[dict[str, Any]]:
        """Steady growth by more than `sensitivity`, a share of the lowest of ten samples or more.

        Takes any object with `memory_usage` and `timestamps`.
        """
        times_s, levels = self._series(tracking_results)
        growth = self._growth(times_s, levels)
        if growth is None:
            return []
        leak = {
            "type": self._LEAK,
            "severity": severity_by_sample(growth, least_high_bytes=0),
            "description": f"Steady rise of {size(growth.bytes)} in {duration(growth.duration_s)}",
            "growth_rate": growth.bytes_per_s / MIB,
            "slope": float(np.polyfit(range(len(levels)), levels, 1)[0]) / self._UNIT,
        }
        return [leak]

    def detect_patterns(self, tracking_results: Any) -> list[dict[str, Any]]:
        """Whether memory goes round in a cycle, and whether it rises in sudden steps."""
        levels = np.array(self._series(tracking_results)[1])
        if len(levels) < self._LEAST_SAMPLES or np.ptp(levels) <= self.sensitivity * levels.min():
            return []
        patterns: list[dict[str, Any]] = []
        # Changes and not levels, or any trend would pass for a cycle.
        changes = np.diff(levels).tolist()
        lags = range(2, min(len(changes) // 2, 200) + 1)
        alike = ((lag, correlation(changes[lag:], changes[:-lag]) or 0.0) for lag in lags)
        cycle = next(((lag, likeness) for lag, likeness in alike if likeness > 0.7), None)
        if cycle and min(changes) < -0.1 * max(changes):
            patterns.append(
                {
                    "type": self._CYCLE,
                    "period_samples": cycle[0],
                    "correlation": cycle[1],
                    "description": f"Memory goes round in a cycle of {cycle[0]} samples",
                }
            )
        least = max(3 * median(map(abs, changes)), self.sensitivity * levels.min())
        if steps := sum(change > least for change in changes):
            words = f"Memory rose in {counted(steps, 'sudden step')}"
            patterns.append({"type": "step_pattern", "step_count": steps, "description": words})
        return patterns

    def analyze_fragmentation(self, profile_result: Any) -> dict[str, Any]:
        """The share of reserved memory that is not in use. `measured` is False if no snapshot
        has a reserve, and then the figures mean nothing."""
        snapshots = _listed(profile_result, "snapshots")
        pairs = ([getattr(one, name, 0) for name in self._USE_AND_RESERVE] for one in snapshots)
        scores = [max(1 - used / reserved, 0.0) for used, reserved in pairs if reserved]
        half = len(scores) // 2
        return {
            "fragmentation_score": fmean(scores or [0.0]),
            "trend": fmean(scores[-half:]) - fmean(scores[:half]) if half else 0.0,
            "max_fragmentation": max(scores, default=0.0),
            "min_fragmentation": min(scores, default=0.0),
            "measured": bool(scores),
        }

    def analyze_efficiency(self, profile_result: Any) -> float:
        """The average use as a share of the peak, halved by a leak. It is 0 with no figures."""
        times_s, levels = self._series(profile_result)
        if any(levels):
            share = fmean(levels) / max(levels)
            return self._BEST * share * (0.5 if self._growth(times_s, levels) else 1.0)
        for unit in ("_mb", "_bytes", ""):
            if peak := getattr(profile_result, f"peak_memory{unit}", 0):
                average: float = getattr(profile_result, f"average_memory{unit}", peak)
                return self._BEST * min(average / peak, 1.0)
        return 0.0

    def correlate_with_performance(self, profile_result: Any) -> dict[str, Any]:
        """Each profiled function's memory and time per call, and how the two go together."""
        functions, advice = {}, []
        for name, profile in (getattr(profile_result, "function_profiles", None) or {}).items():
            calls = profile.get("calls") or 1
            memory = profile.get("total_memory_used", profile.get("total_memory_delta", 0)) / calls
            time_s = profile.get("total_duration", 0) / calls
            is_heavy = memory * self._UNIT > _HEAVY_BYTES
            functions[name] = {
                "avg_memory_per_call": memory,
                "avg_duration_per_call": time_s,
                "efficiency_score": (0.5 if is_heavy else 1.0) * (0.7 if time_s > _SLOW_S else 1.0),
                "total_calls": calls,
            }
            if is_heavy:
                advice.append(f"Function '{name}' keeps {size(memory * self._UNIT)} a call.")
        memories, times_s = (
            [one[key] for one in functions.values()]
            for key in ("avg_memory_per_call", "avg_duration_per_call")
        )
        return {
            "memory_duration_correlation": correlation(memories, times_s) or 0.0,
            "function_efficiency": functions,
            "recommendations": advice,
        }

    def score_optimization(
        self, profile_result: Any, events: Iterable[AnyEvent] | None = None
    ) -> dict[str, Any]:
        """A score out of 10, which is 5 at most with a leak or a critical gap.

        `categories` has only what was measured. If that is nothing, the score is 0.
        """
        categories, actions = {}, {}
        if efficiency := self.analyze_efficiency(profile_result):
            categories["memory_efficiency"] = 10 * efficiency / self._BEST
        if self._growth(*self._series(profile_result)):
            actions["Fix the memory leak"] = LEAK_ADVICE
        sections = {} if events is None else self._sections(events)
        for gap in sections.get("gap_analysis", ()):
            if gap["severity"] == "critical":
                actions[gap["description"]] = gap["remediation"][0]
        ceiling = SCORE_WITH_LEAK if actions else 10.0
        if (fragmentation := self.analyze_fragmentation(profile_result))["measured"]:
            categories["fragmentation"] = 10 * (1 - fragmentation["fragmentation_score"])
            if fragmentation["fragmentation_score"] >= FRAGMENTED:
                actions["Reduce memory fragmentation"] = fragmentation_advice(self._FRAMEWORK)
        performance = self.correlate_with_performance(profile_result)
        if functions := performance["function_efficiency"].values():
            categories["performance"] = 10 * fmean(one["efficiency_score"] for one in functions)
        return {
            "overall_score": min(fmean(categories.values() or [0.0]), ceiling),
            "categories": categories,
            "top_recommendations": [*actions.values(), *performance["recommendations"]],
            "priority_actions": list(actions),
            **sections,
        }


def _listed(result: Any, name: str) -> list[Any]:
    values = getattr(result, name, None)
    return [] if values is None else list(values)
