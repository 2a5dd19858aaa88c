"""What each of the job's processes held of a device at its peak."""

from collections.abc import Iterator, Sequence

import attrs

from stormlog._analysis.peak.labels import labelled, with_activations, with_freed
from stormlog._analysis.peak.scratch import with_scratch
from stormlog._analysis.peak.traces import Trace, trace_of
from stormlog._model import series_names
from stormlog._model.contents import parts_of, peak_of
from stormlog._model.observations import Census
from stormlog._model.origins.activities import INHERITED
from stormlog._model.peak import PeakPart, PeakTraced, WorkersStarted
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Process

# A trace that is this near to a level is of the same moment.
_NEAR = 0.9
# A trace is stored a moment after the sample that shows its level.
_SLACK_S = 0.5
_LASTING = ("baseline", "parameters", "optimizer state")
QUEUE, COPIES = "the workers' queue in shared memory", "the workers, as copies of its pages"


def trace_at(
    recording: Recording, process: Process | None, device: str, level: int, time_s: float | None
) -> Trace | None:
    """A process's memory as it was when it had reached `level`, by `time_s` if that is given."""
    events = [e for e in recording.events(PeakTraced, process=process) if e.device == device]
    if time_s is not None:
        events = [e for e in events if e.time_s - e.ago_s <= time_s + _SLACK_S] or events[:1]
    # Of equals, the one with a request that failed, or else the last, which may have more lines.
    event = min(reversed(events), key=lambda e: (abs(e.bytes - level), not e.request), default=None)
    trace = labelled(recording, trace_of(recording, event)) if event else None
    if trace is None or trace.bytes < _NEAR * level:
        found = filter(None, (trace, _counted(recording, process, device)))
        trace = min(found, key=lambda each: abs(each.bytes - level), default=None)
    if trace and device != HOST and level > (known := sum(part.bytes for part in trace.parts)):
        trace = attrs.evolve(trace, parts=(*trace.parts, PeakPart(bytes=level - known)))
    return trace and with_scratch(recording, with_activations(with_freed(trace)))


def _counted(recording: Recording, process: Process | None, device: str) -> Trace | None:
    """With no trace, the fullest census has to do."""
    found = [
        Trace(
            process=process,
            device=device,
            bytes=peak_of(contents).bytes,
            time_s=census.time_s - census.ago_s,
            parts=parts,
        )
        for census in recording.events(Census, process=process)
        for contents in census.devices
        if contents.device == device and (parts := parts_of(contents))
    ]
    return max(reversed(found), key=lambda trace: trace.bytes, default=None)


def before_a_spike(recording: Recording, trace: Trace, level: int, time_s: float) -> Trace:
    """The trace missed the peak, so it tells only what lay below it."""
    if trace.bytes >= _NEAR * level:
        return trace
    name = series_names.RSS if trace.device == HOST else series_names.ALLOCATED
    levels = recording.timeline(name, device=trace.device, process=trace.process)
    lowest = levels.at(time_s) if levels else None
    if levels and lowest is not None:
        # The sample at that time may have caught the spike itself.
        is_between = (levels.times_s > trace.time_s) & (levels.times_s <= time_s)
        lowest = levels.values[is_between].min(initial=lowest)
    # A census has no step, and only the arrays that something held.
    is_still_there = not trace.step or lowest is None or lowest >= _NEAR * trace.bytes
    parts = (part for part in trace.parts if is_still_there or part.role in _LASTING)
    return attrs.evolve(trace, parts=tuple(parts), time_s=time_s, step=None, running=None)


def fitted(trace: Trace, level: float) -> list[PeakPart]:
    """Its parts, of which the ones that come and go shrink first, to take no more than `level`."""
    parts = list(trace.parts)
    for is_lasting in (False, True):
        size = sum(part.bytes for part in parts if (part.role in _LASTING) == is_lasting)
        if size and (excess := sum(part.bytes for part in parts) - level) > 0:
            kept = max(1 - excess / size, 0)
            parts = [
                attrs.evolve(p, bytes=int(p.bytes * kept))
                if (p.role in _LASTING) == is_lasting
                else p
                for p in parts
            ]
    return parts


def beside_the_first(
    recording: Recording, processes: Sequence[Process], host: str, time_s: float
) -> Iterator[PeakPart]:
    """What the other processes add on the host. Their shared pages count with the first one's."""
    starts = [e.part for e in recording.events(WorkersStarted) if e.time_s <= time_s + _SLACK_S]
    start = starts[-1] if starts else PeakPart()
    for process in processes:
        private = _level(recording, series_names.PRIVATE, process, time_s)
        level = _level(recording, series_names.RSS, process, time_s)
        if not (private and (trace := trace_at(recording, process, HOST, level, time_s))):
            continue
        own = tuple(part for part in trace.parts if part.role != "baseline")
        yield from (parts := fitted(attrs.evolve(trace, parts=own), private))
        rest = private - sum(part.bytes for part in parts)
        baseline = [part for part in trace.parts if part.role == "baseline"]
        if any(part.activity == INHERITED for part in baseline):
            yield attrs.evolve(start, bytes=rest, role="unexplained", holder=COPIES)
        else:
            yield PeakPart(bytes=min(rest, sum(part.bytes for part in baseline)), role="baseline")
    for queued in (t for t in recording.timelines(series_names.QUEUED) if t.host == host):
        size = int(queued.at(time_s) or 0)
        yield attrs.evolve(start, bytes=size, role="other arrays", holder=QUEUE, sampled=False)


def _level(recording: Recording, name: str, process: Process, time_s: float) -> int:
    timelines = recording.timelines(name, device=HOST, process=process)
    alive = (t.at(time_s) or 0 for t in timelines if t.times_s[-1] >= time_s - _SLACK_S)
    return int(max(alive, default=0))
