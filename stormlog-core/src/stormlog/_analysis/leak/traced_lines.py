"""Take a growth's line from the trace of the peak, where no closer look has found one."""

from collections import Counter

import attrs

from stormlog._analysis.leak.explanations import Explanation
from stormlog._analysis.peak.traces import trace_of
from stormlog._model.growth import Growth
from stormlog._model.observations import Census, Unfreed
from stormlog._model.peak import PeakPart, PeakTraced
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import Location

# Of the growth between two traces, or of a holder.
_MOSTLY = 0.5


def with_a_line(
    explanation: Explanation, recording: Recording, timeline: Timeline, growth: Growth
) -> Explanation:
    if explanation.location or explanation.cause == "copy_on_write":
        return explanation
    if explanation.holder:
        part = _maker(explanation.holder, recording, timeline)
    else:
        part = _riser(recording, timeline, growth)
    if part is None:
        return explanation
    # A library with an allocator of its own shows only a few of its blocks in a window.
    sites = (s for e in recording.events(Unfreed, process=timeline.process) for s in e.sites)
    seen = next((site.library for site in sites if site.location == part.location), None)
    return attrs.evolve(
        explanation,
        location=part.location,
        library=explanation.library or seen or part.library,
        evidence={**explanation.evidence, "line_from": "samples" if part.sampled else "history"},
    )


def _maker(holder: str, recording: Recording, timeline: Timeline) -> PeakPart | None:
    for census in reversed(recording.events(Census, process=timeline.process)):
        here = (each for each in census.devices if each.device == timeline.series.device)
        if parts := [part for each in here for part in each.parts if part.holder == holder]:
            return _largest(parts, [])
    return None


def _riser(recording: Recording, timeline: Timeline, growth: Growth) -> PeakPart | None:
    events = [
        event
        for event in recording.events(PeakTraced, process=timeline.process)
        if event.device == timeline.series.device
        and growth.start_s <= event.time_s - event.ago_s <= growth.end_s
    ]
    if len(events) < 2:
        return None
    first, last = (list(trace_of(recording, events[index]).parts) for index in (0, -1))
    return _largest(last, first)


def _largest(parts: list[PeakPart], earlier: list[PeakPart]) -> PeakPart | None:
    """The largest part of the line that has gained most."""
    gains: Counter[Location | None] = Counter()
    for sign, some in ((1, parts), (-1, earlier)):
        for part in some:
            gains[part.location] += sign * part.bytes
    for line, gained in (+gains).most_common(1):
        if line and gained > _MOSTLY * (+gains).total():
            return max((part for part in parts if part.location == line), key=lambda p: p.bytes)
    return None
