"""The arithmetic that a batch needs: a multiplication and an addition count as two operations."""

from data_utils.batching import PackedBatch, SequenceInfo
from model.config import ModelConfig


def training_flops(config: ModelConfig, batch: PackedBatch) -> float:
    """The matrix products of a forward and a backward pass, with nothing frozen, recomputed or padded."""
    width, layers, tokens, scored = config.hidden_size, config.num_layers, len(batch.tokens), len(batch.scored)
    inner = config.encoder["intermediate_size"] if config.encoder else 4 * width
    # After its attention, our last layer works on the scored tokens alone.
    in_last_layer = tokens if config.encoder else scored
    dense = layers * tokens * 3 * width + ((layers - 1) * tokens + in_last_layer) * (width + 2 * inner)
    attention = layers * 2 * sum(map(_visible_pairs, batch.sequences))
    if config.num_classes is not None:
        outputs = width + config.num_classes
    else:
        outputs = config.vocab_size if batch.words is None else len(batch.words)
    return 6.0 * width * (dense + attention + scored * outputs)


def _visible_pairs(extent: SequenceInfo) -> int:
    def up_to(count: int) -> int:
        return count * (count + 1) // 2

    trunk, *ends = *extent.branches, extent.length
    endings = [end - start for start, end in zip(extent.branches, ends, strict=True)]
    return extent.sep**2 + up_to(trunk) - up_to(extent.sep) + sum(each * trunk + up_to(each) for each in endings)
