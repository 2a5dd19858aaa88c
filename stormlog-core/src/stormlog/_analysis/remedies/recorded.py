"""Gather from a recording what the rules need to know of its peak."""

from collections.abc import Iterator, Sequence

import attrs

from stormlog._analysis.peak.labels import FREED, labelled, with_activations, with_freed
from stormlog._analysis.peak.processes import COPIES, QUEUE
from stormlog._analysis.peak.scratch import with_scratch
from stormlog._analysis.peak.traces import trace_of
from stormlog._model.events import Advice, Settings, TechniqueSeen
from stormlog._model.peak import (
    Moment,
    PartSeen,
    Peak,
    PeakPart,
    PeakTraced,
    RunnerUpTraced,
    stage_of,
)
from stormlog._model.recording import Recording
from stormlog._model.remedies import Situation, with_parts

# A trace this near to the peak is the peak itself.
_THE_SAME = 0.97
_MOST_STAGES = 12


def situation_of(
    recording: Recording, peak: Peak, *, has_died: bool, is_full: bool, steps: int, ranks: int
) -> Situation:
    """With `is_full`, it died for lack of memory."""
    traces = [
        event
        for kind in (PeakTraced, RunnerUpTraced)
        for event in recording.events(kind, process=peak.process)
        if event.device == peak.device
    ]
    known = {seen.id: seen.part for seen in recording.events(PartSeen, process=peak.process)}
    highest = max(reversed(traces), key=lambda event: event.bytes, default=None)
    running = known.get(highest.running or 0) if highest else None
    if not (running and running.location == peak.location):
        running = PeakPart(location=peak.location, activity=peak.activity)
    top = last = Moment(bytes=peak.bytes, parts=peak.details, running=running)
    others = list(_other_tops(recording, top, traces, known)) if highest else []
    room = peak.bytes if is_full else None
    if is_full and (request := peak.request):
        failed = [event for event in traces if event.request][-1:]
        if failed and failed[0].bytes < _THE_SAME * peak.bytes:
            others.append(top)
            last = _moment(recording, failed[0])
        short = request.bytes if peak.short_by_bytes is None else peak.short_by_bytes
        room = last.bytes + request.bytes - short
        last = _with_request(last, request)
    return Situation(
        device=peak.device,
        moments=(last, *others),
        room_bytes=room,
        has_died=has_died,
        techniques=frozenset(each.name for each in recording.events(TechniqueSeen)),
        settings=tuple(recording.events(Settings, process=peak.process)),
        packages=frozenset(name for each in recording.events(Advice) for name in each.packages),
        steps=steps,
        ranks=ranks,
        recording=recording,
        process=peak.process,
    )


def _other_tops(
    recording: Recording, top: Moment, traces: Sequence[PeakTraced], known: dict[int, PeakPart]
) -> Iterator[Moment]:
    """The highest of each stage. Its workers are taken to stay as they were."""
    ordered = sorted(traces, key=lambda event: event.bytes)
    tops = {stage_of(known.get(e.running or 0, PeakPart())): e for e in ordered if not e.request}
    tops.pop(stage_of(top.running or PeakPart()), None)
    others = [part for part in top.parts if part.holder in (QUEUE, COPIES)]
    for event in sorted(tops.values(), key=lambda event: event.bytes)[-_MOST_STAGES:]:
        moment = _moment(recording, event)
        # Freed memory is there because of a higher moment, and falls with that.
        live = (part for part in moment.parts if part.holder != FREED)
        yield with_parts(moment, (*live, *others))


def _moment(recording: Recording, event: PeakTraced) -> Moment:
    trace = labelled(recording, trace_of(recording, event))
    trace = with_scratch(recording, with_activations(with_freed(trace)))
    return Moment(bytes=trace.bytes, parts=trace.parts, running=trace.running)


def _with_request(moment: Moment, request: PeakPart) -> Moment:
    """As if it had been granted. It is taken to be like what its line has made before."""
    where = request.location, request.module, request.operation
    alike = [p for p in moment.parts if (p.location, p.module, p.operation) == where]
    like = max(alike, key=lambda part: part.bytes, default=request)
    like = attrs.evolve(like, role="temporaries") if like.role == "unexplained" else like
    granted = attrs.evolve(like, bytes=request.bytes)
    return with_parts(attrs.evolve(moment, running=request), (*moment.parts, granted))
