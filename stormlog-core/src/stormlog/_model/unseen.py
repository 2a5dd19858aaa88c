"""Add the moments of a step that no trace has, since the job died first or a sample missed them."""

from collections.abc import Iterator

import attrs

from stormlog._model import repeats
from stormlog._model.events import Settings
from stormlog._model.origins.activities import BACKWARD, FORWARD, OPTIMIZER
from stormlog._model.peak import Moment, PartRole, PeakPart
from stormlog._model.remedies import Situation, is_passing, keeping, total, with_parts

# The optimizers that keep two numbers for each weight.
ADAMS = ("Adam", "AdamW", "NAdam", "RAdam", "Adamax")


def completed(situation: Situation) -> Situation:
    if situation.has_died:
        at_death = _with_adams_state(situation, _with_all_blocks(situation))
        situation = attrs.evolve(situation, moments=(at_death, *situation.moments[1:]))
    moments = [*situation.moments, *_late_in_the_step(situation)]
    return attrs.evolve(
        situation,
        moments=tuple(sorted(moments, key=lambda each: -each.bytes)),
        techniques=situation.techniques | {*_shown([p for each in moments for p in each.parts])},
    )


def _shown(parts: list[PeakPart]) -> Iterator[str]:
    """The techniques that show in the parts, where no census has named them."""
    if any("checkpoint(" in (call.source or "") for p in parts if p.module for call in p.stack):
        yield "checkpointing"
    if any(part.role == "activations" and "16" in (part.dtype or "") for part in parts):
        yield "low_precision"


def _with_all_blocks(situation: Situation) -> Moment:
    """A forward pass that died in its tenth block of forty would have kept four times as much."""
    peak = situation.peak
    name = peak.running and repeats.stack_of(peak.running)
    kinds = repeats.kinds_of(repeats.repeated_activations(peak).get(name, ()) if name else ())
    # If a block keeps several of every large kind, or a longer list is meant, this falls short.
    reached = repeats.fewest(kinds) if peak.activity != BACKWARD else 0
    blocks = next((count for count in situation.block_counts if count >= reached), 0)
    if reached < 2 or not blocks:
        return peak
    each = [part for kind in kinds if (kind.count or reached) > reached / 2 for part in kind.parts]
    return with_parts(peak, keeping(blocks / reached, each.__contains__)(peak))


def _trained_bytes(situation: Situation) -> int:
    sizes = (each.values.get("trained_bytes", 0) for each in situation.settings_of("optimizer"))
    return min(max(sizes, default=0), situation.most("parameters"))


def _first_adam(situation: Situation) -> Settings | None:
    """That of a job that died before it had finished a step."""
    adams = (each for each in situation.settings_of("optimizer") if each.name in ADAMS)
    return next(adams, None) if situation.has_died and not situation.steps else None


def _with_adams_state(situation: Situation, moment: Moment) -> Moment:
    """From the second step on, all of it is there at every moment."""
    state = total(part for part in moment.parts if part.role == "optimizer state")
    whole = 2 * _trained_bytes(situation)
    if not (_first_adam(situation) and whole):
        return moment
    others = (part for part in moment.parts if part.role != "optimizer state")
    own = PeakPart(bytes=whole, role="optimizer state", activity=OPTIMIZER)
    # What a first step held beyond that as it failed looks like state, since it was never freed.
    rest = PeakPart(bytes=state - whole, role="temporaries", activity=OPTIMIZER)
    return with_parts(moment, (*others, own, rest))


def _late_in_the_step(situation: Situation) -> Iterator[Moment]:
    """At the end of the backward pass the activations are gone, and every gradient is there."""
    peak, trained, adam = situation.peak, _trained_bytes(situation), _first_adam(situation)
    is_in_a_step = any(
        p.activity in (FORWARD, BACKWARD, OPTIMIZER) for p in peak.parts if is_passing(p)
    )
    if not ((situation.trains or trained) and (is_in_a_step or peak.activity == OPTIMIZER)):
        return
    parts = [part for part in peak.parts if not is_passing(part)]

    def missing(role: PartRole, size: int, activity: str) -> PeakPart:
        there = total(part for part in parts if part.role == role)
        return PeakPart(bytes=max(size, situation.most(role)) - there, role=role, activity=activity)

    def moment(activity: str, *more: PeakPart) -> Moment:
        empty = Moment(bytes=0, parts=(), running=PeakPart(activity=activity))
        return with_parts(empty, (*parts, *more))

    parts.append(missing("gradients", trained, BACKWARD))
    parts.append(missing("optimizer state", 0, OPTIMIZER))
    yield moment(BACKWARD)
    # On a GPU, Adam by default takes the roots of all of its second moments at once.
    is_on_a_gpu = situation.device.startswith("cuda")
    if adam and is_on_a_gpu and adam.values.get("foreach", 1) and not adam.values.get("fused"):
        yield moment(OPTIMIZER, PeakPart(bytes=trained, role="temporaries", activity=OPTIMIZER))
