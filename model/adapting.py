"""Adapting pretrained weights to a new run's model: another head, more positions or more special tokens."""

import torch
from torch import Tensor

from mastercopy.glm_names import HEAD_PREFIXES
from mastercopy.live.state import LiveState
from mastercopy.sources.base import Source
from model.registry import family_of


class AdaptedSource(Source):
    """A pretrained source with the changes that the `live` model needs. `changes` describes them.

    Any other difference is left as it is, for strict loading to refuse.
    """

    def __init__(self, source: Source, live: LiveState, seed: int, copy_positions: bool) -> None:
        super().__init__(source.location)
        self._source = source
        self._live = live
        self._family = family_of(live.module.config)
        self._seed = seed
        self._copy_positions = copy_positions
        self.changes: list[str] = []
        self.tensors = dict(source.tensors)
        self._new_head = self._replace_head()
        self.widened = source.widened - set(self._new_head)
        for name in self._family.added_as_zeros(source.record.get("model", {})):
            if name in live.tensors and name not in self.tensors:
                self.tensors[name] = live.tensors[name]
                self.changes.append(f"added {name} as zeros")
        # Without a tokenizer, the source's vocabulary is not known to be a part of ours.
        for name in (*self._family.position_tables, *(self._family.word_tables if live.module.tokenizer else ())):
            if name in self.tensors and name in live.tensors:
                self._grow(name)

    def _replace_head(self) -> list[str]:
        """List the model's head in place of the source's, and return its tensors that must be drawn afresh."""
        old = {name: self.tensors.pop(name) for name in list(self.tensors) if name.startswith(HEAD_PREFIXES)}
        new = {name: info for name, info in self._live.tensors.items() if name.startswith(HEAD_PREFIXES)}
        self.tensors |= new
        if unused := [name for name in old if new.get(name) != old[name]]:
            self.changes.append(f"left out the old head: {', '.join(unused)}")
        if fresh := [name for name in new if old.get(name) != new[name]]:
            self.changes.append(f"started a new head: {', '.join(fresh)}")
        return fresh

    def _grow(self, name: str) -> None:
        old, new = self.tensors[name].shape, self._live.tensors[name].shape
        if new[0] > old[0] and new[1:] == old[1:]:
            self.tensors[name] = self._live.tensors[name]
            self.changes.append(f"grew {name} from {old[0]} to {new[0]} rows")

    @property
    def adds_values(self) -> bool:
        """Whether any value does not come from the source, and so is untrained."""
        return any(self._source.tensors.get(name) != info for name, info in self.tensors.items())

    def read(self, name: str) -> Tensor:
        shape = self.tensors[name].shape
        if name in self._new_head:
            return self._draw(name)
        if name not in self._source.tensors:
            return torch.zeros(shape)
        old = self._source.read(name)
        if tuple(old.shape) == shape:
            return old
        if name in self._family.word_tables:
            # A trained model's logits lie far from zero, so a row near zero would take over the softmax.
            added = old.mean(0) + 0.1 * self._draw(name)[len(old) :]
        elif self._copy_positions:
            added = old[torch.arange(len(old), shape[0]) % len(old)]
        else:
            added = self._draw(name)[len(old) :]
        return torch.cat([old, added])

    def _draw(self, name: str) -> Tensor:
        return self._family.initial_value(self._live.module, name, self.tensors[name].shape, self._seed)
