"""All of the built-in rules."""

from collections.abc import Iterator

from stormlog._analysis.remedies import activations, batch, data, matrices, weights
from stormlog._model.remedies import Change, Situation

_RULES = (
    batch.smaller_batch,
    batch.one_large_input,
    activations.checkpointing,
    activations.no_grad,
    activations.mixed_precision,
    activations.offloading,
    matrices.chunked_loss,
    matrices.fused_attention,
    matrices.pairs_in_blocks,
    matrices.one_line_in_slices,
    weights.fused_optimizer,
    weights.smaller_optimizer,
    weights.sharding,
    weights.donation,
    data.unused_variables,
    data.preallocation,
    data.loader_queue,
    data.pipeline_buffers,
    data.gathered_predictions,
    data.reading_on_demand,
)


def changes_for(situation: Situation) -> Iterator[Change]:
    for rule in _RULES:
        yield from rule(situation)
