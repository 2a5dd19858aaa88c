"""Put the hosts of one job on one clock."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from stormlog._model import series_names
from stormlog._model.events import Joined
from stormlog._storage.read.part import Part
from stormlog._storage.read.sample_rows import Floats

# Ranks in step are this close, as samples show them. A smaller skew is left as it is.
_LEAST_SKEW_S = 2.0
_LEAST_STEPS = 4


def starts_unix_s(parts: Sequence[Part]) -> tuple[list[float], dict[str, float]]:
    """When each part began by the first host's clock, and how far ahead other clocks were."""
    starts = _by_own_clocks(parts)
    ahead_s: dict[str, float] = defaultdict(float)
    if len({part.manifest.host for part in parts}) > 1:
        for measure in (_by_the_disk, _by_meeting, _by_steps):
            for host, offset_s in measure(parts, starts).items():
                ahead_s[host] += offset_s if abs(offset_s) >= _LEAST_SKEW_S else 0.0
            starts = [
                start - ahead_s[part.manifest.host]
                for part, start in zip(parts, _by_own_clocks(parts), strict=True)
            ]
    return starts, {host: round(s, 1) for host, s in ahead_s.items() if abs(s) >= _LEAST_SKEW_S}


def _by_own_clocks(parts: Sequence[Part]) -> list[float]:
    """Each boot's first writer sets the wall clock, so a later jump in it moves nobody."""
    boots: dict[tuple[str, str | None], float] = {}
    starts = []
    for manifest in (part.manifest for part in parts):
        booted = manifest.started_unix_s - manifest.started_monotonic_s
        booted = boots.setdefault((manifest.host, manifest.boot_id), booted)
        starts.append(booted + manifest.started_monotonic_s)
    return starts


def _against_most(readings: dict[str, float]) -> dict[str, float]:
    """The middle host is taken to be right. Of two, that is the first."""
    if not readings:
        return {}
    values = list(readings.values())
    usual = values[0] if len(values) == 2 else sorted(values)[len(values) // 2]
    return {host: value - usual for host, value in readings.items()}


def _by_the_disk(parts: Sequence[Part], starts: list[float]) -> dict[str, float]:
    """A file server dates every host's files by one clock."""
    readings: dict[str, float] = {}
    for manifest in (part.manifest for part in parts):
        if manifest.ahead_of_disk_s is not None:
            readings.setdefault(manifest.host, manifest.ahead_of_disk_s)
    # Of two hosts, the one that agrees with the disk is right.
    return _against_most(dict(sorted(readings.items(), key=lambda pair: abs(pair[1]))))


def _first_ranks(parts: Sequence[Part], starts: list[float]) -> list[tuple[Part, float, Any]]:
    """Each host's first process that a framework made one of a group, the lowest rank first."""
    first = {}
    for part, start in sorted(zip(parts, starts, strict=True), key=lambda pair: pair[1]):
        if part.manifest.host not in first and part.manifest.interval_s <= _LEAST_SKEW_S / 2:
            joined = next((event for event in part.events if event["kind"] == Joined.kind), None)
            if joined and isinstance(joined.get("rank"), int):
                first[part.manifest.host] = part, start, joined
    # A host that came later took part in another attempt, which is not in step with the first.
    attempts = [_attempt(part, joined) for part, _, joined in first.values()]
    usual = max(attempts, key=attempts.count, default=None)
    ranks = [
        found for found, attempt in zip(first.values(), attempts, strict=True) if attempt == usual
    ]
    return sorted(ranks, key=lambda found: found[2]["rank"])


def _attempt(part: Part, joined: Any) -> object:
    place = part.manifest.placement
    return place and place.restart, joined.get("world_size")


def _by_meeting(parts: Sequence[Part], starts: list[float]) -> dict[str, float]:
    ranks = _first_ranks(parts, starts)
    return _against_most(
        {
            part.manifest.host: start + joined["time_s"]
            for part, start, joined in ranks
            if joined.get("together")
        }
    )


def _by_steps(parts: Sequence[Part], starts: list[float]) -> dict[str, float]:
    """Ranks that exchange gradients take each step together."""
    reached: dict[str, tuple[Floats, Floats]] = {}
    for part, start, _ in _first_ranks(parts, starts):
        for declared, times_s, values in part.samples:
            if declared.series.name == series_names.STEPS:
                reached[part.manifest.host] = start + times_s, np.maximum.accumulate(values)
    common = min((steps[-1] for _, steps in reached.values()), default=0)
    if common < _LEAST_STEPS:
        return {}
    chosen = np.linspace(2, common, 32).round()
    moments = {host: times[steps.searchsorted(chosen)] for host, (times, steps) in reached.items()}
    first = next(iter(moments.values()))
    # A lead that changes is a difference in pace, and says nothing of the clocks.
    leads = {host: times - first for host, times in moments.items()}
    return _against_most(
        {
            host: median(lead.tolist())
            for host, lead in leads.items()
            if np.ptp(np.percentile(lead, [10, 90])) < _LEAST_SKEW_S / 2
        }
    )
