"""The built-in `leak` analyzer."""

from collections.abc import Iterator

from stormlog import _series
from stormlog._analysis.compilations import active_until_s, warm_up_compilations
from stormlog._analysis.status import ending_of
from stormlog._analysis.trend import growth_of
from stormlog._growth import Growth
from stormlog._hookspecs import hookimpl
from stormlog._records import HOST, Finding, Process, Severity
from stormlog._storage.recording import Recording, Timeline
from stormlog._text import MIB, size

_LEAST_S = 2.5
# When the job died, even a short last climb is worth telling.
_LEAST_BEFORE_DEATH_S = 1.0
_LONGEST_START_S = 30.0
# A process's series on the host, best first. RSS serves only where the system tells no more.
_ON_HOST = (_series.ANONYMOUS, _series.HEAP_USED, _series.PRIVATE)


@hookimpl
def stormlog_analyze(recording: Recording) -> Iterator[Finding]:
    died = ending_of(recording).status in ("oom", "killed")
    for process in recording.processes:
        end_s, warm_ups = active_until_s(recording, process), _warm_ups(recording, process)
        least_s = _LEAST_BEFORE_DEATH_S if died else _LEAST_S
        for candidates in _candidates(recording, process):
            for timeline in candidates:
                growth = growth_of(timeline, end_s=end_s, warm_ups=warm_ups, least_s=least_s)
                if growth and not _may_be_start_up(recording, process, growth):
                    yield _finding(recording, process, timeline, growth, died)
                    break


def _candidates(recording: Recording, process: Process) -> Iterator[list[Timeline]]:
    """For each device, the timelines in which a leak would show."""
    host = [t for name in _ON_HOST for t in recording.timelines(name, device=HOST, process=process)]
    yield host or recording.timelines(_series.RSS, process=process)
    # The driver's figure includes the allocator's cache, so it is the second choice.
    accelerators = recording.timelines(_series.ALLOCATED, process=process)
    for timeline in accelerators or recording.timelines(_series.DRIVER, process=process):
        if timeline.series.device != HOST:
            yield [timeline]


def _warm_ups(recording: Recording, process: Process) -> list[tuple[float, float]]:
    """The spans in which the process imported modules or compiled something for the first time."""
    spans = [
        (event.time_s - (event.duration_s or 0), event.time_s)
        for event in warm_up_compilations(recording, process)
    ]
    if modules := recording.timeline(_series.MODULES, process=process):
        for index in (modules.values[1:] > modules.values[:-1]).nonzero()[0].tolist():
            spans.append((modules.times_s[index + 1] - 0.2, modules.times_s[index + 1]))
    return spans


def _may_be_start_up(recording: Recording, process: Process, growth: Growth) -> bool:
    """From outside, imports show only in the libraries that they map."""
    rss = recording.timeline(_series.RSS, process=process)
    if rss is None or recording.timeline(_series.MODULES, process=process):
        return False
    first, last = rss.at(growth.start_s), rss.at(growth.end_s)
    early = growth.end_s - rss.times_s[0] < _LONGEST_START_S
    return bool(early and first and last and last - first > 1.3 * growth.bytes + 16 * MIB)


def _finding(
    recording: Recording, process: Process, timeline: Timeline, growth: Growth, died: bool
) -> Finding:
    steps = recording.timeline(_series.STEPS, process=process)
    count = steps and (steps.at(growth.end_s) or 0) - (steps.at(growth.start_s) or 0)
    per_step = growth.bytes / count if count and count >= 4 else None
    device = timeline.series.device
    return Finding(
        kind="leak",
        severity=_severity(growth, timeline, died),
        title=f"Leak of {_rate(growth, per_step)} on {device}, {size(growth.bytes)} in all",
        cause="unknown",
        advice="Look for a list, dict or running total that gains something at every step.",
        process=process,
        device=device,
        bytes=int(growth.bytes),
        evidence={
            "series": timeline.series.name,
            "bytes_per_s": round(growth.bytes_per_s, 1),
            "bytes_per_step": per_step and round(per_step, 1),
            "start_s": round(growth.start_s, 1),
            "end_s": round(growth.end_s, 1),
            "start_bytes": int(growth.start_bytes),
        },
    )


def _rate(growth: Growth, per_step: float | None) -> str:
    if per_step:
        return f"{size(per_step)} a step"
    if growth.bytes_per_s >= MIB:
        return f"{size(growth.bytes_per_s)} a second"
    return f"{size(growth.bytes_per_s * 3600)} an hour"


def _severity(growth: Growth, timeline: Timeline, died: bool) -> Severity:
    share = growth.bytes / max(growth.start_bytes, 1)
    if died and share >= 0.05:
        return "high"
    # A short climb at the end of a long run that survived it is most likely a last evaluation.
    if growth.duration_s < 0.1 * (growth.end_s - timeline.times_s[0]) and growth.duration_s < 600:
        return "low"
    if share >= 0.25 and growth.bytes >= 128 * MIB:
        return "high"
    matters = share >= 0.05 or growth.bytes >= 256 * MIB or growth.bytes_per_s >= MIB
    return "medium" if matters else "low"
