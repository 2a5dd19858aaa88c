"""The programs that a job compiled, and which of them ran out of memory."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import attrs

from stormlog._analysis.advice import Advisor
from stormlog._analysis.compilation.compilations import is_operation
from stormlog._analysis.oom_text.message import agree
from stormlog._base.text import size
from stormlog._model.events import Compilation
from stormlog._model.oom.figures import Figures
from stormlog._model.recording import Recording
from stormlog._model.records import Finding, Location

# Of the memory in use. A program that needs so much is worth naming, even without proof.
_SUSPECT_SHARE = 0.5
_JUST_FAILED_S = 5.0


@attrs.frozen(kw_only=True)
class ProgramUse:
    """One function's compilations. The sizes are for one device, from its most demanding one."""

    name: str
    framework: str | None
    defined_at: str | None
    # Whether it is one of the framework's own operations, called outside any compiled function.
    operation: bool
    # In the process that compiled it most often.
    compilations: int
    compile_time_s: float | None
    temp_bytes: int | None
    argument_bytes: int | None
    output_bytes: int | None


def program_uses(recording: Recording) -> list[ProgramUse]:
    """Functions before operations, and those with the most temporary memory first."""
    groups: dict[Hashable, list[Compilation]] = defaultdict(list)
    for event in recording.events(Compilation):
        if not event.gave_up:
            groups[event.plugin, event.subject, event.defined_at].append(event)
    uses = map(_use, groups.values())
    return sorted(uses, key=lambda use: (use.operation, -(use.temp_bytes or 0), -use.compilations))


def _use(events: list[Compilation]) -> ProgramUse:
    by_process: dict[Hashable, list[float | None]] = defaultdict(list)
    for event in events:
        by_process[event.process].append(event.duration_s)
    durations_s = max(by_process.values(), key=len)
    timed_s = [each for each in durations_s if each is not None]
    largest = max(
        events, key=lambda e: (e.temp_bytes is not None, e.temp_bytes or 0, e.output_bytes or 0)
    )
    return ProgramUse(
        name=largest.subject,
        framework=largest.plugin,
        defined_at=largest.defined_at,
        operation=is_operation(largest),
        compilations=len(durations_s),
        compile_time_s=round(sum(timed_s), 3) if timed_s else None,
        temp_bytes=largest.temp_bytes,
        argument_bytes=largest.argument_bytes,
        output_bytes=largest.output_bytes,
    )


@attrs.frozen
class Blame:
    program: Compilation
    why: str
    # Otherwise it is only large enough to be the one.
    certain: bool = True
    # The compiler's plan for it is what did not fit, rather than one of its results.
    is_plan: bool = False


def blame(
    compiled: Sequence[Compilation], figures: Figures, time_s: float, line: Location | None
) -> Blame | None:
    """A program runs after its call has returned, so the error may come from a later line."""
    earlier = [event for event in reversed(compiled) if event.time_s <= time_s]
    own = [event for event in earlier if event.plugin == figures.framework]
    on_the_line = [event for event in own if line and event.location == line]
    here = [event for event in on_the_line if not is_operation(event)]
    if own and own[0].failed and time_s - own[0].time_s < _JUST_FAILED_S:
        return Blame(own[0], f"it failed while compiling {_named(own[0])}", is_plan=True)

    for events in (on_the_line, own):
        for event in events:
            if agree(event.temp_bytes, figures.requested_bytes):
                why = f"that is the size of the temporaries of {_named(event)}"
                return None if is_operation(event) else Blame(event, why, is_plan=True)
        for event in events:
            if any(agree(output, figures.requested_bytes) for output in event.largest_outputs):
                why = f"that is the size of an output of {_named(event)}"
                return None if is_operation(event) else Blame(event, why)
        if here:
            return Blame(here[0], f"this line calls {_named(here[0])}")
    largest = max(earlier, key=_running_bytes, default=None)
    used = figures.allocated_bytes or math.inf
    if largest and not is_operation(largest) and _running_bytes(largest) >= _SUSPECT_SHARE * used:
        why = f"{_named(largest)} takes {size(_running_bytes(largest))} more whenever it runs"
        return Blame(largest, why, certain=False)
    return None


def _running_bytes(event: Compilation) -> int:
    return (event.temp_bytes or 0) + (event.output_bytes or 0)


def _named(event: Compilation) -> str:
    called = f", called at {event.location}" if event.location else ""
    return f"the compiled program {event.subject}{called}"


def with_blame(finding: Finding, found: Blame | None, advisor: Advisor) -> Finding:
    if found is None:
        return finding
    program = found.program
    figures = {
        "name": program.subject,
        "defined_at": program.defined_at,
        "certain": found.certain,
        "temp_bytes": program.temp_bytes,
        "argument_bytes": program.argument_bytes,
        "output_bytes": program.output_bytes,
    }
    finding = attrs.evolve(
        finding,
        why="; ".join(filter(None, [finding.why, found.why])),
        advice=" ".join([finding.advice or "", *advisor.on("compiled_function", program.plugin)]),
        evidence={**finding.evidence, "program": figures},
    )
    if not found.certain:
        return finding
    title = f"{finding.title} in {program.subject}"
    return attrs.evolve(finding, title=title, subject=program.subject)
