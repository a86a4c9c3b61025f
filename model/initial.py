"""A model's first weights: freshly drawn, or a pretrained model's, grown to fit.

Each value depends on the seed and the tensor's name alone, so it is the same under any layout.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from mastercopy.glm_names import HEAD_PREFIXES, is_decayed
from mastercopy.sources.base import Source, TensorInfo
from model.config import ModelConfig
from mpu.random import derive_seed

STD = 0.02
WORDS = "word_embeddings.weight"
POSITIONS = "transformer.position_embeddings.weight"
BLOCK_POSITIONS = "transformer.block_position_embeddings.weight"


def fresh_value(name: str, shape: tuple[int, ...], config: ModelConfig, seed: int) -> Tensor:
    if not is_decayed(name):
        return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
    feeds_residual = name.endswith(("attention.dense.weight", "dense_4h_to_h.weight"))
    std = STD / (2 * config.num_layers) ** 0.5 if feeds_residual else STD
    return torch.empty(shape).normal_(std=std, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


class Fitted(Source):
    """A pretrained source with the changes that a new run may ask for. `changes` lists them.

    Anything else that differs is left as it is, for strict loading to refuse.
    """

    def __init__(
        self,
        source: Source,
        wanted: Mapping[str, TensorInfo],
        config: ModelConfig,
        seed: int,
        copy_positions: bool,
        may_add_words: bool,
    ) -> None:
        super().__init__(source.location)
        self._source, self._config, self._seed, self._copy_positions = source, config, seed, copy_positions
        self.widened = set(source.widened)
        self.changes: list[str] = []
        self.tensors = dict(source.tensors)
        self._new: set[str] = set()
        self._fit_head(wanted)
        if config.encoder is None:
            self._fit_tables(wanted, may_add_words)

    def _fit_head(self, wanted: Mapping[str, TensorInfo]) -> None:
        old, new = ({n: i for n, i in of.items() if n.startswith(HEAD_PREFIXES)} for of in (self.tensors, wanted))
        if unused := [name for name in old if new.get(name) != old[name]]:
            self.changes.append(f"left out the old head: {', '.join(unused)}")
        if absent := [name for name in new if old.get(name) != new[name]]:
            self.changes.append(f"started a new head: {', '.join(absent)}")
        self.tensors = {name: info for name, info in self.tensors.items() if name not in old} | new
        self._new.update(absent)
        self.widened -= self._new

    def _fit_tables(self, wanted: Mapping[str, TensorInfo], may_add_words: bool) -> None:
        recorded = self._source.record.get("model", {})
        if BLOCK_POSITIONS in wanted and BLOCK_POSITIONS not in self.tensors and recorded.get("block_lm") is False:
            self.tensors[BLOCK_POSITIONS] = wanted[BLOCK_POSITIONS]
            self._new.add(BLOCK_POSITIONS)
            self.changes.append("added a block-position table of zeros")
        # Rows for words are added only where the source's tokenizer is known to be a part of ours.
        for name in (POSITIONS, BLOCK_POSITIONS, *([WORDS] if may_add_words else [])):
            if name in wanted and name in self.tensors:
                (rows, *width), (old_rows, *old_width) = wanted[name].shape, self.tensors[name].shape
                if rows > old_rows and width == old_width:
                    self.tensors[name] = wanted[name]
                    self.changes.append(f"grew {name} from {old_rows} to {rows} rows")

    @property
    def adds_values(self) -> bool:
        return any(self._source.tensors.get(name) != info for name, info in self.tensors.items())

    def read(self, name: str) -> Tensor:
        shape = self.tensors[name].shape
        if name in self._new:
            return torch.zeros(shape) if name == BLOCK_POSITIONS else self._fresh(name)
        old = self._source.read(name)
        if tuple(old.shape) == shape:
            return old
        if name == WORDS:
            # A trained model's logits lie far from zero, so a row near zero would take over the softmax.
            added = old.mean(0) + 0.1 * self._fresh(name)[len(old) :]
        elif self._copy_positions:
            added = old[torch.arange(len(old), shape[0]) % len(old)]
        else:
            added = self._fresh(name)[len(old) :]
        return torch.cat([old, added])

    def _fresh(self, name: str) -> Tensor:
        return fresh_value(name, self.tensors[name].shape, self._config, self._seed)
