"""Analyse the results of TensorFlow's profiler and tracker."""

from typing import Any

import numpy as np

from stormlog._profilers.analysis.gaps import GapFinding
from stormlog._profilers.analysis.series import SeriesAnalyzer

__all__ = ["GapFinding", "MemoryAnalyzer"]


class MemoryAnalyzer(SeriesAnalyzer):
    """Analyses TensorFlow results, whose memory is in MB, and events. Efficiency is 0 to 10."""

    _FRAMEWORK, _UNIT, _BEST = "tensorflow", 2**20, 10.0
    _LEAK, _CYCLE = "monotonic_increase", "periodic_pattern"
    _USE_AND_RESERVE = "gpu_memory_mb", "gpu_memory_reserved_mb"

    def detect_memory_leaks(self, tracking_results: Any) -> list[dict[str, Any]]:
        """Steady growth by more than `sensitivity`, spikes, and a late rise that is never freed.

        Takes any object with `memory_usage` and `timestamps`, of ten samples or more.
        """
        leaks = super().detect_memory_leaks(tracking_results)
        levels_mb = np.array(self._series(tracking_results)[1]) / self._UNIT
        if len(levels_mb) < self._LEAST_SAMPLES:
            return []
        height = max(3 * levels_mb.std(), self.sensitivity * levels_mb.mean())
        if spikes := levels_mb[levels_mb > levels_mb.mean() + height].tolist():
            words = f"Memory spiked to as much as {max(spikes):,.1f} MB"
            leaks.append(_leak("memory_spikes", words, spike_values=spikes))
        # The first fifth is warm-up.
        fifth = len(levels_mb) // 5
        settled = float(np.median(levels_mb[fifth : 2 * fifth]))
        if (final := float(levels_mb[-fifth:].min())) > 1.5 * settled > 0:
            words = f"Memory rose from {settled:,.1f} MB after warm-up to {final:,.1f} MB"
            leaks.append(_leak("insufficient_cleanup", words, initial_avg=settled, final_avg=final))
        return leaks


def _leak(kind: str, description: str, **figures: Any) -> dict[str, Any]:
    return {"type": kind, "severity": "medium", "description": description, **figures}
