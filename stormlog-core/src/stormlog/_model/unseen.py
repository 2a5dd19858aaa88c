"""Add the moments of a step that no trace has, since the job died first or a sample missed them."""

from collections.abc import Iterator

import attrs

from stormlog._model import repeats
from stormlog._model.origins.activities import BACKWARD, FORWARD, OPTIMIZER
from stormlog._model.peak import Moment, PeakPart
from stormlog._model.remedies import Situation, is_passing, keeping, total, with_parts

# The optimizers that keep two numbers for each weight.
ADAMS = ("Adam", "AdamW", "NAdam", "RAdam", "Adamax")


def completed(situation: Situation) -> Situation:
    moments = list(situation.moments)
    if situation.has_died:
        moments[0] = _with_all_blocks(situation)
    moments += _late_in_the_step(situation)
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


def _late_in_the_step(situation: Situation) -> Iterator[Moment]:
    """At the end of the backward pass the activations are gone, and every gradient is there."""
    peak, optimizers = situation.peak, situation.settings_of("optimizer")
    if not (situation.trains or optimizers) or peak.activity not in (FORWARD, BACKWARD, OPTIMIZER):
        return
    trained = max((each.values.get("trained_bytes", 0) for each in optimizers), default=0)
    trained = min(trained, situation.most("parameters"))
    parts = [part for part in peak.parts if not is_passing(part)]

    def missing(role: str, size: int, **fields: str) -> PeakPart:
        there = total(part for part in parts if part.role == role)
        return PeakPart(bytes=max(size, situation.most(role)) - there, role=role, **fields)  # type: ignore[arg-type]

    parts.append(missing("gradients", trained, activity=BACKWARD))
    is_adam = any(each.name in ADAMS for each in optimizers)
    is_to_come = situation.has_died and not situation.steps and is_adam
    parts.append(missing("optimizer state", 2 * trained * is_to_come, activity=OPTIMIZER))
    yield with_parts(Moment(bytes=0, parts=(), running=PeakPart(activity=BACKWARD)), parts)
