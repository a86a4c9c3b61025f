"""Samples, and packed batches: samples laid end to end without padding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data_utils.vocabularies import FIRST, SECOND, Frame
from mastercopy.runtime.device import pinned, to_device
from ops.packed_attention import SequenceInfo

Ids = NDArray[np.int64]
Tokens = Sequence[int] | Ids


def ids(values: Any) -> Ids:
    return np.asarray(values, dtype=np.int64)


def prompt_tokens(start: int, stop: int) -> Ids:
    """Return the negative ids that stand for continuous-prompt vectors `start` to `stop` in a `Sample`."""
    return ~np.arange(start, stop, dtype=np.int64)


@dataclass(frozen=True)
class Sample:
    """One input sequence for the model. See `SequenceInfo` for `sep` and `branches`.

    A negative token id (see `prompt_tokens`) stands for a vector of the continuous prompt.
    """

    tokens: Ids
    positions: Ids
    block_positions: Ids
    sep: int
    scored: Ids  # [scored]: indices of the tokens whose output is needed; an index may repeat
    targets: Ids  # [scored]: the token id that each scored position should predict
    branches: tuple[int, ...] = ()

    @staticmethod
    def left_to_right(text: Tokens, first_target: int = 1) -> "Sample":
        """Make a causal sample that predicts each token of `text` from index `first_target` on."""
        tokens = ids(text)
        positions = np.arange(len(tokens) - 1)
        scored = positions[first_target - 1 :][tokens[first_target:] >= 0]  # prompt vectors are never targets
        return Sample(tokens[:-1], positions, 0 * positions, 0, scored, tokens[scored + 1])

    @staticmethod
    def bidirectional(text: Tokens, read_at: int = 0) -> "Sample":
        """Make a sample in which all tokens see each other, and only index `read_at` is scored."""
        positions = np.arange(len(text))
        return Sample(ids(text), positions, 0 * positions, len(text), ids([read_at]), ids([0]))

    @staticmethod
    def in_frame(frame: Frame, first: Tokens, second: Tokens = ()) -> "Sample":
        """Make a bidirectional sample of texts between special tokens. Its block positions are the token types."""
        parts = [ids({FIRST: first, SECOND: second}.get(token, [token])) for token, _ in frame]
        types = np.repeat([kind for _, kind in frame], list(map(len, parts)))
        return replace(Sample.bidirectional(np.concatenate(parts)), block_positions=ids(types))

    def scoring_last(self, count: int) -> "Sample":
        return replace(self, scored=self.scored[-count:], targets=self.targets[-count:])


@dataclass(frozen=True)
class PackedBatch:
    """The model's input: samples concatenated without padding. `scored` indexes the three [tokens] fields."""

    tokens: Tensor
    positions: Tensor
    block_positions: Tensor
    sequences: tuple[SequenceInfo, ...]
    scored: Tensor
    targets: Tensor | None  # if None, the model returns logits instead of the targets' log-probabilities
    label_ids: Tensor | None = None  # if set, the model computes logits for these token ids only
    label_smoothing: float = 0.0
    sums_losses: bool = False  # return only the summed loss, which is cheaper than per-token losses
    prompt_places: Tensor | None = None  # [2, count]: indices into `tokens`, and the prompt vector for each

    def to(self, device: torch.device) -> "PackedBatch":
        return self._map(lambda tensor: to_device(tensor, device))

    def pinned(self) -> "PackedBatch":
        """Return the batch in pinned memory, from which `to` copies straight to a GPU."""
        return self._map(pinned)

    def _map(self, function: Callable[[Tensor], Any]) -> "PackedBatch":
        return replace(self, **{name: function(each) for name, each in vars(self).items() if isinstance(each, Tensor)})


def pack(samples: Sequence[Sample], label_ids: Sequence[int] | None = None) -> PackedBatch:
    def joined(arrays: Iterable[Ids]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays)))

    starts = np.cumsum([0, *(len(sample.tokens) for sample in samples)])
    tokens = np.concatenate([sample.tokens for sample in samples])
    places = np.flatnonzero(tokens < 0)
    return PackedBatch(
        tokens=torch.from_numpy(tokens.clip(min=0)),
        positions=joined(sample.positions for sample in samples),
        block_positions=joined(sample.block_positions for sample in samples),
        sequences=tuple(SequenceInfo(len(sample.tokens), sample.sep, sample.branches) for sample in samples),
        scored=joined(sample.scored + start for sample, start in zip(samples, starts, strict=False)),
        targets=joined(sample.targets for sample in samples),
        label_ids=None if label_ids is None else torch.tensor(label_ids),
        prompt_places=torch.from_numpy(np.stack([places, ~tokens[places]])) if len(places) else None,
    )


def share_context(choices: Sequence[Sample]) -> list[Sample]:
    """Merge consecutive samples with a common prefix into a branched sample, so the prefix is computed once.

    The scored tokens keep their order.
    """
    groups: list[tuple[int, list[Sample]]] = []
    for sample in choices:
        shared = min(groups[-1][0], _common_start(groups[-1][1][0], sample)) if groups else 0
        if shared >= max(sample.sep, len(sample.tokens) // 4, 1):
            groups[-1] = shared, [*groups[-1][1], sample]
        else:
            groups.append((len(sample.tokens), [sample]))
    return [group[0] if len(group) == 1 else _branched(shared, group) for shared, group in groups]


def _common_start(one: Sample, other: Sample) -> int:
    if one.sep != other.sep:
        return 0
    n = min(len(one.tokens), len(other.tokens))
    differs = (one.tokens[:n] != other.tokens[:n]) | (one.positions[:n] != other.positions[:n])
    differs |= one.block_positions[:n] != other.block_positions[:n]
    return int(differs.argmax()) if differs.any() else n


def _branched(shared: int, group: list[Sample]) -> Sample:
    def joined(rows: list[Ids]) -> Ids:
        return np.concatenate([rows[0][:shared], *(row[shared:] for row in rows)])

    starts = np.cumsum([shared, *(len(sample.tokens) - shared for sample in group[:-1])]).tolist()
    scored = [s.scored + (s.scored >= shared) * (start - shared) for s, start in zip(group, starts, strict=True)]
    targets = np.concatenate([sample.targets for sample in group])
    tokens, positions = joined([s.tokens for s in group]), joined([s.positions for s in group])
    block_positions = joined([s.block_positions for s in group])
    branches = tuple(starts) if len(tokens) > shared else ()  # one-token answers add no input tokens
    return Sample(tokens, positions, block_positions, group[0].sep, np.concatenate(scored), targets, branches)
