"""Sort a process's compilations into warm-up, and storms that do not end."""

from collections import defaultdict
from collections.abc import Hashable

from stormlog._events import Compilation
from stormlog._records import Process
from stormlog._storage.recording import Recording

# Up to here, a function may be compiled once for each of a few padded shapes.
_SUSPECT_COUNT = 12
# So many are a fault even if they come to an end.
_CERTAIN_COUNT = 48


def storms(recording: Recording, process: Process) -> list[list[Compilation]]:
    """The compilations of each function that is compiled too often, in time order."""
    groups: dict[Hashable, list[Compilation]] = defaultdict(list)
    for event in recording.events(Compilation, process=process):
        # Every model calls `add` with many shapes, so a library's function counts by calling line.
        place = event.location if event.library else event.defined_at
        groups[event.plugin, event.subject, place].append(event)
    end_s = active_until_s(recording, process)
    return [group for group in groups.values() if _is_storm(group, end_s)]


def _is_storm(group: list[Compilation], end_s: float) -> bool:
    if any(event.gave_up for event in group):
        return True
    library = group[0].library
    if len(group) >= _CERTAIN_COUNT * (4 if library else 1):
        return True
    first_s = group[0].time_s
    late = sum(event.time_s > first_s + (end_s - first_s) / 2 for event in group)
    # Buckets are met early and ever more rarely. A fault keeps its pace.
    return len(group) >= _SUSPECT_COUNT * (3 if library else 1) and late >= 0.25 * len(group)


def active_until_s(recording: Recording, process: Process) -> float:
    """When the process's Python finished, which leaves out its teardown."""
    last = [source for source in recording._sources if source.process == process][-1:]
    return last[0].end_s if last and last[0].closed else recording.duration_s


def warm_up_compilations(recording: Recording, process: Process) -> list[Compilation]:
    in_storms = {id(event) for group in storms(recording, process) for event in group[1:]}
    return [e for e in recording.events(Compilation, process=process) if id(e) not in in_storms]
