"""Sequences, and batches of them laid end to end without padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int64]


def ids(values: Any) -> Ids:
    return np.asarray(values, dtype=np.int64)


class SequenceInfo(NamedTuple):
    """Who sees whom in a sequence: a token sees the first `sep`, itself, and those before it.

    Alternative endings start at `branches`. Each sees what precedes the first, and not the others.
    """

    length: int
    sep: int = 0
    branches: tuple[int, ...] = ()


@dataclass(frozen=True)
class Sample:
    tokens: Ids
    positions: Ids
    block_positions: Ids
    sep: int
    scored: Ids  # the places whose output is wanted; one may be listed twice
    targets: Ids  # the token that each should predict
    branches: tuple[int, ...] = ()

    @staticmethod
    def left_to_right(text: Sequence[int] | Ids, first_target: int = 1) -> "Sample":
        """Predict each token of `text` from `first_target` on."""
        tokens = ids(text)
        places = np.arange(len(tokens) - 1)
        return Sample(tokens[:-1], places, np.zeros_like(places), 0, places[first_target - 1 :], tokens[first_target:])

    @staticmethod
    def bidirectional(text: Sequence[int] | Ids, read_at: int = 0) -> "Sample":
        places = np.arange(len(text))
        return Sample(ids(text), places, np.zeros_like(places), len(text), ids([read_at]), ids([0]))


@dataclass(frozen=True)
class PackedBatch:
    """The model's input. It gives, for each scored place, the log-probability of its target.

    With `words` it gives the logits of those tokens instead, and with no `targets` all the logits.
    """

    tokens: Tensor
    positions: Tensor
    block_positions: Tensor
    sequences: tuple[SequenceInfo, ...]
    scored: Tensor
    targets: Tensor | None
    words: Tensor | None = None
    label_smoothing: float = 0.0
    cache: Any = None  # a `KeyValueCache`, while text is being written

    def to(self, device: torch.device) -> "PackedBatch":
        tensors = {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Tensor)}
        moved: dict[str, Any] = {name: value.to(device, non_blocking=True) for name, value in tensors.items()}
        return replace(self, **moved)


def pack(samples: Sequence[Sample], words: Sequence[int] | None = None) -> PackedBatch:
    def joined(arrays: Iterable[Ids]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays)))

    starts = np.cumsum([0, *(len(sample.tokens) for sample in samples)])
    return PackedBatch(
        tokens=joined(sample.tokens for sample in samples),
        positions=joined(sample.positions for sample in samples),
        block_positions=joined(sample.block_positions for sample in samples),
        sequences=tuple(SequenceInfo(len(sample.tokens), sample.sep, sample.branches) for sample in samples),
        scored=joined(sample.scored + start for sample, start in zip(samples, starts, strict=False)),
        targets=joined(sample.targets for sample in samples),
        words=None if words is None else torch.tensor(words),
    )


def share_context(choices: Sequence[Sample]) -> list[Sample]:
    """Join neighbouring samples that begin alike into one with branches, so that their context runs once.

    The scored places keep their order.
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
    def joined(field: str) -> Ids:
        return np.concatenate([getattr(group[0], field)[:shared], *(getattr(s, field)[shared:] for s in group)])

    starts = np.cumsum([shared, *(len(sample.tokens) - shared for sample in group[:-1])]).tolist()
    scored = [
        np.where(s.scored < shared, s.scored, s.scored - shared + at) for s, at in zip(group, starts, strict=True)
    ]
    return Sample(
        joined("tokens"),
        joined("positions"),
        joined("block_positions"),
        group[0].sep,
        np.concatenate(scored),
        np.concatenate([sample.targets for sample in group]),
        tuple(starts),
    )
