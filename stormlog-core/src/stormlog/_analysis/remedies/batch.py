"""Remedies for what grows with the batch or the sequence."""

import math
from collections.abc import Callable, Iterator

import attrs

from stormlog._analysis.peak.occasion import larger_input
from stormlog._analysis.remedies import reading
from stormlog._analysis.remedies.data import is_gathered
from stormlog._analysis.remedies.heap import with_the_heap
from stormlog._model import repeats
from stormlog._model.origins.activities import EVALUATION
from stormlog._model.peak import Moment, PeakPart
from stormlog._model.records import Location
from stormlog._model.remedies import Change, Situation, is_passing, scaled, total
from stormlog._plugins.remedies import fits

# Of the growing parts whose shapes are known, so much must be made of whole batches.
_OF_THE_BATCH = 0.6
_MOST_SPLITS = 64


def smaller_batch(situation: Situation) -> Iterator[Change]:
    grows = _growth_test(situation)
    parts = situation.parts(grows, 2 * reading.NOTABLE)
    if not any(part.activity in reading.IN_A_MODEL for part in parts):
        return
    size = _batch_size(situation, parts)
    if size == 1:
        yield from _shorter_sequence(situation, parts, grows)
        return
    # An even split keeps the effective batch as it is, and any batch can be halved again and again.
    counts = range(2, min(size or _MOST_SPLITS, _MOST_SPLITS) + 1)
    splits = [n for n in counts if (size and size % n == 0) or n.bit_count() == 1]
    changes = [_split(situation, parts, grows, size, count) for count in splits]
    if not situation.is_short:
        yield changes[0]
        return
    peaks = [situation.after([change]) for change in changes]
    # If none is enough, the one beyond which little more is gained.
    most = peaks[-1] + 0.1 * (situation.peak.bytes - peaks[-1])
    enough = [change for change, peak in zip(changes, peaks, strict=True) if fits(situation, peak)]
    yield enough[0] if enough else next(c for c, p in zip(changes, peaks, strict=True) if p <= most)


def _growth_test(situation: Situation) -> Callable[[PeakPart], bool]:
    weights = {
        tuple(sorted(part.shape))
        for part in situation.peak.parts
        if part.shape and part.role == "parameters"
    }

    def grows(part: PeakPart) -> bool:
        # Autocast's copies of the weights, and their gradients on the way.
        is_weight = part.shape is not None and tuple(sorted(part.shape)) in weights
        is_of_a_pass = part.activity in (None, *reading.IN_A_MODEL)
        return is_passing(part) and is_of_a_pass and not (is_weight or is_gathered(part))

    return grows


def _batch_size(situation: Situation, parts: list[PeakPart]) -> int | None:
    """The job's own setting, or else the least first dimension, if the arrays bear it out."""
    shaped = [part for part in parts if part.shape]
    firsts = {part.shape[0] for part in shaped if part.shape}
    # A batch of sequences is often flattened.
    inputs = {
        s[0] for s in reading.named_shapes(situation) if s[1:] and firsts & {s[0], s[0] * s[1]}
    }
    inputs -= reading.widths(situation)
    kind = "eval" if situation.peak.activity == EVALUATION else "train"
    trainers = {s.values.get(f"per_device_{kind}_batch_size", 0) for s in situation.settings} - {0}
    loaders = {s.values.get("batch_size", 0) for s in situation.settings} - {0}
    own = sorted(trainers or loaders, reverse=True)
    large = {p.shape[0] for p in shaped if p.shape and p.bytes >= reading.NOTABLE * total(shaped)}

    def is_borne_out(size: int) -> bool:
        whole = total(part for part in shaped if part.shape and part.shape[0] % size == 0)
        return whole >= _OF_THE_BATCH * total(shaped)

    # Of several loaders, only the arrays can tell which one is meant.
    only = own if len(own) == 1 else []
    sizes = (*(n for n in own if n in firsts | inputs), *sorted(large | inputs), *only)
    return next((size for size in sizes if size and is_borne_out(size)), None)


def _split(
    situation: Situation,
    parts: list[PeakPart],
    grows: Callable[[PeakPart], bool],
    size: int | None,
    count: int,
) -> Change:
    smaller = size and math.ceil(size / count)
    kept = smaller / size if size and smaller else 1 / count
    is_evaluation = reading.is_evaluation(situation, situation.peak)
    has_optimizer = situation.trains or situation.settings_of("optimizer")
    accumulates = bool(has_optimizer) and not is_evaluation
    pairs = (size, size) if size not in reading.widths(situation) else ()
    has_pairs = any(part.shape == pairs for part in parts)

    def share(part: PeakPart) -> float:
        is_input = part.role == "other arrays" and part.shape is not None and len(part.shape) > 1
        is_input = is_input and repeats.array_bytes(part) == part.bytes
        if grows(part) or (is_input and part.shape and part.shape[0] == size):
            return kept ** (2 if part.shape == pairs else 1)
        return 1

    def replay(moment: Moment) -> Iterator[PeakPart]:
        # Each has a batch size of its own.
        is_meant = reading.is_evaluation(situation, moment) == is_evaluation or not situation.trains
        yield from scaled(moment, share) if is_meant else moment.parts
        # From the second part of a batch on, the gradients of the first are there.
        if accumulates and is_meant and moment.activity in reading.IN_A_MODEL:
            there = total(part for part in moment.parts if part.role == "gradients")
            yield PeakPart(bytes=situation.most("gradients") - there, role="gradients")

    what = "evaluation batch" if is_evaluation else "batch"
    to = f"from {size:,} to {smaller:,}" if size else "by half" if count == 2 else f"to 1/{count}"
    advice = f"Lower the {what} size {to}{_how(situation, count, accumulates)}."
    if has_pairs:
        advice += " Each sample then meets fewer others."
    change = Change(
        name="a smaller batch",
        advice=advice,
        location=_batch_line(situation, parts, size, is_evaluation),
        replay=replay,
        changes="results" if has_pairs else "speed",
    )
    return with_the_heap(situation, change, kept)


def _how(situation: Situation, count: int, accumulates: bool) -> str:
    if not accumulates:
        has_setting = situation.settings_of("TrainingArguments")
        return ", with per_device_eval_batch_size" if has_setting else ""
    for each in situation.settings:
        for name in ("gradient_accumulation_steps", "accumulate_grad_batches"):
            if name in each.values:
                return f", and set {name}={each.values[name] * count} to keep each step's samples"
    if "accumulation" in situation.techniques:
        return f", and accumulate gradients over {count} times as many"
    return f", and accumulate gradients over {count} batches for each step"


def _batch_line(
    situation: Situation, parts: list[PeakPart], size: int | None, is_evaluation: bool
) -> Location | None:
    loaders = [s for s in situation.settings_of("DataLoader") if s.values.get("batch_size") == size]
    inputs = situation.parts(
        lambda p: p.shape and p.shape[0] == size and not (p.activity or p.module) and p.location
    )
    first = min(inputs, key=lambda part: part.location.line if part.location else 0, default=None)
    forward = reading.first_outside_backward(parts)
    call = reading.outermost_call(forward)
    # What lies below the model's call is its loss.
    is_input = first and first.location and call and first.location.line <= call.line
    return (
        reading.line_of(situation.settings_of("TrainingArguments"))
        or reading.line_of(loaders, is_last=is_evaluation)
        or (first.location if first and is_input else call)
    )


def _shorter_sequence(
    situation: Situation, parts: list[PeakPart], grows: Callable[[PeakPart], bool]
) -> Iterator[Change]:
    shapes = [part.shape for part in parts if part.shape and len(part.shape) == 3]
    if not shapes or (length := shapes[0][1]) < 2:
        return

    def share(part: PeakPart) -> float:
        return 0.5 ** max((part.shape or ())[-2:].count(length), 1) if grows(part) else 1

    yield Change(
        name="a shorter sequence",
        advice=f"The batch is one sample. Truncate its length from {length:,} to {length // 2:,}.",
        location=reading.outermost_call(parts[0]),
        replay=lambda moment: scaled(moment, share),
        changes="results",
    )


def one_large_input(situation: Situation) -> Iterator[Change]:
    """The job's other steps show what it needs without that input."""
    found = situation.recording and larger_input(
        situation.recording, situation.process, situation.device
    )
    if not found:
        return
    running = situation.peak.running
    change = Change(
        name="",
        advice="",
        location=reading.outermost_call(running) if running else None,
        measured_bytes=found.usual_bytes,
    )
    seen = f"{found.name} was {list(found.shape)}, and at other times {list(found.usual_shape)}"
    if found.shape[1:] == found.usual_shape[1:]:
        # After running out of memory, the largest batch that fits is the better answer.
        if situation.room_bytes:
            return
        advice = f"Split the largest batch into parts of {found.usual_shape[0]:,}: {seen}."
        yield attrs.evolve(change, name="a cap on the batch", advice=advice, changes="speed")
    else:
        advice = (
            "Batch by length, so that the longest samples go alone. Or truncate them, which changes"
            f" the results: {seen}."
        )
        yield attrs.evolve(change, name="batching by length", advice=advice, changes="speed")
