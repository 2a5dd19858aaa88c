"""Sort a process's compilations into warm-up, and storms that do not end."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import pairwise

import attrs

from stormlog._model import series_names
from stormlog._model.events import Compilation
from stormlog._model.recording import Recording
from stormlog._model.records import Process

# "new_session" is a new function after the job cleared the old ones on purpose, as a sweep does.
_RENEWALS = ("new_function", "new_session")
# Sixteen buckets and a few short last batches stay below this, in any order.
_SUSPECT_VARIANTS = 20
# Ten-fold cross-validation stays below this.
_SUSPECT_RENEWALS = 12
# So many that come to an end are still worth telling.
_MANY = 32
# So many are a fault even if they come to an end.
_CERTAIN = 64
# A model calls one operation with many shapes from one line, so it takes this many times more.
_SUSPECT_OPERATION_FACTOR = 2
_CERTAIN_OPERATION_FACTOR = 4
_NOTICEABLE_SHARE = 0.05
_COSTLY_SHARE = 0.25
_TEARDOWN_S = 1.0
_LONGEST_STOP_S = 5.0
# In a detail such as "tokens: f32[20] -> f32[21]".
_OLD_VALUE = re.compile(r": .*? -> ")


@attrs.frozen(kw_only=True)
class Storm:
    """The compilations of a function that is compiled too often, in time order."""

    compilations: list[Compilation]
    cause: str | None
    # Otherwise it may be start-up or by design, or it costs too little to matter.
    harmful: bool


def storms(recording: Recording, process: Process) -> list[Storm]:
    groups: dict[Hashable, list[Compilation]] = defaultdict(list)
    for event in recording.events(Compilation, process=process):
        # Every model calls `add` with many shapes, so a library's function counts by calling line.
        place = event.location if event.library else event.defined_at
        groups[event.plugin, event.subject, place].append(event)
    end_s = active_until_s(recording, process)
    return [storm for group in groups.values() if (storm := _judge(group, end_s))]


def is_operation(event: Compilation) -> bool:
    """Whether it is one of a framework's own operations, rather than a whole function."""
    return event.library and event.defined_at is None


def _judge(group: list[Compilation], end_s: float) -> Storm | None:
    count, cause = _extent(group)
    if any(event.gave_up for event in group):
        return Storm(compilations=group, cause=cause, harmful=True)
    suspect, many, certain = _SUSPECT_VARIANTS, _MANY, _CERTAIN
    if cause in _RENEWALS:
        suspect = _SUSPECT_RENEWALS
    elif is_operation(group[0]):
        suspect *= _SUSPECT_OPERATION_FACTOR
        many = certain = _CERTAIN * _CERTAIN_OPERATION_FACTOR
    if count < suspect:
        return None
    times_s = [event.time_s for event in group]
    # What was not timed is not known to be cheap.
    share = _time_s(group) / max(end_s - times_s[0], 1e-3) or 1.0
    if _keeps_pace(group, end_s):
        least_share = _NOTICEABLE_SHARE if count >= _SUSPECT_VARIANTS else _COSTLY_SHARE
        harmful = count >= certain or share >= least_share
    elif count >= many:
        harmful = count >= certain or (share >= _COSTLY_SHARE and _thins_out(times_s))
    else:
        return None
    return Storm(compilations=group, cause=cause, harmful=harmful and cause != "new_session")


def _extent(group: list[Compilation]) -> tuple[int, str | None]:
    """How many function objects there were, or variants of one, whichever is the fault."""
    causes = Counter(event.cause for event in group if event.cause)
    renewals = Counter({cause: causes.pop(cause, 0) for cause in _RENEWALS})
    # Ten models with four shapes each are neither forty models nor forty shapes.
    variants = 1
    values: set[Hashable] = set()
    for index, event in enumerate(group):
        if event.cause in _RENEWALS:
            values.clear()
        # A bucket that is compiled for training, and again for evaluation, is one bucket.
        value, changes = _OLD_VALUE.subn("=", event.detail or "")
        values.add(value if changes else index)
        variants = max(variants, len(values))
    functions = renewals.total() + 1
    if functions > 1 and functions / _SUSPECT_RENEWALS >= variants / _SUSPECT_VARIANTS:
        return functions, renewals.most_common(1)[0][0]
    return variants, causes.most_common(1)[0][0] if causes else None


def _keeps_pace(group: list[Compilation], end_s: float) -> bool:
    """Initialisation stops, and buckets are met ever more rarely. A fault goes on to the end."""
    longest_gap_s = max(later.time_s - earlier.time_s for earlier, later in pairwise(group))
    if end_s - group[-1].time_s > max(2 * longest_gap_s, _TEARDOWN_S):
        return False
    late = [event for event in group if event.time_s > (group[0].time_s + end_s) / 2]
    # When the machine gets busy or the inputs grow, there are fewer, but they take as long.
    return len(late) >= 0.25 * len(group) or _time_s(late) > 0.25 * _time_s(group)


def _time_s(events: list[Compilation]) -> float:
    return sum(event.duration_s or 0.0 for event in events)


def _thins_out(times_s: list[float]) -> bool:
    """Ragged data runs out of new lengths slowly. Initialisation is one even burst."""
    middle_s = times_s[len(times_s) // 2]
    return times_s[-1] - middle_s > 1.5 * (middle_s - times_s[0])


def active_until_s(recording: Recording, process: Process) -> float:
    """When the process's Python finished, which leaves out its teardown."""
    last = recording._sources_of.get(process, [])[-1:]
    if not (last and last[0].closed):
        return recording.duration_s
    # A recorder samples as it is told to stop, and may take seconds from there to close its file.
    sampled = recording.timeline(series_names.MODULES, process=process)
    if sampled and last[0].end_s - sampled.times_s[-1] < _LONGEST_STOP_S:
        return float(sampled.times_s[-1])
    return last[0].end_s


def warm_up_compilations(recording: Recording, process: Process) -> list[Compilation]:
    """Those whose memory is no leak: all but the repeats of a storm that does harm."""
    repeats = {
        id(event)
        for storm in storms(recording, process)
        if storm.harmful
        for event in storm.compilations[1:]
    }
    return [e for e in recording.events(Compilation, process=process) if id(e) not in repeats]
