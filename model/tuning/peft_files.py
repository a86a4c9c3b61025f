"""Reading a PEFT adapter as our own LoRA, so that it can be trained further."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from data_utils.huggingface_tokenizer import has_tokenizer
from data_utils.vocabularies import HUGGING_FACE
from mastercopy import CheckpointError
from mastercopy.checkpoint.source import View
from mastercopy.formats.imports.adapter import LORA_VARIANTS, PLAIN_STARTS
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, ADAPTER_FILES, HuggingFaceFiles, weight_files
from mastercopy.runtime.hub import at_revision, is_hub_name
from model.backbone import ModelConfig
from model.family import Family

_FACTOR = re.compile(r"(.+)(\.lora_[AB]\.weight)")
# Settings under which PEFT computes more than `weight + alpha / rank * B @ A`, or changes the base as it loads.
_NOT_PLAIN = (
    *LORA_VARIANTS,
    *("lora_bias", "rank_pattern", "alpha_pattern", "layer_replication"),
    *("alora_invocation_tokens", "trainable_token_indices", "megatron_config"),
)
_REMEDY = "Merge it into its base with PEFT's merge_and_unload, and give the result."


def base_of(files: HuggingFaceFiles, settings: Mapping[str, Any]) -> HuggingFaceFiles:
    """Open the model that an adapter applies to: the one in its own folder, or else the one that it names."""
    if not files.paths[0].name.startswith("adapter_"):
        return files
    name = str(settings.get("base_model_name_or_path") or "")
    if not (name and (Path(name).is_dir() or is_hub_name(name))):
        problem = f"{files.location} is an adapter for {name or 'no named model'}, which is not here"
        raise CheckpointError(f"{problem}. Correct base_model_name_or_path in its {ADAPTER_CONFIG}.")
    return HuggingFaceFiles(at_revision(name, settings.get("revision")))


class WithAdapter(View):
    """A Hugging Face model with a PEFT adapter's LoRA factors, and with the whole tensors that the adapter replaces."""

    def __init__(
        self, base: Any, files: HuggingFaceFiles, settings: Mapping[str, Any], family: Family, config: ModelConfig
    ) -> None:
        super().__init__(base)
        self.location = files.location
        self.kind = f"PEFT adapter on {'the model beside it' if base.location == files.location else base.location}"
        _refuse_unless_plain(files.location, settings)
        self._base = base
        self._adapter = HuggingFaceFiles(files.pinned, weight_files(files.pinned, kinds=ADAPTER_FILES))
        self._names = {ours: theirs for theirs in self._adapter.tensors if (ours := self._our_name(theirs))}
        self._transposed = set()
        for ours, theirs in self._names.items():
            shape = self._adapter.tensors[theirs].shape
            if not _FACTOR.fullmatch(ours) and base.is_transposed(ours):
                self._transposed.add(ours)
                shape = shape[::-1]
            self.list_stored(ours, shape, self._adapter.stored_as[theirs])

        rank = settings["r"]
        alpha = settings["lora_alpha"] * (math.sqrt(rank) if settings.get("use_rslora") else 1)
        layers = self._adapted_layers(list(family.lora_layers(config)))
        transposed = [layer for layer in layers if layer in family.transposed_layers(config)]
        lora = {"rank": rank, "alpha": float(alpha), "layers": layers, "transposed": transposed}
        rows = self.tensors[family.word_tables(config)[0]].shape[0]
        self.record = base.record | {"model": base.record["model"] | {"lora": lora, "vocab_size": rows}}
        if all(map(_FACTOR.fullmatch, self._names)) and base.location != files.location:
            self.record["base_model"] = base.name
        if base.location != files.location and has_tokenizer(files.pinned):
            self.record["tokenizer"] = {"type": HUGGING_FACE, "vocabulary": files.pinned}

    def _our_name(self, theirs: str) -> str | None:
        name = theirs.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if factor := _FACTOR.fullmatch(name):
            weight = self._base.our_name(f"{factor[1]}.weight")
            if weight not in self._base.tensors:
                raise CheckpointError(f"{self.location} adapts {factor[1]}, which its model lacks. {_REMEDY}")
            return weight.removesuffix(".weight") + factor[2]
        ours = self._base.our_name(name)
        if ours is None and not self._is_base_output(theirs):
            raise CheckpointError(f"{self.location} replaces {name}, which its model ties to the word table. {_REMEDY}")
        return ours

    def close(self) -> None:
        self._base.close()

    def _is_base_output(self, theirs: str) -> bool:
        """Return whether a saved output layer only repeats the word table, as PEFT saves after a resize."""
        names = (name for name in self._adapter.tensors if name != theirs and not _FACTOR.fullmatch(name))
        return any(self._adapter.read(name).equal(self._adapter.read(theirs)) for name in names)

    def _adapted_layers(self, known: list[str]) -> list[str]:
        adapted = {factor[1] for name in self._names if (factor := _FACTOR.fullmatch(name))}
        within_block = {path: re.split(r"\.\d+\.", path, maxsplit=1)[-1] for path in adapted}
        for path in sorted(path for path in adapted if within_block[path] not in known):
            raise CheckpointError(f"{self.location} adapts {path}, which is no linear layer of a block. {_REMEDY}")
        return [layer for layer in known if layer in within_block.values()]

    def read(self, name: str) -> Tensor:
        if name not in self._names:
            return self.inner.read(name)
        tensor = self._adapter.read(self._names[name])
        return tensor.T.contiguous() if name in self._transposed else tensor


def _refuse_unless_plain(location: str, settings: Mapping[str, Any]) -> None:
    unusual = [key for key in _NOT_PLAIN if settings.get(key)]
    unusual += ["init_lora_weights"] if settings.get("init_lora_weights") not in (None, *PLAIN_STARTS) else []
    unusual += [
        key for key in ("r", "lora_alpha") if not isinstance(settings.get(key), int | float) or settings[key] <= 0
    ]
    for key in ["peft_type"] if settings.get("peft_type") != "LORA" else unusual:
        value = f"{key} = {settings.get(key)!r:.60}"
        raise CheckpointError(f"the adapter in {location} has {value}, and is no plain LoRA. {_REMEDY}")
