"""What all tasks that score a row with a head or a pattern have in common. An export needs only this."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_utils.batching import PackedBatch, pack, share_context
from mastercopy import MastercopyError
from mastercopy.runtime.device import to_device
from model.backbone import ModelOutput
from tasks.choices.dataset import Dataset
from tasks.choices.encoding import Encoding, Text
from tasks.task import Task

ABSENT_CHOICE = -10000.0
# The values of `problem_type` in Transformers' configs.
SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


class RowTask(Task):
    dataset: Dataset
    encoding: Encoding
    length_penalty = 0.0
    problem_type: str | None = None

    def batch(self, examples: Sequence[Sequence[Text]]) -> tuple[PackedBatch, Callable[[ModelOutput], Tensor]]:
        """Pack examples into a batch. Also return a function that maps the model's output to choice scores."""
        sums_tokens = self.encoding.sums_tokens
        shares_context = sums_tokens and self.framing.shares_context
        samples = [[self.encoding.sample(text) for text in choices] for choices in examples]
        packed = chain.from_iterable(map(share_context, samples) if shares_context else samples)
        scored = [[len(sample.scored) for sample in choices] for choices in samples]

        def scores(output: Any) -> Tensor:
            if not sums_tokens and not self.dataset.has_own_choices:
                return output.logits
            return choice_scores(output.log_probs if sums_tokens else output.logits, scored, self.length_penalty)

        return pack(list(packed), self.encoding.label_ids), scores


def activated(scores: Tensor, problem_type: str | None) -> Tensor:
    """Turn scores, [..., outputs], into what is reported: probabilities, or a regression's values."""
    if problem_type == REGRESSION:
        return scores
    return scores.sigmoid() if problem_type == MULTI_LABEL else scores.softmax(-1)


def nan_error(where: str) -> MastercopyError:
    return MastercopyError(f"{where}: the model's scores are NaN. In fp16, try --bf16 or --fp32-modules.")


def choice_scores(output: Tensor, scored: Sequence[Sequence[int]], length_penalty: float) -> Tensor:
    """Sum per-token scores into [examples, choices]. `scored` holds each choice's number of tokens."""
    # One gather, padded with zeros, serves all choices, so kernel launches do not grow with the batch size.
    counts = pad_sequence([torch.tensor(example) for example in scored], batch_first=True)
    is_scored = torch.arange(int(counts.max())) < counts.unsqueeze(2)
    indices = (is_scored.flatten().cumsum(0) * is_scored.flatten()).view(is_scored.shape)
    indices, counts = (to_device(each, output.device) for each in (indices, counts))
    sums = F.pad(output.flatten(), (1, 0)).index_select(0, indices.flatten()).view(indices.shape).sum(2)
    return (sums / counts.clamp(min=1) ** length_penalty).masked_fill(counts == 0, ABSENT_CHOICE)
