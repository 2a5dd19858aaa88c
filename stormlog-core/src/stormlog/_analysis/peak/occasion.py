"""Say what set the moment of a peak apart from the rest of the job."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from stormlog._analysis.peak.traces import Trace, trace_of
from stormlog._base.text import size
from stormlog._model import series_names
from stormlog._model.observations import Census
from stormlog._model.origins import activities
from stormlog._model.peak import PeakTraced
from stormlog._model.recording import Recording
from stormlog._model.records import Process

# A climb that pauses for less is one climb.
_ONE_CLIMB_S = 1.0
_MOST_CLIMBS = 32
_HIGHER, _LARGER = 1.05, 1.1
# Of the peak, what an activity must have made to be its occasion.
_LEAST_SHARE = 0.1
_OCCASIONS = (activities.EVALUATION, activities.SAVING, activities.LOADING)


class LargerInput(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # Its largest at any other time, and the job's peak before it.
    usual_shape: tuple[int, ...]
    usual_bytes: int


def step_of(recording: Recording, trace: Trace) -> int | None:
    """A job that has counted no step may be in its first, or may never train."""
    if recording.timeline(series_names.STEPS, process=trace.process):
        return trace.step
    doing = trace.running and trace.running.activity
    trains = doing in (activities.BACKWARD, activities.OPTIMIZER) or (
        doing == activities.FORWARD
        and any(part.role == "activations" for part in trace.parts)
        and not any(_share(top, doing) for top in islice(_earlier_tops(recording, trace), 1))
    )
    return trace.step if trains else None


def why_then(recording: Recording, trace: Trace) -> str | None:
    tops, lower = _tops(recording, trace)
    doing = trace.running and trace.running.activity
    if doing in _OCCASIONS and _share(trace, doing) >= _LEAST_SHARE:
        for usual in (top for top in lower if _share(top, doing) < _LEAST_SHARE):
            return f"It came in {doing}. {_before(usual.bytes)}"
    if found := _larger_input(recording, trace, lower):
        shapes = f"{list(found.shape)}, against {list(found.usual_shape)} at another time"
        return f"{found.name} had the shape {shapes}. {_before(found.usual_bytes)}"
    state = sum(part.bytes for part in trace.parts if part.role == "optimizer state")
    if state >= _LEAST_SHARE * trace.bytes and tops[:1] == lower[:1]:
        if trace.step == 2 and lower:
            before = _before(lower[0].bytes)
            return f"It was the first step to run beside the optimizer's state. {before}"
        if trace.step == 1 and doing == activities.OPTIMIZER:
            return "It came in the optimizer's first step, which creates its state."
    return None


def larger_input(recording: Recording, process: Process | None, device: str) -> LargerInput | None:
    """The array that set a process's highest trace apart from the earlier ones, if one did."""
    events = [e for e in recording.events(PeakTraced, process=process) if e.device == device]
    if not events:
        return None
    trace = trace_of(recording, max(reversed(events), key=lambda event: event.bytes))
    return _larger_input(recording, trace, _tops(recording, trace)[1])


def _tops(recording: Recording, trace: Trace) -> tuple[list[Trace], list[Trace]]:
    """The earlier ones, and those of them that were clearly lower."""
    tops = list(islice(_earlier_tops(recording, trace), _MOST_CLIMBS))
    return tops, [top for top in tops if trace.bytes >= _HIGHER * top.bytes]


def _larger_input(recording: Recording, trace: Trace, lower: list[Trace]) -> LargerInput | None:
    return next((each for usual in lower for each in _larger_inputs(recording, trace, usual)), None)


def _before(usual_bytes: int) -> str:
    return f"Before that, the job's peak was about {size(usual_bytes)}."


def _share(trace: Trace, activity: str | None) -> float:
    return sum(part.bytes for part in trace.parts if part.activity == activity) / max(
        trace.bytes, 1
    )


def _earlier_tops(recording: Recording, trace: Trace) -> Iterator[Trace]:
    """Latest first: the last of each step, and of each spell in which memory rose no further."""
    events = recording.events(PeakTraced, process=trace.process)
    highs = [(e.time_s - e.ago_s, e) for e in events if e.device == trace.device and e.bytes]
    later = [(trace.time_s, trace.bytes, trace.step)]
    for time_s, event in (each for each in reversed(highs) if each[0] < trace.time_s):
        passed = (at_s for at_s, level, _ in reversed(later) if level >= _HIGHER * event.bytes)
        if event.step != later[-1][2] or next(passed, trace.time_s) - time_s > _ONE_CLIMB_S:
            yield trace_of(recording, event)
        later.append((time_s, event.bytes, event.step))


def _larger_inputs(recording: Recording, trace: Trace, usual: Trace) -> Iterator[LargerInput]:
    """Of the arrays that were larger on the way to the peak than otherwise, the smallest first."""
    censuses = recording.events(Census, process=trace.process)
    then: dict[str, tuple[int, ...]] = {}
    earlier: list[Census] = []
    for census in censuses:
        time_s = census.time_s - census.ago_s
        levels = (c.used_bytes or 0 for c in census.devices if c.device == trace.device)
        if time_s <= usual.time_s:
            earlier.append(census)
        elif time_s <= trace.time_s + _ONE_CLIMB_S and sum(levels) > _HIGHER * usual.bytes:
            then |= census.shapes
    for name, shape in sorted(then.items(), key=lambda each: math.prod(each[1])):
        seen = {census.shapes.get(name, ()) for census in censuses} - {shape}
        most = max((each for each in seen if len(each) == len(shape)), key=math.prod, default=None)
        is_new = all(census.shapes.get(name) != shape for census in earlier)
        if most and is_new and math.prod(shape) > _LARGER * math.prod(most):
            yield LargerInput(name, shape, most, usual.bytes)
