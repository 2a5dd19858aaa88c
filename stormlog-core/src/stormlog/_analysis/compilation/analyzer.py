"""The built-in `recompilation` analyzer."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from stormlog._analysis.compilation.compilations import Storm, is_operation, storms
from stormlog._base.text import MIB, counted, duration, size
from stormlog._model import series_names
from stormlog._model.events import Compilation
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Finding, Location, Process, Severity

_WHY = {
    "shape": "an argument's shape keeps changing",
    "dtype": "an argument's dtype keeps changing",
    "static_argument": "a static argument keeps changing",
    "python_scalar": "a Python value that is baked into the program keeps changing",
    "new_function": "it is a new function object each time, so no cache knows it",
    "new_session": "the job clears its session, and then makes the function anew",
}
_GENERAL_ADVICE = (
    "Keep its arguments' shapes, dtypes and Python values the same from call to call, and create"
    " the compiled function once, outside the loop."
)


def findings_in(recording: Recording) -> Iterator[Finding]:
    for process in recording.processes:
        # Of equals the first comes first, as the later ones inherit their shapes from it.
        found = sorted(storms(recording, process), key=lambda s: (not s.harmful, -_count(s)))
        faults: dict[Hashable, list[Storm]] = defaultdict(list)
        for storm in found:
            faults[_fault(storm)].append(storm)
        effects = faults.pop(None, [])
        for first, *others in faults.values():
            yield _finding(recording, process, first, others)
        if effects and all(first.harmful < effects[0].harmful for first, *_ in faults.values()):
            yield _finding(recording, process, effects[0], effects[1:])


def _fault(storm: Storm) -> Hashable:
    """What makes storms one finding, or None for those that mostly follow from another."""
    event = storm.compilations[0]
    # One ragged array recompiles every operation that it meets, and the backward pass.
    if is_operation(event) or event.subject.endswith(" (backward)"):
        return None
    # The parts of a function with a graph break, or of a library's model, share a calling line.
    return event.plugin, _line(storm.compilations), event.library or event.subject


def _line(events: list[Compilation]) -> Location | None:
    lines = Counter(event.location for event in events if event.location)
    return lines.most_common(1)[0][0] if lines else None


def _count(storm: Storm) -> int:
    return sum(not event.gave_up for event in storm.compilations)


def _finding(recording: Recording, process: Process, storm: Storm, others: list[Storm]) -> Finding:
    group = storm.compilations
    everything = [event for each in (storm, *others) for event in each.compilations]
    count = sum(map(_count, (storm, *others)))
    timed = [event.duration_s for event in everything if event.duration_s is not None]
    time_s = sum(timed) if timed else None
    grown = _memory_grown(recording, process, group)
    alike = [event for event in group if storm.cause in (None, event.cause)]
    # A last short batch may have changed more than what keeps changing.
    example = alike[len(alike) // 2]

    title = f"{example.subject} was compiled {count:,} times"
    if names := {event.subject for event in everything} - {example.subject}:
        company = counted(len(names), "other function")
        title = f"{example.subject} and {company} were compiled {count:,} times"
    if time_s is not None:
        title += f", taking {duration(time_s)}"
    if grown and grown >= MIB:
        title += f", while memory grew by {size(grown)}"
    why = ": ".join(filter(None, [_WHY.get(storm.cause or ""), example.detail]))
    gave_up = any(event.gave_up for event in everything)
    if gave_up:
        why = "; ".join(filter(None, [why, "the framework hit its limit and stopped compiling it"]))
    costly = (time_s or 0) > max(10, 0.25 * recording.duration_s) or (grown or 0) > 1024 * MIB
    severity: Severity = "high" if costly else "medium"
    return Finding(
        kind="recompilation",
        severity=severity if storm.harmful else "low",
        title=title,
        subject=example.subject,
        cause=storm.cause,
        why=why or None,
        advice=example.advice or _GENERAL_ADVICE,
        location=_line(alike),
        process=process,
        device=HOST,
        bytes=grown,
        evidence={
            "framework": example.plugin,
            "compilations": count,
            "compile_time_s": time_s and round(time_s, 3),
            "host_growth_bytes": grown,
            "changed": example.detail,
            "gave_up": gave_up,
            "start_s": group[0].time_s,
            "end_s": group[-1].time_s,
        },
    )


def _memory_grown(recording: Recording, process: Process, group: list[Compilation]) -> int | None:
    """From the end of the first compilation, which also pays for starting the compiler."""
    memory = recording.timeline(series_names.ANONYMOUS, process=process)
    memory = memory or recording.timeline(series_names.RSS, process=process)
    before, after = (memory.at(event.time_s) if memory else None for event in (group[0], group[-1]))
    return None if before is None or after is None else max(int(after - before), 0)
