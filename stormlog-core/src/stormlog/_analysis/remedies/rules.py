"""All of the built-in rules."""

from collections.abc import Iterator

from stormlog._analysis.remedies import activations, batch, data, directions, matrices, weights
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
    weights.fused_optimizer,
    weights.smaller_optimizer,
    weights.half_precision,
    weights.loading_in_place,
    weights.sharding,
    weights.donation,
    data.unused_variables,
    data.preallocation,
    data.loader_queue,
    data.fewer_workers,
    data.pipeline_buffers,
    data.gathered_predictions,
    directions.one_line_in_slices,
    directions.holding_less,
)


def changes_for(situation: Situation) -> Iterator[Change]:
    for rule in _RULES:
        yield from rule(situation)
