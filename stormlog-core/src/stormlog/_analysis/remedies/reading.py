"""What several rules read from a peak's parts."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from stormlog._model.events import Compilation, Settings
from stormlog._model.observations import Census
from stormlog._model.origins.activities import BACKWARD, EVALUATION, FORWARD
from stormlog._model.peak import Moment, PeakPart
from stormlog._model.records import Location
from stormlog._model.remedies import Situation, total

# Of the peak. Less is no evidence for a remedy.
NOTABLE = 0.05
_MUCH = 0.3
IN_A_MODEL = (FORWARD, BACKWARD, EVALUATION)
FRAMEWORKS = ("tensorflow", "torch", "jax")
_OF_A_LAYER = re.compile(
    r"linear|addmm|embedding|\w*elu|silu|tanh|dropout|(?:layer|batch|rms)_norm"
)


def is_from(part: PeakPart, library: str) -> bool:
    return bool(part.library and part.library.name == library)


def framework(situation: Situation, parts: Iterable[PeakPart] = ()) -> str | None:
    """The one that made these parts, or else the one that the job is likeliest to use."""
    files = " ".join(call.file for part in parts for call in part.stack[-1:]).replace("\\", "/")
    # Libraries import whichever are installed, so an import is the weakest evidence.
    compiled = {each.plugin for each in situation.events(Compilation)}
    used = (name for seen in (compiled, situation.packages) for name in FRAMEWORKS if name in seen)
    likeliest = "torch" if situation.settings else next(used, None)
    return next((name for name in FRAMEWORKS if f"/{name}/" in files), likeliest)


def is_much(situation: Situation, parts: Iterable[PeakPart]) -> bool:
    """Enough for a remedy that is only a direction."""
    own = total(part for part in situation.peak.parts if part.role != "baseline")
    return total(parts) >= max(_MUCH * own, NOTABLE * situation.peak.bytes)


def named_shapes(situation: Situation) -> set[tuple[int, ...]]:
    """Of the arrays in the user's variables, and of those that no model has made."""
    named = {shape for census in situation.events(Census) for shape in census.shapes.values()}
    return named | {p.shape for p in situation.peak.parts if p.shape and not p.activity}


def widths(situation: Situation) -> set[int]:
    """Those of the layers. An array that is square in one of these is so by chance."""
    weights = (part for part in situation.peak.parts if part.role == "parameters")
    # Weights that are small beside the peak have no parts of their own.
    in_modules = (part for part in situation.peak.parts if part.module)
    outputs = (part for part in in_modules if _OF_A_LAYER.fullmatch(part.operation or ""))
    return {size for part in weights for size in part.shape or ()} | {
        part.shape[1] for part in outputs if part.shape and len(part.shape) == 2
    }


def outermost_call(part: PeakPart) -> Location | None:
    """The user's line that called the model."""
    outside = takewhile(lambda call: call.function not in ("forward", "__call__"), part.stack)
    users = [call for call in outside if call.source]
    return users[-1] if users else part.location


def first_outside_backward(parts: Sequence[PeakPart]) -> PeakPart:
    """What a backward pass makes has only the line of `backward()`."""
    return next((part for part in parts if part.activity != BACKWARD), parts[0])


def trained_calls(situation: Situation) -> set[tuple[Location | None, str | None]]:
    """Each line that called the model, with its activity, whose graph a backward pass has used."""
    backward = (each for each in situation.moments if each.activity == BACKWARD)
    return {call_of(p) for each in backward for p in each.parts if p.role == "activations"}


def call_of(part: PeakPart) -> tuple[Location | None, str | None]:
    return outermost_call(part), part.activity


def is_evaluation(situation: Situation, moment: Moment) -> bool:
    """That is told from functions' names, and what `evaluate_actions` makes may well be trained."""
    if not moment.running or moment.activity != EVALUATION:
        return False
    trained = {
        line and line.function for line, doing in trained_calls(situation) if doing == EVALUATION
    }
    line = outermost_call(moment.running)
    return (line and line.function) not in trained


def line_of(settings: Sequence[Settings], *, is_last: bool = False) -> Location | None:
    lines = [line for each in settings for line in each.lines]
    return lines[-is_last] if lines else None


def trainers_line(situation: Situation) -> Location | None:
    """Where Hugging Face's or Lightning's is set up."""
    return line_of(situation.settings_of("TrainingArguments") or situation.settings_of("Trainer"))
