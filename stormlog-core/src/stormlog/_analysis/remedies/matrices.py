"""Remedies for one huge intermediate result: logits, attention scores, or all pairs."""

import re
from collections.abc import Iterable, Iterator

from stormlog._analysis.remedies import reading
from stormlog._analysis.remedies.heap import with_the_heap
from stormlog._analysis.remedies.reading import NOTABLE
from stormlog._model import repeats
from stormlog._model.origins.activities import BACKWARD, EVALUATION
from stormlog._model.peak import Moment, PeakPart
from stormlog._model.records import HOST
from stormlog._model.remedies import Change, Situation, is_passing, keeping, total

_CHUNKS = 8
_LOSS = re.compile(r"cross_?entropy|log_softmax|nll_loss|CausalLMLoss|MaskedLMLoss", re.IGNORECASE)
_IN_CHUNKS = re.compile(r"\.chunk\(|\.split\(|chunked|chunks")
_HEAD = re.compile(r"(?:^|[._])(?:head|logits|vocab\w*|unembed\w*)$|predictions\.decoder$")
_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)
_OF_SCORES = re.compile(r"softmax|masked_fill|baddbmm")
_FUSED = re.compile(r"scaled_dot_product|sdpa|flash|efficient_attention")
_LEAST_CLASSES, _LEAST_LENGTH, _LEAST_PAIRED = 500, 128, 1000


def _names(part: PeakPart) -> str:
    """Of its operation and the innermost calls."""
    calls = [call.function or "" for call in part.stack[-2:]]
    return " ".join([part.operation or "", *calls])


def _has_softmax(part: PeakPart) -> bool:
    innermost = "".join(call.source or "" for call in part.stack[-1:])
    return "softmax" in f"{part.operation} {innermost}"


def _is_square(part: PeakPart, least: int) -> bool:
    shape = part.shape or ()
    return len(shape) >= 2 and shape[-1] == shape[-2] >= least


def chunked_loss(situation: Situation) -> Iterator[Change]:
    def is_loss(part: PeakPart) -> bool:
        is_wide = not part.shape or part.shape[-1] >= _LEAST_CLASSES
        return is_passing(part) and is_wide and bool(_LOSS.search(_names(part)))

    losses = situation.parts(lambda part: is_loss(part) and not is_pairs(situation, part), NOTABLE)
    calls = (c for each in situation.moments for p in each.parts if is_loss(p) for c in p.stack)
    if not losses or any(_IN_CHUNKS.search(call.source or "") for call in calls):
        return
    shapes = [p.shape for p in losses if p.shape] + [
        p.shape for p in situation.peak.parts if p.shape and _HEAD.search(p.module or "")
    ]
    classes = max((shape[-1] for shape in shapes), default=None)
    weights = {p.shape for p in situation.peak.parts if p.role == "parameters"}

    size = max(part.each_bytes or 0 for part in losses)

    def is_logits(part: PeakPart) -> bool:
        if part.shape:
            return part.shape[-1] == classes and part.shape[::-1] not in weights
        is_as_large = part.each_bytes is not None and part.each_bytes in (size, size // 2)
        return is_as_large or (bool(_HEAD.search(part.module or "")) and part.activity != BACKWARD)

    def replay(moment: Moment) -> Iterable[PeakPart]:
        own = [p for p in moment.parts if is_passing(p) and (is_loss(p) or is_logits(p))]
        # Samples do not tell what a backward pass is at, but it is at the loss while that is whole.
        if total(filter(is_loss, own)) > total(losses) / 2:
            own += [p for p in moment.parts if _is_of_backward(p) and not (p.shape or p.module)]
        return keeping(1 / _CHUNKS, own.__contains__)(moment)

    forward = reading.first_outside_backward(losses)
    is_trained = situation.trains and forward.activity != EVALUATION
    how = _recomputed(situation, losses) if is_trained else ""
    other = ", with use_liger_kernel=True" if situation.settings_of("TrainingArguments") else ""
    change = Change(
        name="a chunked loss",
        advice=f"Compute the logits and the loss together in {_CHUNKS} chunks of rows{how}, or use"
        f" a fused linear cross-entropy{other}.",
        location=forward.location,
        replay=replay,
    )
    yield with_the_heap(situation, change, 1 / _CHUNKS)


def _recomputed(situation: Situation, parts: list[PeakPart]) -> str:
    """Or autograd would keep every piece."""
    if "checkpointing" in situation.techniques:
        return ", each recomputed as the blocks are"
    tools = {"jax": "jax.checkpoint", "tensorflow": "tf.recompute_grad"}
    return f", each under {tools.get(reading.framework(situation, parts) or '', 'checkpoint()')}"


def _is_of_backward(part: PeakPart) -> bool:
    return part.role == "temporaries" and part.activity == BACKWARD


def fused_attention(situation: Situation) -> Iterator[Change]:
    def is_in_attention(part: PeakPart) -> bool:
        names = f"{part.module} {_names(part)}"
        return is_passing(part) and bool(_ATTENTION.search(names))

    def is_square(part: PeakPart) -> bool:
        # A mask has one head, and the fused kernels need it too.
        heads = (part.shape or ())[-3:-2]
        return _is_square(part, _LEAST_LENGTH) and heads not in ((), (1,)) and is_passing(part)

    if situation.parts(lambda part: _FUSED.search(_names(part))):
        return
    squares = situation.parts(is_square)
    modules = {(part.location, part.module) for part in squares}
    softmaxes = situation.parts(lambda part: is_in_attention(part) and _has_softmax(part))
    size = max((part.each_bytes or 0 for part in softmaxes), default=0)

    def is_scores(part: PeakPart) -> bool:
        if part.shape:
            return is_square(part)
        if size and part.each_bytes:
            is_alike = part.each_bytes == size or bool(_OF_SCORES.search(part.operation or ""))
            return is_alike and (is_in_attention(part) or _is_of_backward(part))
        is_beside = (part.location, part.module) in modules and part.operation != "linear"
        is_named = _OF_SCORES.search(_names(part)) or "eager_attention" in _names(part)
        return is_in_attention(part) and bool(is_beside or is_named)

    parts = situation.parts(is_scores, NOTABLE)
    if not any(is_in_attention(part) or _OF_SCORES.search(_names(part)) for part in parts):
        return
    how = {
        "torch": "torch.nn.functional.scaled_dot_product_attention",
        "jax": 'jax.nn.dot_product_attention(implementation="cudnn")',
        "tensorflow": "flash_attention=True in Keras's attention layers",
    }.get(reading.framework(situation, parts) or "", "a flash attention kernel")
    how = 'attn_implementation="sdpa"' if reading.is_from(parts[0], "transformers") else how
    # Only PyTorch has such a kernel for the CPU.
    if situation.device == HOST and reading.framework(situation, parts) != "torch":
        return
    largest = max(kind.each_bytes or 0 for kind in repeats.kinds_of(parts))

    def replay(moment: Moment) -> Iterable[PeakPart]:
        own = [part for part in moment.parts if is_scores(part)]
        # The scores' gradients, of which no size is known.
        near = {None, *(part.module for part in parts)}
        unnamed = [p for p in moment.parts if _is_of_backward(p) and not repeats.array_bytes(p)]
        unnamed = [part for part in unnamed if part.module in near]
        is_theirs = total(own) > total(parts) / 2 and total(unnamed) >= 0.8 * largest > 0
        return keeping(0, (own + unnamed * is_theirs).__contains__)(moment)

    yield Change(
        name="fused attention",
        advice=f"Use fused attention, which never stores the scores: {how}.",
        location=parts[0].location,
        replay=replay,
    )


def is_pairs(situation: Situation, part: PeakPart) -> bool:
    shape = part.shape or ()
    if len(shape) not in (2, 3) or min(shape[:2]) < _LEAST_PAIRED:
        return False
    others = reading.named_shapes(situation)
    lengths = {each[0] for each in others if each and each[:2] != shape[:2]}
    # A variable's square array, with no array as long beside it, is data.
    if not (lengths >= {*shape[:2]} or (shape[0] == shape[1] and shape not in others)):
        return False
    # Several of one size that a variable keeps are data, such as images.
    is_one = part.role == "other arrays" and part.bytes <= 2 * (repeats.array_bytes(part) or 0)
    is_made = (is_passing(part) or is_one) and part.activity in (None, *reading.IN_A_MODEL)
    has_head = any(_HEAD.search(each.module or "") for each in situation.peak.parts)
    return is_made and not has_head and shape[1] not in reading.widths(situation)


def pairs_in_blocks(situation: Situation) -> Iterator[Change]:
    parts = situation.parts(lambda part: is_pairs(situation, part), 3 * NOTABLE)
    if not (parts and (shape := parts[0].shape)):
        return
    functions = {part.location.function for part in parts if part.location} - {"<module>"}
    lines = {part.location for part in parts}

    def is_of_them(part: PeakPart) -> bool:
        is_near = part.location in lines or (part.location and part.location.function in functions)
        return part.shape == shape or bool(not part.shape and is_near and is_passing(part))

    has_graph = any(part.activity == BACKWARD or part.role == "activations" for part in parts)
    how = _recomputed(situation, parts) if has_graph else ", and keep only what you need of each"
    yield Change(
        name="pairs in blocks",
        advice=f"Compute this {shape[0]:,} by {shape[1]:,} matrix in {_CHUNKS} blocks of"
        f" rows{how}.",
        location=min(filter(None, lines), key=lambda each: each.line, default=None),
        replay=keeping(1 / _CHUNKS, is_of_them),
    )
