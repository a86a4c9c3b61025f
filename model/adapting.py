"""Adapting pretrained weights to a model with a new head, prompt or adapter, or with more positions or tokens."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.errors import some_of
from mastercopy.formats.glm_names import HEAD_OUTPUTS, HEAD_PREFIXES, MASKED_HEAD_PREFIX, PROMPT_PREFIX
from mastercopy.live.state import LiveState
from model.backbone import LoraConfig, PromptConfig
from model.registry import family_of
from model.tuning import lora


class AdaptedSource(Source):
    """Pretrained weights, altered to fit the `live` model. `changes` describes each alteration for the log.

    Strict loading refuses any other difference.
    """

    def __init__(
        self, source: Source, live: LiveState, seed: int, copy_positions: bool, keeps_head: bool = True
    ) -> None:
        super().__init__(source.location)
        self._live = live
        self._config = live.module.config
        self._recorded = source.record.get("model", {})
        self._family = family_of(self._config)
        self._seed = seed
        self._copy_positions = copy_positions
        self.changes: list[str] = []
        self.merges_adapter = LoraConfig.recorded(self._recorded) not in (None, self._config.lora)
        if self.merges_adapter:
            source = lora.merged(source)
            self.changes.append("merged its LoRA adapters into the weights")
        self._source = source
        self.tensors = dict(source.tensors)
        self.readers = source.readers
        self.word_tables = self._family.word_tables(self._config)
        self.drawn = {
            *self._replace_head(keeps_head),
            *self._replace_masked_head(),
            *self._replace_prompt(),
            *self._add_adapters(),
        }
        self.widened = source.widened - self.drawn
        self.grown: list[str] = []  # names of the backbone's tensors that gain untrained values
        for name in self._family.added_as_zeros(self._recorded):
            if name in live.tensors and name not in self.tensors:
                self.tensors[name] = live.tensors[name]
                self.grown.append(name)
                self.changes.append(f"added {name} as zeros")
        # Grow the token embeddings only with a tokenizer, which ensures that the old ids keep their meaning.
        for name in (*self._family.position_tables, *(self.word_tables if live.module.tokenizer else ())):
            if name in self.tensors and name in live.tensors:
                self._grow(name)
        self.adds_untrained_values = any(source.tensors.get(name) != info for name, info in self.tensors.items())

    def _swap(self, prefixes: str | tuple[str, ...]) -> tuple[dict[str, TensorInfo], dict[str, TensorInfo]]:
        """Swap the source's entries under these prefixes for the live model's. Return the old and new entries."""
        old = {name: self.tensors.pop(name) for name in list(self.tensors) if name.startswith(prefixes)}
        new = {name: info for name, info in self._live.tensors.items() if name.startswith(prefixes)}
        self.tensors |= new
        return old, new

    def _replace_head(self, keeps_outputs: bool) -> list[str]:
        """Switch to the live model's classifier head. Return the names of the tensors that need initialising."""
        old, new = self._swap(HEAD_PREFIXES)
        kept = {name for name in old if new.get(name) == old[name]}
        kept -= set() if keeps_outputs else {name for name in old if name.startswith(HEAD_OUTPUTS)}
        if unused := [name for name in old if name not in kept]:
            self.changes.append(f"left out the old head: {', '.join(unused)}")
        if fresh := [name for name in new if name not in kept]:
            self.changes.append(f"started a new head: {', '.join(fresh)}")
        return fresh

    def _replace_masked_head(self) -> list[str]:
        """Keep an encoder's head for masked tokens only if the live model has one. Return the names that it lacks."""
        old, new = self._swap(MASKED_HEAD_PREFIX)
        self.tensors |= {name: info for name, info in old.items() if name in new}  # it may still have to grow
        if fresh := [name for name in new if name not in old]:
            self.changes.append(f"started a new head for masked tokens: {some_of(fresh, 2)}")
        return fresh

    def _replace_prompt(self) -> list[str]:
        """Keep the source's P-tuning prompt only if it matches exactly. Return the tensor names to initialise."""
        old, new = self._swap(PROMPT_PREFIX)
        if old == new and PromptConfig.recorded(self._recorded) in (None, self._config.prompt):
            self.changes += [f"kept its continuous prompt of {self._config.prompt.length} vectors"] if new else []
            return []
        if old:
            self.changes.append(f"left out the old continuous prompt: {some_of(old, 1)}")
        if new:
            self.changes.append(f"started a new continuous prompt of {self._config.prompt.length} vectors")
        return list(new)

    def _add_adapters(self) -> list[str]:
        """Register the live model's LoRA tensors that the source lacks. Return their names."""
        new = [name for name in self._live.tensors if lora.is_adapter_tensor(name) and name not in self.tensors]
        self.tensors |= {name: self._live.tensors[name] for name in new}
        if layers := sum(".lora_A." in name for name in new):
            self.changes.append(f"started LoRA adapters of rank {self._config.lora.rank} on {layers} layers")
        return new

    def _grow(self, name: str) -> None:
        old, new = self.tensors[name].shape, self._live.tensors[name].shape
        if new[0] > old[0] and new[1:] == old[1:]:
            self.tensors[name] = self._live.tensors[name]
            self.grown.append(name)
            self.changes.append(f"grew {name} from {old[0]} to {new[0]} rows")

    def streaming(self, moments: bool) -> AbstractContextManager[None]:
        return self._source.streaming(moments)

    def read(self, name: str) -> Tensor:
        shape = self.tensors[name].shape
        if name in self.drawn:
            return self._draw(name)
        if name not in self._source.tensors:
            return torch.zeros(shape)
        old = self._source.read(name)
        if tuple(old.shape) == shape:
            return old
        if name in self.word_tables:
            # New rows start near the mean row: a row near zero could dominate a trained model's softmax.
            added = old.mean(0) + 0.1 * self._draw(name)[len(old) :]
        elif self._copy_positions:
            added = old[torch.arange(len(old), shape[0]) % len(old)]
        else:
            added = self._draw(name)[len(old) :]
        return torch.cat([old, added])

    def _draw(self, name: str) -> Tensor:
        return self._family.initial_value(self._live.module, name, self.tensors[name].shape, self._seed)
