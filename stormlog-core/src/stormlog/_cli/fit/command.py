"""`stormlog fit -- COMMAND`, whose trials are real runs."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial

import attrs

from stormlog._base.blocks import line
from stormlog._base.errors import StormlogError
from stormlog._base.text import counted, duration, printable, shortened, size
from stormlog._cli.fit.keeper import keeper
from stormlog._cli.fit.length import Length
from stormlog._cli.fit.result import Result, peak_of
from stormlog._cli.fit.run import Run
from stormlog._cli.fit.search import Goal, Trial, best_of, is_flat
from stormlog._cli.fit.trials import CUT_SHORT, Trials
from stormlog._cli.progress import progress
from stormlog._cli.run import command_of
from stormlog._model.records import HOST

_PLACE = re.compile(r"\{\{\}\}|\{\}")
_SHOWN_LINES, _SHOWN_COLUMNS = 15, 400
# A job that takes no more for so large a value has not used it.
_HUGE = 10**6
_ENDS = {
    "limit": "stopped at the limit",
    "full": "stopped as the machine's memory ran out",
    "oom": "ran out of memory",
    "killed": "killed",
}


def has_place(word: str) -> bool:
    return "{}" in _PLACE.findall(word)


def fit_command(words: list[str], goal: Goal, length: Length, on_host: bool | None) -> Result:
    name, goal = _name_in(words), attrs.evolve(goal, is_exact=False)
    _filled(words, goal.step)
    _say("stormlog: each trial really runs the command, with its side effects.")
    shown: list[str] = []
    with keeper() as run_trial, progress("Starting", at_once=True) as show:
        trials = Trials(goal, length, on_host, run_trial)
        while value := trials.next_value():
            setting = f"{name}={value:,}"
            trial = trials.make(value, _filled(words, value), partial(_show, show, setting))
            run = trials.runs[value]
            _say(
                f"{setting}: {', '.join(filter(None, [peak_of(trial), _remark(trial, run, goal)]))}"
            )
            if trial.error and shown != (shown := _last_lines(run.output)):
                for text in shown:
                    _say(f"  | {text}")
    return _result(name, goal, trials)


def _name_in(words: list[str]) -> str:
    """The option or variable that is given the value."""
    named = re.search(r"(?:\s-+|\s\+*(?=\S+=))([A-Za-z][\w.-]*)[=\s]\{\}", " ".join(words))
    return named[1] if named else "value"


def _filled(words: list[str], value: int) -> list[str]:
    """`{{}}` stands for a plain `{}`."""
    words = [_PLACE.sub(lambda m: str(value) if m[0] == "{}" else "{}", word) for word in words]
    is_script = words[0].endswith(".py") and not shutil.which(words[0])
    return command_of(words if is_script else ["--", *words])[0]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _show(show: Callable[[str], object], setting: str, run: Run) -> None:
    show(f"Trying {setting}: {size(run.taken.peak_bytes)} after {_extent(run)}")


def _last_lines(output: str) -> list[str]:
    lines = [text.expandtabs() for text in output.splitlines() if text.strip()]
    return [shortened(text, _SHOWN_COLUMNS) for text in lines[-_SHOWN_LINES:]]


def _extent(run: Run) -> str:
    seconds, steps = run.reached
    return f"{counted(steps, 'step')} in {duration(seconds)}" if steps else duration(seconds)


def _remark(trial: Trial, run: Run, goal: Goal) -> str:
    if trial.error:
        return trial.error
    if run.end in _ENDS:
        return f"too large: {_ENDS[run.end]} after {_extent(run)}"
    is_over = (trial.peak_bytes or 0) > goal.limit_bytes
    verdict = "fits" if trial.fits else "too large" if is_over else "too close to count on"
    return f"{verdict}: {'stopped' if run.end in CUT_SHORT else 'ended'} after {_extent(run)}"


def _result(name: str, goal: Goal, trials: Trials) -> Result:
    made, runs = trials.made, trials.runs
    if all(trial.error for trial in made):
        values = ", ".join(str(trial.value) for trial in made)
        raise StormlogError(f"The command failed with each value tried: {values}.")
    shown = best_of(made) or min((t for t in made if not t.error), key=lambda t: t.value)
    run = runs[shown.value]
    is_unused = shown.value > _HUGE and is_flat(made, goal) and all(t.fits for t in made)
    if is_unused and run.end in CUT_SHORT and not run.reached.steps:
        raise StormlogError(
            f"The peak does not change with {name}. Either the job does not use it, or it does so"
            f" only after the {_extent(run)} that a trial ran. Raise --trial-seconds, or add"
            " --to-end."
        )
    notes = list(_notes(name, goal, shown, trials))
    return Result(
        name=name,
        goal=goal,
        trials=made,
        fields={"device": run.taken.device, "notes": notes},
        trial_fields={
            t.value: {"is_lower_bound": t.is_lower_bound, **_how_far(runs[t.value])} for t in made
        },
        remarks={trial.value: _remark(trial, runs[trial.value], goal) for trial in made},
        details=list(map(line, notes)),
        reason=f"it took {peak_of(shown)}.",
    )


def _how_far(run: Run) -> dict[str, object]:
    seconds, steps = run.reached
    return {"end": run.end, "seconds": round(seconds, 1), "steps": steps or None}


def _notes(name: str, goal: Goal, shown: Trial, trials: Trials) -> Iterator[str]:
    run = trials.runs[shown.value]
    _, device, has_context = run.taken
    if device == HOST:
        yield "The peaks are those of all the job's processes together, on the host."
    elif has_context:
        yield f"The peaks are for {device}: what the allocator took, and the context beside it."
    else:
        yield (
            f"The peaks are what the allocator took on {device}. The driver gave no figure for the"
            " job, so leave room for its context."
        )
    early = (r for r in trials.runs.values() if r.taken.peak_bytes <= goal.limit_bytes)
    if any(other.end in ("full", "oom", "killed") for other in early):
        yield (
            "A trial ran out of memory or was killed, with no reading above the limit."
            " If this machine has less than that, more may fit on another."
        )
    if shown.fits and run.end in CUT_SHORT:
        option = "--trial-steps" if run.reached.steps else "--trial-seconds"
        uncounted = "" if run.reached.steps else ", with no step counted"
        yield (
            f"{name}={shown.value} was stopped after {_extent(run)}{uncounted}. What comes later,"
            f" such as an evaluation or a longer batch, was not measured: raise {option}, or add"
            " --to-end."
        )
    if shown.fits and run.end == "rising":
        yield "Its memory was still rising. `stormlog run` shows whether that is a leak."
