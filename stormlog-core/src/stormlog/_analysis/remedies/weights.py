"""Remedies for what grows with the model: its weights, their gradients and the optimizer."""

import re
from collections.abc import Iterator

from stormlog._analysis.remedies import reading
from stormlog._analysis.remedies.reading import NOTABLE
from stormlog._model import repeats
from stormlog._model.events import Compilation
from stormlog._model.origins.activities import BACKWARD, EVALUATION, FORWARD, LOADING, OPTIMIZER
from stormlog._model.peak import Moment, PeakPart
from stormlog._model.records import HOST, Location
from stormlog._model.remedies import Change, Situation, is_passing, keeping, scaled, total
from stormlog._model.unseen import ADAMS

_CAN_FUSE = ("Adam", "AdamW", "SGD")
_FUSING_FILE = re.compile(r"torch.optim.(?:adamw?|sgd)\.py")
_OF_THE_MODEL = ("parameters", "gradients", "optimizer state")
# An optimizer with two numbers for each weight has at least this many for each gradient's.
_LARGE_STATE = 1.5
_SOME_DEVICES = 4
_CALL = re.compile(r"([^=]+)=\s*[\w.]+\((.*)")


def _optimizer_line(situation: Situation, parts: list[PeakPart]) -> Location | None:
    own = situation.settings_of("TrainingArguments") or situation.settings_of("optimizer")
    return reading.line_of(own) or next((part.location for part in parts), None)


def _is_the_optimizers_own(part: PeakPart) -> bool:
    return is_passing(part) and part.activity == OPTIMIZER


def fused_optimizer(situation: Situation) -> Iterator[Change]:
    """It is offered for a lower moment too, which another remedy may make the peak."""
    parts = max(([*filter(_is_the_optimizers_own, m.parts)] for m in situation.moments), key=total)
    if total(parts) < NOTABLE * situation.peak.bytes:
        return
    # A job may be over before a census has seen its optimizer.
    files = " ".join(call.file for part in parts for call in part.stack[-1:])
    seen = situation.settings_of("optimizer")
    name, values = (seen[0].name, seen[0].values) if seen else ("the optimizer", {})
    can_fuse = name in _CAN_FUSE if seen else _FUSING_FILE.search(files)
    weights = situation.parts(lambda part: part.role == "parameters")
    if values.get("fused"):
        return
    # A loop over the weights copies one or two at a time. More is state that is being made.
    largest = 2 * max((repeats.array_bytes(part) or 0 for part in weights), default=0)
    is_loop = not values.get("foreach", situation.device != HOST)
    in_a_loop = min(largest / total(parts), 1) if largest else 1
    if can_fuse:
        kept = 1 - in_a_loop if is_loop else 0
        has_setting = situation.settings_of("TrainingArguments") and name == "AdamW"
        how = 'Set optim="adamw_torch_fused"' if has_setting else f"Give {name} fused=True"
        advice = f"{how}, so that its step makes no temporary copies of the weights."
    elif largest and not is_loop:
        kept = in_a_loop
        advice = f"Give {name} foreach=False, so that its step copies one weight at a time."
    else:
        return
    yield Change(
        name="a fused optimizer" if can_fuse else "foreach=False",
        advice=advice,
        location=_optimizer_line(situation, parts),
        replay=keeping(kept, _is_the_optimizers_own),
        changes=None if can_fuse else "speed",
    )


def smaller_optimizer(situation: Situation) -> Iterator[Change]:
    state, optimizers = situation.most("optimizer state"), situation.settings_of("optimizer")
    is_adam = any(each.name in ADAMS for each in optimizers)
    is_large = state >= _LARGE_STATE * situation.most("parameters") > 0 and not optimizers
    if state < 2 * NOTABLE * situation.peak.bytes or not (is_adam or is_large):
        return
    parts = situation.parts(lambda part: part.role == "optimizer state")
    name = reading.framework(situation, parts)
    if name == "torch" and situation.device.startswith("cuda"):
        kept, what = 0.25, "an 8-bit optimizer"
    else:
        kept, what = 0, "Adafactor, which keeps a row and a column for each matrix"

    def share(part: PeakPart) -> float:
        if part.role == "optimizer state":
            return kept
        return 0 if kept and _is_the_optimizers_own(part) else 1

    yield Change(
        name="a smaller optimizer",
        advice=f"Use {what}.",
        location=_optimizer_line(situation, parts),
        replay=lambda moment: scaled(moment, share),
        changes="results",
    )


def half_precision(situation: Situation) -> Iterator[Change]:
    """For a job that only runs its model."""
    parts = situation.parts(lambda p: p.role == "parameters" and p.dtype == "float32", 4 * NOTABLE)
    # A compiled step may train with no sign of it.
    is_compiled = bool(situation.events(Compilation))
    may_train = situation.trains or is_compiled or bool(situation.settings_of("optimizer"))
    if parts and not may_train and situation.peak.activity in (FORWARD, EVALUATION):
        yield Change(
            name="half precision",
            advice="Make or load the weights in bfloat16. They are float32, and are not trained.",
            location=parts[0].location,
            replay=keeping(0.5, lambda part: part.role == "parameters" or is_passing(part)),
            changes="results",
        )


def loading_in_place(situation: Situation) -> Iterator[Change]:
    def is_loaded(part: PeakPart) -> bool:
        is_copy = part.role not in _OF_THE_MODEL and part.operation == "load"
        is_torchs = not part.library or reading.is_from(part, "torch")
        return is_copy and is_torchs and part.activity == LOADING

    parts = situation.parts(is_loaded, 2 * NOTABLE)
    # Later than that, `del` frees it.
    if not parts or situation.peak.activity != LOADING or not situation.most("parameters"):
        return
    if reading.framework(situation, parts) != "torch":
        return
    on_the_host = "mmap=True, and load_state_dict assign=True"
    how = on_the_host if situation.device == HOST else 'map_location="cpu"'
    yield Change(
        name="loading in place",
        advice=f"Give torch.load {how}, so that the weights are not there twice.",
        location=parts[0].location,
        replay=keeping(0, is_loaded),
    )


def sharding(situation: Situation) -> Iterator[Change]:
    """A job with one device is told so only if its model's own memory leaves no room."""
    size = sum(map(situation.most, _OF_THE_MODEL))
    is_too_large = situation.room_bytes is not None and size > 0.75 * situation.room_bytes
    ranks = situation.ranks if situation.ranks > 1 else _SOME_DEVICES
    if "sharding" in situation.techniques or situation.device == HOST:
        return
    is_replicated = situation.ranks > 1 and situation.trains
    if not (is_replicated or is_too_large) or size < 4 * NOTABLE * situation.peak.bytes:
        return
    parts = situation.parts(lambda part: part.role in _OF_THE_MODEL)
    blocks = max(situation.block_counts, default=0)
    how = {"torch": ", with fully_shard on each block", "jax": ", with a NamedSharding"}
    whose = f"the job's {ranks} ranks" if situation.ranks > 1 else f"{ranks} devices"

    def replay(moment: Moment) -> Iterator[PeakPart]:
        is_shared = keeping(1 / ranks, lambda p: p.role in _OF_THE_MODEL or p.activity == OPTIMIZER)
        yield from is_shared(moment)
        # One block's whole weights and the next one's, and the gradients of one.
        if moment.activity in (FORWARD, BACKWARD):
            yield PeakPart(bytes=3 * situation.most("parameters") // blocks, role="parameters")

    yield Change(
        name="sharding",
        advice=f"Shard the weights, gradients and optimizer state over {whose}"
        f"{how.get(reading.framework(situation, parts) or '', '')}.",
        location=next((part.location for part in parts if part.role == "parameters"), None),
        replay=replay if blocks else None,
        changes="speed",
        is_drastic=situation.ranks == 1,
    )


def donation(situation: Situation) -> Iterator[Change]:
    """The evidence is a call whose results replace its arguments: `state = step(state)`."""
    programs = {each.subject: each for each in situation.events(Compilation) if each.output_bytes}
    for program in programs.values():
        size = min(program.output_bytes or 0, program.argument_bytes or 0)
        call = _CALL.match((program.location and program.location.source) or "")
        targets, arguments = (re.findall(r"[\w.]+", call[n]) if call else [] for n in (1, 2))
        replaced = [name for name in targets if name in arguments]
        held = situation.parts(lambda part: part.role not in ("baseline", "native"))
        if replaced and size >= NOTABLE * situation.peak.bytes and total(held) >= 1.8 * size:
            yield _donating(program, replaced, size / total(held))


def _donating(program: Compilation, names: list[str], share: float) -> Change:
    return Change(
        name="donation",
        advice=f"Donate {' and '.join(names)} to {program.subject}, with donate_argnums in jax.jit,"
        " so that its results take the memory of the arguments that they replace.",
        location=program.location,
        replay=keeping(1 - share, lambda part: part.role not in ("baseline", "native")),
    )
