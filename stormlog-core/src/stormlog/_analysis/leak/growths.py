"""Find the growths in a process's timelines that start-up and single steps do not explain."""

import math
from collections.abc import Iterator

import numpy as np

from stormlog._analysis.compilation.compilations import active_until_s, warm_up_compilations
from stormlog._analysis.leak.trend import (
    growth_of,
    growth_of_slow_steps,
    is_kept,
    is_one_steps,
    is_the_first_steps,
    rise_of,
)
from stormlog._base.text import MIB
from stormlog._model import series_names
from stormlog._model.growth import LEAST_FAINT_S, WARM_UP_STEPS, Growth
from stormlog._model.observations import Search
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST, Process

UNFINISHED = ("running", "incomplete")

_LEAST_S = 2.5
# When the job died, even a short last climb is worth telling.
_LEAST_BEFORE_DEATH_S = 1.0
_LONGEST_START_S = 30.0
_LEAST_AFTERMATH_S = 0.5
# Of the steps since a growth began.
_LATER_STEPS, _LEAST_LATER_STEPS = 0.4, 8
# A process's series on the host, best first. RSS serves only where the system tells no more.
_ON_HOST = (series_names.ANONYMOUS, series_names.HEAP_USED, series_names.PRIVATE)


def plain_growth(
    recording: Recording, process: Process, timeline: Timeline, died: bool
) -> tuple[Growth | None, bool]:
    """That which the timeline shows by itself, and whether it ended in the job's death."""
    end_s, excused = active_until_s(recording, process), warm_ups(recording, process)
    least_s = _LEAST_BEFORE_DEATH_S if died else _LEAST_S
    growth = growth_of(timeline, end_s=end_s, warm_ups=excused, least_s=least_s)
    progress = _progress(recording, process)
    earlier = _until_the_last_step(timeline, _last_step_s(progress), end_s, excused)
    # A small last climb, as when the job saves, must not hide it.
    if earlier and (not growth or earlier.bytes > 2 * growth.bytes):
        growth, died = earlier, False
    steps = recording.timeline(series_names.STEPS, process=process)
    is_harmless = growth and (
        is_one_steps(timeline, growth, steps, end_s)
        or is_the_first_steps(timeline, growth, steps)
        or _was_outlasted(timeline, growth, progress)
        or _may_be_start_up(recording, process, growth)
    )
    return None if is_harmless else growth, died


def weak_growths(
    recording: Recording, process: Process, timeline: Timeline, status: str | None
) -> Iterator[Growth]:
    """Of a few slow steps, and a faint one in a brief look at a job that goes on."""
    if not recording.events(Search, process=process):
        return
    steps = recording.timeline(series_names.STEPS, process=process)
    if slow := growth_of_slow_steps(timeline, steps):
        yield slow
    if status in UNFINISHED:
        end_s, excused = recording.duration_s, warm_ups(recording, process)
        faint = growth_of(
            timeline, end_s=end_s, warm_ups=excused, least_s=LEAST_FAINT_S, may_be_faint=True
        )
        if faint and not is_one_steps(timeline, faint, steps, end_s):
            yield faint


def _progress(recording: Recording, process: Process) -> Timeline | None:
    """A loop that counts no steps may count its calls of the framework."""
    names = series_names.STEPS, series_names.FRAMEWORK_CALLS
    return next(filter(None, (_many(name, recording, process) for name in names)), None)


def _last_step_s(progress: Timeline | None) -> float:
    if progress is None:
        return math.inf
    return float(progress.times_s[progress.values.searchsorted(progress.last)])


def _was_outlasted(timeline: Timeline, growth: Growth, progress: Timeline | None) -> bool:
    """Once a cache is full the steps get quicker, so its plateau may be brief by the clock."""
    later = _LATER_STEPS * (progress.last - (progress.at(growth.start_s) or 0)) if progress else 0
    if not progress or later < _LEAST_LATER_STEPS:
        return False
    since_s = float(progress.times_s[progress.values.searchsorted(progress.last - later)])
    rise = rise_of(timeline, since_s, growth.end_s) if since_s < growth.end_s else 0
    return rise < _LATER_STEPS / 4 * growth.bytes


def _until_the_last_step(
    timeline: Timeline, last_s: float, end_s: float, excused: list[tuple[float, float]]
) -> Growth | None:
    """What stops growing with the steps has not levelled off, however long the job goes on."""
    if last_s > end_s - _LEAST_AFTERMATH_S:
        return None
    growth = growth_of(timeline, end_s=last_s, warm_ups=excused, least_s=_LEAST_S)
    return growth if growth and is_kept(timeline, growth, last_s, end_s) else None


def _many(name: str, recording: Recording, process: Process) -> Timeline | None:
    count = recording.timeline(name, process=process)
    return count if count and count.last >= 4 * WARM_UP_STEPS else None


def timelines_to_judge(recording: Recording, process: Process) -> Iterator[list[Timeline]]:
    """For each device, the timelines in which a leak would show."""
    host = [t for name in _ON_HOST for t in recording.timelines(name, device=HOST, process=process)]
    yield host or recording.timelines(series_names.RSS, process=process)
    # The driver's figure includes the allocator's cache, so it is the second choice.
    accelerators = recording.timelines(series_names.ALLOCATED, process=process)
    for timeline in accelerators or recording.timelines(series_names.DRIVER, process=process):
        if timeline.series.device != HOST:
            yield [timeline]


def warm_ups(recording: Recording, process: Process) -> list[tuple[float, float]]:
    """The spans of the process's imports, first compilations and first steps."""
    spans = [
        (event.time_s - (event.duration_s or 0), event.time_s)
        for event in warm_up_compilations(recording, process)
    ]
    if modules := recording.timeline(series_names.MODULES, process=process):
        # Before its first reading, the recorder itself was being imported.
        spans.append((0.0, modules.times_s[0]))
        # Modules that come and go, as with an import that fails at every step, are no start-up.
        for index in sorted(np.unique(modules.values, return_index=True)[1].tolist())[1:]:
            if modules.values[index] > modules.values[index - 1]:
                spans.append((modules.times_s[index] - 0.2, modules.times_s[index]))
    if steps := _many(series_names.STEPS, recording, process):
        spans.append((0.0, steps.times_s[steps.values.searchsorted(WARM_UP_STEPS)]))
    return spans


def _may_be_start_up(recording: Recording, process: Process, growth: Growth) -> bool:
    rss = recording.timeline(series_names.RSS, process=process)
    if rss is None or recording.timeline(series_names.MODULES, process=process):
        return False
    early = growth.end_s - rss.times_s[0] < _LONGEST_START_S
    # A tool that the job calls, such as a compiler, grows until it is done.
    if early and process.role == "child" and rss.times_s[-1] < recording.duration_s - 1:
        return True
    # From outside, imports show only in the libraries that they map.
    first, last = rss.at(growth.start_s), rss.at(growth.end_s)
    return bool(early and first and last and last - first > 1.3 * growth.bytes + 16 * MIB)
