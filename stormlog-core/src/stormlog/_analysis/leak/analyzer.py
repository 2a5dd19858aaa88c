"""The built-in `leak` analyzer."""

from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from stormlog._analysis.advice import Advisor
from stormlog._analysis.compilation.compilations import active_until_s
from stormlog._analysis.leak.causes import explain
from stormlog._analysis.leak.explanations import Explanation
from stormlog._analysis.leak.growths import (
    plain_growth,
    timelines_to_judge,
    weak_growths,
)
from stormlog._analysis.leak.holders import as_loading
from stormlog._analysis.leak.severity import severity_of
from stormlog._analysis.leak.trend import between_passes, values_during
from stormlog._analysis.status import ending_of
from stormlog._analysis.timelines.hardware import hardware_of
from stormlog._base.text import MIB, size
from stormlog._model import series_names
from stormlog._model.events import DeviceSeen
from stormlog._model.growth import STEPS_OF_A_TREND, WARM_UP_STEPS, Growth
from stormlog._model.observations import Forecast, Gathering, key_value_caches
from stormlog._model.peak import PeakTraced
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST, Finding, Process
from stormlog._process.host.pages import LARGE_BYTES

_DEATHS = ("oom", "killed")
_AFTER_LOADING_S = 1.0
_LONGEST_FILL_S, _MOSTLY = 30.0, 0.8


def findings_in(recording: Recording) -> list[Finding]:
    status = ending_of(recording).status
    return _one_per_pool(f for p in recording.processes for f in _leaks(recording, p, status))


def _leaks(recording: Recording, process: Process, status: str | None) -> Iterator[Finding]:
    passes = recording.timeline(series_names.PASS_AGE, process=process)
    for candidates in timelines_to_judge(recording, process):
        for timeline in (between_passes(candidate, passes) for candidate in candidates):
            growth, died = plain_growth(recording, process, timeline, status in _DEATHS)
            found = explain(recording, process, timeline, growth) if growth else []
            # A heap may creep for a while too, so these count only if something holds them.
            for weak in weak_growths(recording, process, timeline, status):
                is_told = growth and growth.bytes >= weak.bytes and found[0].is_held
                if not is_told and (held := explain(recording, process, timeline, weak))[0].is_held:
                    growth, found, died = weak, held, status in _DEATHS
            # That series is read rarely, and any other growth would have shown in a better one.
            is_rare = timeline.series.name == series_names.PRIVATE
            if growth and (not is_rare or _is_copied_bit_by_bit(timeline, growth, found[0])):
                yield from _findings(recording, process, timeline, growth, found, died)
                break


def _is_copied_bit_by_bit(private: Timeline, growth: Growth, found: Explanation) -> bool:
    """Between two readings a step looks like a slope, as when another worker lets go of pages."""
    first, last = private.times_s.searchsorted([growth.start_s, growth.end_s])
    largest = np.diff(private.values[max(first - 1, 0) : last + 1]).max(initial=0)
    return found.cause == "copy_on_write" and largest < _MOSTLY * growth.bytes


def _findings(
    recording: Recording,
    process: Process,
    timeline: Timeline,
    growth: Growth,
    found: list[Explanation],
    died: bool,
) -> Iterator[Finding]:
    gains = [one.gain for one in found if one.gain]
    if not gains and _is_a_few_arrays(recording, timeline, growth):
        return
    gained, caches = sum(gain.bytes for gain in gains), key_value_caches(gains)
    for one in found:
        # It ends with its sequence, so it matters only if that did not fit.
        if one.gain in caches and not died:
            continue
        # Several holders divide the growth as they divided what was gained.
        share = one.gain.bytes / gained if one.gain and len(found) > 1 else 1.0
        part = attrs.evolve(growth, bytes=growth.bytes * share)
        if not (gathering := _loading(recording, process, growth, one)):
            yield _finding(recording, process, timeline, part, one, died)
            continue
        finding = _finding(recording, process, timeline, part, as_loading(one, gathering), died)
        title = f"Data being loaded on {finding.device}, {size(part.bytes)} in all"
        yield attrs.evolve(
            finding, kind="loading", severity="high" if died else "info", title=title
        )


def _loading(
    recording: Recording, process: Process, growth: Growth, found: Explanation
) -> Gathering | None:
    """A loop gathers it for later code, and either reads it in or was seen to come to its end."""
    gathering = found.gain.gathering if found.gain and found.cause == "container" else None
    steps = recording.timeline(series_names.STEPS, process=process)
    if not gathering or (steps and _steps_during(steps, growth) > WARM_UP_STEPS):
        return None
    has_ended = active_until_s(recording, process) > growth.end_s + _AFTER_LOADING_S
    return gathering if has_ended or gathering.read_by else None


def _steps_during(steps: Timeline, growth: Growth) -> float:
    return (steps.at(growth.end_s) or 0) - (steps.at(growth.start_s) or 0)


def _is_a_few_arrays(recording: Recording, timeline: Timeline, growth: Growth) -> bool:
    """A join takes seconds to fill its arrays, and that looks like a leak that has just begun."""
    events = recording.events(PeakTraced, process=timeline.process)
    traces = [e for e in events if e.device == timeline.series.device == HOST]
    first, last = (
        next((e.largest_blocks_bytes for e in reversed(traces) if e.time_s - e.ago_s <= time_s), 0)
        for time_s in (growth.start_s, growth.end_s + 1)
    )
    is_in_blocks = growth.duration_s < _LONGEST_FILL_S and last - first > _MOSTLY * growth.bytes
    return is_in_blocks and not _is_enlarged_bit_by_bit(recording, timeline, growth)


def _is_enlarged_bit_by_bit(recording: Recording, timeline: Timeline, growth: Growth) -> bool:
    """An array's address space is taken at once, however slowly it is then filled."""
    if not (space := recording.timeline(series_names.WRITABLE, process=timeline.process)):
        return False
    changes = np.diff(values_during(space, growth))
    return bool(changes[abs(changes) < LARGE_BYTES].sum() > _MOSTLY * growth.bytes)


def _finding(
    recording: Recording,
    process: Process,
    timeline: Timeline,
    growth: Growth,
    explanation: Explanation,
    died: bool,
) -> Finding:
    steps = recording.timeline(series_names.STEPS, process=process)
    count = _steps_during(steps, growth) if steps else 0
    per_step = growth.bytes / count if count >= STEPS_OF_A_TREND else None
    device = timeline.series.device
    bounded = not died and _levels_off_in_time(recording, timeline, growth, explanation)
    what = "Bounded growth" if bounded else "Leak"
    evidence: dict[str, Any] = {
        "series": timeline.series.name,
        "bytes_per_s": round(growth.bytes_per_s, 1),
        "bytes_per_step": per_step and round(per_step, 1),
        "start_s": round(growth.start_s, 1),
        "end_s": round(growth.end_s, 1),
        "start_bytes": int(growth.start_bytes),
        **explanation.evidence,
    }
    if explanation.gain:
        evidence["held"] = attrs.asdict(explanation.gain.holder)
    for forecast in recording.events(Forecast, process=process):
        if forecast.device == device:
            fields = ("time_s", "limit", "free_bytes", "full_in_s", "step")
            evidence["forecast"] = {name: getattr(forecast, name) for name in fields}
    return Finding(
        kind="leak",
        severity="low" if bounded else severity_of(recording, growth, timeline, explanation, died),
        title=f"{what} of {_rate(growth, per_step)} on {device}, {size(growth.bytes)} in all",
        cause=explanation.cause,
        why=explanation.why,
        advice=explanation.full_advice(Advisor.of(recording)),
        holder=explanation.holder,
        subject=explanation.subject,
        location=explanation.location,
        library=explanation.library,
        process=process,
        device=device,
        bytes=int(growth.bytes),
        evidence=evidence,
    )


def _most_bytes(recording: Recording, timeline: Timeline, time_s: float) -> float | None:
    """How high it could rise, beside what others held of an accelerator at that time."""
    hardware = next((each for each in hardware_of(recording) if timeline in each.devices), None)
    if hardware is None or hardware.name == HOST:
        name = timeline.series.device
        seen = (event.device for event in recording.events(DeviceSeen) if event.device.name == name)
        return next((one.capacity_bytes for one in seen if one.capacity_bytes), None)
    limits: list[float | None] = [hardware.most_bytes(timeline.series.name)]
    if free := hardware.timeline(series_names.FREE):
        for own in hardware.timelines(series_names.RESERVED, series_names.DRIVER):
            if own.process == timeline.process and (left := free.at(time_s)) is not None:
                limits.append((own.at(time_s) or 0) + left)
    return min(filter(None, limits), default=None)


def _levels_off_in_time(
    recording: Recording, timeline: Timeline, growth: Growth, explanation: Explanation
) -> bool:
    if explanation.most_bytes is None:
        return False
    limit = _most_bytes(recording, timeline, growth.end_s)
    return bool(limit and growth.start_bytes + explanation.most_bytes < limit)


def _rate(growth: Growth, per_step: float | None) -> str:
    if per_step:
        return f"{size(per_step)} a step"
    if growth.bytes_per_s >= MIB:
        return f"{size(growth.bytes_per_s)} a second"
    return f"{size(growth.bytes_per_s * 3600)} an hour"


def _one_per_pool(findings: Iterable[Finding]) -> list[Finding]:
    """Workers that share a fault get one finding, that of the worst."""
    merged: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: -(finding.bytes or 0)):
        process, key = finding.process, id(finding)
        if process and process.role == "child":
            key = hash((process.host, process.rank, finding.device, finding.cause, finding.holder))
        if first := merged.get(key):
            first.evidence["workers"] = first.evidence.get("workers", 1) + 1
            so_far = first.evidence.get("workers_bytes") or first.bytes or 0
            first.evidence["workers_bytes"] = so_far + (finding.bytes or 0)
        else:
            merged[key] = finding
    return list(merged.values())
