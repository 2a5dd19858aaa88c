"""Find growth by the sample and not by the second, for another tool's short series."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from stormlog._base.text import duration, size
from stormlog._model import series_names
from stormlog._model.growth import LEAST_BYTES, Growth, find_growth
from stormlog._model.recording import Recording
from stormlog._model.records import Finding, Severity

LEAST_LEAK_SAMPLES, LEAST_DRIFT_SAMPLES = 10, 5
LEAK_ADVICE = "Run the job under `stormlog run`, which names what holds the memory, and the line."

_FEWEST_POINTS, _MOST_POINTS = 10, 120


def growth_by_sample(times_s: ArrayLike, levels: ArrayLike, least: float) -> Growth | None:
    """A steady rise of at least `least` that lasts until about the last sample."""
    times_s, levels = np.asarray(times_s, float), np.asarray(levels, float)
    count = len(levels)
    if count < LEAST_DRIFT_SAMPLES:
        return None
    if count < _FEWEST_POINTS:
        places = np.linspace(0, count - 1, 4 * (count - 1) + 1)
        lows = np.interp(places, range(count), levels)
    else:
        places = np.linspace(0, count, min(count, _MOST_POINTS), endpoint=False).round()
        lows = np.minimum.reduceat(levels, places.astype(int))
    found = find_growth(
        places.tolist(), lows.tolist(), least_s=max(count / 8, 4), least_bytes=max(least, 1e-9)
    )
    if found is None:
        return None
    start_s, end_s = np.interp([found.start_s, found.end_s], range(count), times_s).tolist()
    if end_s <= start_s:
        return None
    return Growth(start_s=start_s, end_s=end_s, start_bytes=found.start_bytes, bytes=found.bytes)


def severity_by_sample(growth: Growth, least_high_bytes: float = 4 * LEAST_BYTES) -> Severity:
    return "high" if growth.bytes >= max(0.25 * growth.start_bytes, least_high_bytes) else "medium"


def leaks_by_sample(recording: Recording) -> Iterator[Finding]:
    for name in (series_names.RSS, series_names.ALLOCATED):
        for timeline in recording.timelines(name):
            growth = growth_by_sample(timeline.times_s, timeline.values, LEAST_BYTES)
            samples, device = len(timeline.values), timeline.series.device
            if growth and samples >= LEAST_LEAK_SAMPLES:
                yield Finding(
                    kind="leak",
                    severity=severity_by_sample(growth),
                    title=f"Leak of {size(growth.bytes_per_s)} a second on {device},"
                    f" {size(growth.bytes)} in all",
                    cause="unknown",
                    why=f"it rose steadily to the end, but {duration(growth.duration_s)} is too"
                    " short to rule out warm-up",
                    advice=LEAK_ADVICE,
                    process=timeline.process,
                    device=device,
                    bytes=int(growth.bytes),
                    evidence={"bytes_per_s": round(growth.bytes_per_s, 1), "samples": samples},
                )
