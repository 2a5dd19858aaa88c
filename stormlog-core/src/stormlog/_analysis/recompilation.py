"""The built-in `recompilation` analyzer."""

from collections import Counter
from collections.abc import Iterator

from stormlog import _series
from stormlog._analysis.compilations import storms
from stormlog._events import Compilation
from stormlog._hookspecs import hookimpl
from stormlog._records import HOST, Finding, Process
from stormlog._storage.recording import Recording
from stormlog._text import MIB, duration, size

_WHY = {
    "shape": "an argument's shape keeps changing",
    "dtype": "an argument's dtype keeps changing",
    "static_argument": "a static argument keeps changing",
    "python_scalar": "a Python value that is baked into the program keeps changing",
    "new_function": "it is a new function object each time, so no cache knows it",
}
_GENERAL_ADVICE = (
    "Keep its arguments' shapes, dtypes and Python values the same from call to call, and create"
    " the compiled function once, outside the loop."
)


@hookimpl
def stormlog_analyze(recording: Recording) -> Iterator[Finding]:
    for process in recording.processes:
        groups = sorted(storms(recording, process), key=lambda g: (g[0].library, -len(g)))
        # One ragged array recompiles every operation that it meets. Naming the worst is enough.
        own = [group for group in groups if not group[0].library]
        for group in own or groups[:1]:
            yield _finding(recording, process, group)


def _finding(recording: Recording, process: Process, group: list[Compilation]) -> Finding:
    compiled = [event for event in group if not event.gave_up]
    timed = [event.duration_s for event in compiled if event.duration_s is not None]
    time_s = sum(timed) if timed else None
    grown = _memory_grown(recording, process, group)
    causes = Counter(event.cause for event in group if event.cause)
    cause = causes.most_common(1)[0][0] if causes else None
    example = next(event for event in reversed(group) if cause in (None, event.cause))
    lines = Counter(event.location for event in group if event.location)

    title = f"{example.subject} was compiled {len(compiled):,} times"
    if time_s is not None:
        title += f", taking {duration(time_s)}"
    if grown and grown >= MIB:
        title += f", while memory grew by {size(grown)}"
    reasons = [_WHY.get(cause or ""), example.detail]
    why = ": ".join(filter(None, reasons))
    gave_up = len(compiled) < len(group)
    if gave_up:
        why = "; ".join(filter(None, [why, "at its limit, the framework stopped compiling it"]))
    costly = (time_s or 0) > max(10, 0.25 * recording.duration_s) or (grown or 0) > 1024 * MIB
    return Finding(
        kind="recompilation",
        severity="high" if costly else "medium",
        title=title,
        subject=example.subject,
        cause=cause,
        why=why or None,
        advice=example.advice or _GENERAL_ADVICE,
        location=lines.most_common(1)[0][0] if lines else None,
        process=process,
        device=HOST,
        bytes=grown,
        evidence={
            "framework": example.plugin,
            "compilations": len(compiled),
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
    memory = recording.timeline(_series.ANONYMOUS, process=process)
    memory = memory or recording.timeline(_series.RSS, process=process)
    before, after = (memory.at(event.time_s) if memory else None for event in (group[0], group[-1]))
    return None if before is None or after is None else max(int(after - before), 0)
