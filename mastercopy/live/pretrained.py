"""A Transformers model's weight files, presented with the names and shapes of the loaded model."""

from collections import defaultdict
from copy import deepcopy
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint.source import Source, View
from mastercopy.errors import CheckpointError
from mastercopy.formats.sources.originals import plain_name


class AsLoaded(View):
    """A view of weight files that renames, joins and splits tensors as Transformers does when it loads them.

    One conversion is held in memory at a time. The listed shape of a converted tensor is that of its first input.
    """

    def __init__(self, files: Source, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        super().__init__(files)
        self._model = model
        rules = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._inputs: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._first_output: dict[str, str] = {}
        own_names = {plain_name(name): True for name, _ in (*model.named_parameters(), *model.named_buffers())}
        for stored in sorted(files.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, own_names)
            if name not in own_names and stored in own_names:  # Transformers too ignores a rule that matches by mistake
                name, pattern = stored, None
            self._inputs[name].append((stored, pattern))
            targets = self._converters[pattern].target_patterns if pattern else [name]
            self._first_output |= {name.replace(targets[0], target): name for target in targets}
        origin = {name: self._inputs[first][0][0] for name, first in self._first_output.items()}
        self.tensors = {name: files.tensors[stored] for name, stored in origin.items()}
        self.stored_as = {name: files.stored_as[stored] for name, stored in origin.items()}
        self.widened = {name for name, stored in origin.items() if stored in files.widened}
        self._convert = lru_cache(1)(self._convert)  # type: ignore[method-assign]

    def read(self, name: str) -> Tensor:
        first = self._first_output[name]
        stored, pattern = self._inputs[first][0]
        if pattern is None:
            return self.inner.read(stored)
        try:
            value = self._convert(first, pattern)[name]
        except Exception as error:  # the conversions are each model's own code
            raise CheckpointError(f"{name} cannot be made from the tensors of {self.location} ({error!r}).") from error
        return (value[0] if isinstance(value, list) else value).contiguous()

    @torch.no_grad()
    def _convert(self, name: str, pattern: str) -> dict[str, Any]:
        converter = deepcopy(self._converters[pattern])
        converter.collected_tensors.clear()
        for stored, its_pattern in self._inputs[name]:
            converter.add_tensor(name, stored, its_pattern, self.inner.read(stored))
        return converter.convert(name, model=self._model, config=self._model.config)
