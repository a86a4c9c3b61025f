"""From the model's output to a score for each choice, and from the scores to a loss."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

ABSENT_CHOICE = -10000.0


def choice_scores(output: Tensor, scored: Sequence[Sequence[int]], length_penalty: float) -> Tensor:
    """[examples, choices], from one value for each scored place. `scored` counts the places of each choice."""
    counts = [count for example in scored for count in example]
    sums = pad_sequence(list(output.flatten().split(counts)), batch_first=True).sum(1)
    scores = sums / torch.tensor(counts, device=output.device) ** length_penalty
    return pad_sequence(
        list(scores.split([len(example) for example in scored])), batch_first=True, padding_value=ABSENT_CHOICE
    )


def summed_loss(scores: Tensor, labels: Tensor, kind: str) -> Tensor:
    gold = scores.gather(1, labels.unsqueeze(1))
    if kind == "hinge":
        return (1 + scores - gold).clamp(min=0).scatter(1, labels.unsqueeze(1), 0.0).sum()
    if kind == "generative":
        return -gold.sum()
    cross_entropy = F.cross_entropy(scores, labels, reduction="sum")
    return cross_entropy - gold.sum() if kind == "mix" else cross_entropy
