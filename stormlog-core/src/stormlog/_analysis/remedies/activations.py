"""Remedies for what the forward pass keeps."""

import math
import re
from collections.abc import Iterable, Iterator

from stormlog._analysis.remedies import reading
from stormlog._analysis.remedies.heap import with_the_heap
from stormlog._analysis.remedies.reading import NOTABLE
from stormlog._model import repeats
from stormlog._model.observations import Census
from stormlog._model.origins.activities import BACKWARD, EVALUATION, FORWARD
from stormlog._model.peak import Moment, PeakPart
from stormlog._model.records import HOST, Location
from stormlog._model.remedies import Change, Situation, is_passing, keeping, scaled, total

# What is smaller than this share of a block's activations is a mean or a mask, and not its input.
# Samples leave scraps that are larger than those.
_LEAST_INPUT_SHARE, _LEAST_SAMPLED_INPUT_SHARE = 1 / 256, 1 / 64
# A backward pass begins with all that its forward pass kept.
_WITHOUT_A_BACKWARD = 0.8
_STEADY_STEPS = _SEVERAL_BLOCKS = 3
_NONLINEAR = re.compile(r"elu|silu|tanh|norm|dropout|softmax")
# Autocast leaves these in float32.
_FULL_PRECISION = re.compile(r"norm|softmax|cross_entropy|loss|embedding|^(?:add|exp|log|pow|sum)")
_CHECKPOINTING = {
    "transformers": "with gradient_checkpointing_enable(), or gradient_checkpointing=True",
    "flax": "with Flax's remat",
    "keras": "with keras.remat",
    "torch": "with torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)",
    "jax": "with jax.checkpoint",
    "tensorflow": "with tf.recompute_grad",
}


def checkpointing(situation: Situation) -> Iterator[Change]:
    if "checkpointing" in situation.techniques or not _may_be_trained(situation):
        return
    stacks = repeats.repeated_activations(situation.peak)
    name = max(stacks, key=lambda each: total(stacks[each]), default=None)
    if total(parts := stacks.get(name, [])) < NOTABLE * situation.peak.bytes:
        return
    tool = "transformers" if reading.is_from(parts[0], "transformers") else None
    used = (parts[0].library and parts[0].library.name, reading.framework(situation, parts))
    how = next((_CHECKPOINTING[each] for each in used if each in _CHECKPOINTING), "")
    kinds = repeats.kinds_of(parts)
    counts = [repeats.fewest(kinds), *situation.block_counts[-1:] * bool(name)]
    blocks = min(filter(None, counts), default=0)
    if blocks == 1:
        return
    what, replay = f"each of {name}" if name else "each layer", None
    if blocks:
        saved, input_bytes = total(parts), _input_bytes(kinds, blocks)
        # Each segment keeps its input, and one at a time is run again.
        segments = round(math.sqrt(saved / input_bytes))
        if not tool and input_bytes * blocks > saved / 2:
            what = f"{name or 'the layers'} in {segments} segments"
            how = "with checkpoint_sequential" if "torch" in how else how
        else:
            segments = blocks
        origins = set(map(repeats.origin, parts))
        kept = min(segments * input_bytes / saved, 1)

        def replay(moment: Moment) -> Iterator[PeakPart]:
            yield from keeping(
                kept, lambda p: p.role == "activations" and repeats.origin(p) in origins
            )(moment)
            if _runs_again(moment, name):
                yield PeakPart(bytes=saved // segments, role="activations", activity=FORWARD)

    change = Change(
        name="checkpointing",
        advice=f"Checkpoint {what} {how}".rstrip() + ", for up to a third more compute.",
        location=(reading.trainers_line(situation) if tool else None) or _loop_over(parts[0]),
        replay=replay,
        changes="speed",
    )
    yield with_the_heap(situation, change)


def _input_bytes(kinds: list[repeats.Kind], blocks: int) -> float:
    """A block keeps its input too, which is taken to be the least of its arrays."""
    sizes = [kind.each_bytes or kind.bytes / blocks for kind in kinds]
    share = _LEAST_SAMPLED_INPUT_SHARE if kinds[0].parts[0].sampled else _LEAST_INPUT_SHARE
    least = share * sum(kind.bytes for kind in kinds) / blocks
    return min((size for size in sizes if size >= least), default=least)


def _runs_again(moment: Moment, name: str | None) -> bool:
    """While the loss's own arrays are there, the backward pass has not reached the blocks."""
    inside = name and moment.running and repeats.stack_of(moment.running) == name
    outside = (p for p in moment.parts if p.role == "activations" and repeats.stack_of(p) != name)
    is_at_the_loss = total(outside) > 3 * NOTABLE * moment.bytes and name is not None
    return bool(inside) or (moment.activity == BACKWARD and not is_at_the_loss)


def _loop_over(part: PeakPart) -> Location | None:
    """The line that calls the blocks: the user's outermost `forward`, if it calls another."""
    inside = [call for call in part.stack if call.source and call.function == "forward"]
    return inside[0] if len(inside) > 1 else reading.outermost_call(part)


def no_grad(situation: Situation) -> Iterator[Change]:
    parts = _needless_graph(situation)
    if not parts:
        return
    calls = {(part.location, part.activity) for part in parts}
    largest = max(kind.each_bytes or 0 for kind in repeats.kinds_of(parts))
    # An operation still needs its input and its result.
    working = 2 * largest or total(parts) // max(situation.block_counts, default=8)

    def is_of_the_pass(part: PeakPart) -> bool:
        """With what no census has labelled, and what the heap keeps beside it."""
        return is_passing(part) and (part.location, part.activity) in calls

    def replay(moment: Moment) -> Iterable[PeakPart]:
        live = total(p for p in moment.parts if is_of_the_pass(p) and p.role != "native")
        kept = 1 if moment.activity == BACKWARD else min(working / max(live, 1), 1)
        return keeping(kept, is_of_the_pass)(moment)

    advice = "Run this under torch.no_grad(): it builds a graph that no backward pass uses."
    if _may_be_trained(situation):
        advice = "The job has no optimizer. Unless it trains, run this under torch.no_grad()."
    yield Change(
        name="no_grad",
        advice=advice,
        location=reading.outermost_call(parts[0]),
        replay=replay,
    )


def _may_be_trained(situation: Situation) -> bool:
    """Whether a backward pass has come for the peak's graph, or might have."""
    if reading.is_evaluation(situation, situation.peak):
        return False
    if situation.trains:
        return not _needless_graph(situation)
    return situation.has_died and _modes(situation) != {0}


def _modes(situation: Situation) -> set[int | None]:
    return {each.values.get("training") for each in situation.settings_of("blocks")}


def _needless_graph(situation: Situation) -> list[PeakPart]:
    """The activations at the peak for which no backward pass has come."""
    parts = _graph(situation)
    if reading.framework(situation, parts) != "torch" or situation.peak.activity == BACKWARD:
        return []
    if not situation.trains:
        calls = " ".join(call.source or "" for part in parts for call in part.stack)
        # A census has seen the model, and so would have seen an optimizer.
        lacks_one = _modes(situation) and not situation.settings_of("optimizer")
        is_meant_to = ".backward(" in calls or not (lacks_one or _modes(situation) == {0})
        return [] if situation.has_died and is_meant_to else parts
    trained = reading.trained_calls(situation)
    backward = [each for each in situation.moments if each.activity == BACKWARD]
    is_lower = all(each.bytes < _WITHOUT_A_BACKWARD * situation.peak.bytes for each in backward)
    is_apart = trained and is_lower and situation.steps >= _STEADY_STEPS
    is_evaluation = reading.is_evaluation(situation, situation.peak)
    needless = [
        part
        for part in parts
        if reading.call_of(part) not in trained
        and (is_evaluation if part.activity == EVALUATION else is_apart)
    ]
    return needless if total(needless) >= 2 * NOTABLE * situation.peak.bytes else []


def _graph(situation: Situation) -> list[PeakPart]:
    """A history infers roles from lifetimes, so it takes a census or the blocks to show a graph."""
    inside = situation.parts(lambda p: is_passing(p) and repeats.stack_of(p), 2 * NOTABLE)
    # Only a graph keeps what is inside many blocks at once. A cache has their keys and values.
    kinds = (k for k in repeats.kinds_of(inside) if (k.count or 0) >= _SEVERAL_BLOCKS)
    if any(_NONLINEAR.search(kind.parts[0].operation or "") for kind in kinds):
        return situation.parts(lambda part: part in inside or part.role == "activations")
    censuses = [each for census in situation.events(Census) for each in census.devices]
    is_seen = not situation.recording or any(each.roles.get("activations") for each in censuses)
    return situation.parts(lambda part: is_seen and part.role == "activations", 2 * NOTABLE)


def mixed_precision(situation: Situation) -> Iterator[Change]:
    """Few CPUs compute quickly in half precision."""
    parts = situation.parts(_is_computed, 4 * NOTABLE)
    typed = [part for part in parts if part.dtype]
    is_float32 = total(part for part in typed if part.dtype == "float32") > 0.75 * total(typed)
    if situation.device == HOST or "low_precision" in situation.techniques or not is_float32:
        return
    name = reading.framework(situation, parts)
    how = {
        "torch": 'Run the forward pass under torch.autocast("cuda", torch.bfloat16)',
        "jax": "Compute in jnp.bfloat16, and keep the weights in float32",
        "tensorflow": 'Call keras.mixed_precision.set_global_policy("mixed_bfloat16")',
    }.get(name or "", "Compute in bfloat16")
    how = "Set bf16=True" if situation.settings_of("TrainingArguments") else how
    how = 'Set precision="bf16-mixed"' if situation.settings_of("Trainer") else how
    forward = reading.first_outside_backward(parts)
    copies = situation.most("parameters") // 2

    def share(part: PeakPart) -> float:
        stays = name == "torch" and _FULL_PRECISION.search(part.operation or "")
        return 0.5 if _is_computed(part) and part.dtype in (None, "float32") and not stays else 1

    def replay(moment: Moment) -> Iterator[PeakPart]:
        yield from scaled(moment, share)
        # The weights' copies in half precision are saved beside the activations.
        if any(part.role == "activations" for part in moment.parts):
            yield PeakPart(bytes=copies, role="other arrays")

    yield Change(
        name="mixed precision",
        advice=f"{how}. All is in float32 now.",
        location=reading.trainers_line(situation) or reading.outermost_call(forward),
        replay=replay,
        changes="results",
    )


def _is_computed(part: PeakPart) -> bool:
    return is_passing(part) and part.activity in reading.IN_A_MODEL


def offloading(situation: Situation) -> Iterator[Change]:
    parts = situation.parts(lambda part: part.role == "activations", 5 * NOTABLE)
    is_wanted = situation.room_bytes is not None and situation.device.startswith("cuda")
    if not (parts and is_wanted) or reading.framework(situation, parts) != "torch":
        return
    if "offloading" in situation.techniques or not _may_be_trained(situation):
        return
    # An operation's input and result are on the device all the same.
    largest = max(kind.each_bytes or 0 for kind in repeats.kinds_of(parts))
    kept = min(3 * largest / total(parts), 1)
    yield Change(
        name="offloading",
        advice="Offload the activations to the host's RAM, if it has room, by running the forward"
        " pass under torch.autograd.graph.save_on_cpu(). Each step then copies them twice.",
        location=reading.outermost_call(parts[0]),
        replay=keeping(kept, lambda part: part.role == "activations") if largest else None,
        changes="speed",
        is_drastic=True,
    )
