"""Scoring each choice from the model's output, and the loss on those scores."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

ABSENT_CHOICE = -10000.0


def choice_scores(output: Tensor, scored: Sequence[Sequence[int]], length_penalty: float) -> Tensor:
    """Sum the values of the scored tokens into [examples, choices]. `scored` counts the tokens of each choice."""
    counts = [count for example in scored for count in example]
    sums = pad_sequence(list(output.flatten().split(counts)), batch_first=True).sum(1)
    scores = sums / torch.tensor(counts, device=output.device) ** length_penalty
    by_example = list(scores.split([len(example) for example in scored]))
    return pad_sequence(by_example, batch_first=True, padding_value=ABSENT_CHOICE)


def summed_loss(scores: Tensor, labels: Tensor, kind: str) -> Tensor:
    """Return the `--loss-func` of that `kind`, summed over the examples."""
    labels = labels.to(scores.device)
    gold = scores.gather(1, labels.unsqueeze(1))
    if kind == "hinge":
        return (1 + scores - gold).clamp(min=0).scatter(1, labels.unsqueeze(1), 0.0).sum()
    if kind == "generative":
        return -gold.sum()
    cross_entropy = F.cross_entropy(scores, labels, reduction="sum")
    return cross_entropy - gold.sum() if kind == "mix" else cross_entropy
