"""Counting a transformer's floating-point operations. A multiplication and an addition count as two."""

from data_utils.batching import PackedBatch
from kernels.sequences import SequenceInfo
from model.config import ModelConfig


def transformer_flops(config: ModelConfig, batch: PackedBatch, mlp_size: int, last_block_tokens: int) -> float:
    """Count the matrix products of a forward and a backward pass, with nothing frozen, recomputed or padded.

    After its attention, the last block works on `last_block_tokens` tokens.
    """
    hidden = config.hidden_size
    block_tokens = config.num_layers * len(batch.tokens)
    after_attention = block_tokens - len(batch.tokens) + last_block_tokens
    dense = block_tokens * 3 * hidden + after_attention * (hidden + 2 * mlp_size)
    attention = config.num_layers * 2 * sum(map(_visible_pairs, batch.sequences))
    if config.num_classes is not None:
        outputs = hidden + config.num_classes
    else:
        outputs = config.vocab_size if batch.label_ids is None else len(batch.label_ids)
    return 6.0 * hidden * (dense + attention + len(batch.scored) * outputs)


def _visible_pairs(sequence: SequenceInfo) -> int:
    """Count the pairs of a query and a key that it sees."""

    def causal(length: int) -> int:
        return length * (length + 1) // 2

    context, *ends = *sequence.branches, sequence.length
    endings = [end - start for start, end in zip(sequence.branches, ends, strict=True)]
    in_context = sequence.sep**2 + causal(context) - causal(sequence.sep)
    return in_context + sum(length * context + causal(length) for length in endings)
