"""When a process was in each phase, and when it compiled."""

from collections.abc import Iterable, Iterator

import attrs

from stormlog._analysis.compilation.compilations import active_until_s
from stormlog._model.events import Compilation, PhaseRuns
from stormlog._model.format import RolledUp
from stormlog._model.recording import Recording, grouped
from stormlog._model.records import Process

# The recorder sums a phase's runs, and writes them this often.
_SUMMED_S = 0.5


@attrs.frozen
class Span:
    start_s: float
    end_s: float


@attrs.frozen
class PhaseSpan(Span):
    # With a count of 0, the phase never ended.
    runs: PhaseRuns


def phase_spans(recording: Recording, process: Process) -> Iterator[PhaseSpan]:
    """The spans of one path never overlap."""
    rolled_s = max((event.until_s for event in recording.events(RolledUp)), default=0.0)
    events = recording.events(PhaseRuns, process=process)
    for same in grouped(events, lambda runs: runs.path).values():
        free_s, unfinished = 0.0, None
        for runs in same:
            if not runs.count:
                unfinished = unfinished or runs
                continue
            unfinished = None
            if runs.began_ago_s is not None and runs.ended_ago_s is not None:
                start_s = max(runs.time_s - runs.began_ago_s, free_s)
                free_s = max(runs.time_s - runs.ended_ago_s, start_s)
                yield PhaseSpan(start_s, free_s, runs)
                continue
            # Older recordings tell only when runs were written, and a roll-up not even that.
            if runs.count == 1 or runs.time_s > rolled_s:
                length_s = max(runs.duration_s, _SUMMED_S if runs.count > 1 else 0.0)
                yield PhaseSpan(max(runs.time_s - length_s, free_s), runs.time_s, runs)
            free_s = runs.time_s
        if unfinished:
            start_s = max(unfinished.time_s - (unfinished.began_ago_s or 0.0), free_s)
            end_s = max(active_until_s(recording, process), unfinished.time_s)
            yield PhaseSpan(start_s, end_s, unfinished)


def compilation_span(event: Compilation) -> Span:
    return Span(max(event.time_s - (event.duration_s or 0.0), 0.0), event.time_s)


def joined(spans: Iterable[Span], gap_s: float) -> list[Span]:
    """In order, with those that are closer than `gap_s` as one."""
    found: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start_s):
        if found and span.start_s - found[-1].end_s < gap_s:
            found[-1] = Span(found[-1].start_s, max(found[-1].end_s, span.end_s))
        else:
            found.append(span)
    return found
