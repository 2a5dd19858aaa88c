"""What several rules read from a peak's parts."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from stormlog._model.events import Settings
from stormlog._model.observations import Census
from stormlog._model.origins.activities import BACKWARD, EVALUATION, FORWARD
from stormlog._model.peak import PeakPart
from stormlog._model.records import Location
from stormlog._model.remedies import Situation, total

# Of the peak. Less is no evidence for a remedy.
NOTABLE = 0.05
_MUCH = 0.3
IN_A_MODEL = (FORWARD, BACKWARD, EVALUATION)
FRAMEWORKS = ("torch", "jax", "tensorflow")


def is_from(part: PeakPart, library: str) -> bool:
    return bool(part.library and part.library.name == library)


def framework(situation: Situation, parts: Iterable[PeakPart] = ()) -> str | None:
    """The one that made these parts, or else the only one that the job uses."""
    files = " ".join(call.file for part in parts for call in part.stack[-1:]).replace("\\", "/")
    used = [name for name in FRAMEWORKS if name in situation.packages]
    # Trainers import whichever are installed.
    likeliest = "torch" if situation.settings else next(iter(used[-1:]), None)
    likeliest = "jax" if "jax" in used and "torch" not in used else likeliest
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
    """The weights' dimensions. An array that is square in one of these is so by chance."""
    weights = (part for part in situation.peak.parts if part.role == "parameters")
    return {size for part in weights for size in part.shape or ()}


def outermost_call(part: PeakPart) -> Location | None:
    """The user's line that called the model."""
    outside = takewhile(lambda call: call.function not in ("forward", "__call__"), part.stack)
    users = [call for call in outside if call.source]
    return users[-1] if users else part.location


def line_of(settings: Sequence[Settings], *, is_last: bool = False) -> Location | None:
    lines = [line for each in settings for line in each.lines]
    return lines[-is_last] if lines else None


def trainers_line(situation: Situation) -> Location | None:
    """Where Hugging Face's or Lightning's is set up."""
    return line_of(situation.settings_of("TrainingArguments") or situation.settings_of("Trainer"))
