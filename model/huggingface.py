"""Hugging Face models, read under our names."""

import re
from abc import abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor

from mastercopy.errors import CheckpointError
from mastercopy.hub import model_file
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import HuggingFaceFiles, read_json

_GPT2_NAMES = {
    "wte": "word_embeddings",
    "wpe": "transformer.position_embeddings",
    "ln_f": "transformer.final_layernorm",
    "ln_1": "input_layernorm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense",
    "ln_2": "post_attention_layernorm",
    "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}
_GPT2_ARITHMETIC: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}


GPT2_SIZES = {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "vocab_size": "vocab_size",
}


def gpt2_name(ours: str) -> str:
    layer, _, kind = ours.rpartition(".")
    match = re.fullmatch(r"transformer\.layers\.(\d+)\.(.+)", layer)
    theirs = next(key for key, name in _GPT2_NAMES.items() if name == (match[2] if match else layer))
    return f"transformer.{f'h.{match[1]}.' if match else ''}{theirs}.{kind}"


def is_transposed_in_gpt2(ours: str) -> bool:
    return ours.endswith(".weight") and (".attention." in ours or ".mlp." in ours)


def _config_of(files: HuggingFaceFiles) -> dict[str, Any]:
    path = None if Path(files.location).is_file() else model_file(files.location, "config.json")
    return read_json(path) if path else {}


def has_our_names(files: HuggingFaceFiles) -> bool:
    return _config_of(files).get("model_type") in _READERS


def under_our_names(files: HuggingFaceFiles) -> Source:
    if not has_our_names(files):
        raise CheckpointError(
            f"{files.location} has no config.json of a GPT-2, BERT or RoBERTa. "
            "Give one of those, or a checkpoint's folder."
        )
    config = _config_of(files)
    return _READERS[config["model_type"]](files, config)


class _HuggingFaceModel(Source):
    kind = "Hugging Face model"

    def __init__(self, files: HuggingFaceFiles, config: dict[str, Any]) -> None:
        super().__init__(files.location)
        self._files = files
        self._theirs = {ours: theirs for theirs in self._files.tensors if (ours := self._our_name(theirs))}
        for ours, theirs in self._theirs.items():
            shape = files.tensors[theirs].shape
            self.list_stored(ours, shape[::-1] if self._is_transposed(ours) else shape, files.stored_as[theirs])
        try:
            self.record = self._describe(config)
        except KeyError as error:
            raise CheckpointError(f"the config.json of {files.location} lacks {error}.") from error

    @abstractmethod
    def _our_name(self, theirs: str) -> str | None:
        """None for what is no weight of the backbone."""

    @abstractmethod
    def _describe(self, config: dict[str, Any]) -> dict[str, Any]: ...

    def _is_transposed(self, name: str) -> bool:
        return False

    def _tokenizer(self, default: str) -> dict[str, Any]:
        has_own = any(model_file(self.location, file) for file in ("tokenizer.json", "vocab.json", "vocab.txt"))
        kind = "BertWordPieceTokenizer" if default.startswith("bert") else "GPT2BPETokenizer"
        # Without files of its own the usual vocabulary is only a guess, which flags may overrule.
        return {
            "tokenizer" if has_own else "usual_tokenizer": {
                "type": kind,
                "vocabulary": self.location if has_own else default,
            }
        }

    def read(self, name: str) -> Tensor:
        tensor = self._files.read(self._theirs[name])
        return tensor.T.contiguous() if self._is_transposed(name) else tensor


class _GPT2(_HuggingFaceModel):
    def _our_name(self, theirs: str) -> str | None:
        if theirs == "lm_head.weight" or theirs.endswith((".attn.bias", ".attn.masked_bias")):
            return None
        match = re.fullmatch(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)\.(weight|bias)", theirs)
        if match is None or match[2] not in _GPT2_NAMES:
            return theirs
        return f"{f'transformer.layers.{match[1]}.' if match[1] else ''}{_GPT2_NAMES[match[2]]}.{match[3]}"

    def _is_transposed(self, name: str) -> bool:
        return is_transposed_in_gpt2(name)

    def _describe(self, config: dict[str, Any]) -> dict[str, Any]:
        for key, supported in _GPT2_ARITHMETIC.items():
            if config.get(key, supported[0]) not in supported:
                raise CheckpointError(
                    f"{self.location} has {key} = {config[key]!r}; only {supported[0]!r} is supported."
                )
        shape = {ours: config[theirs] for ours, theirs in GPT2_SIZES.items()} | {"block_lm": False}
        return {"model": shape, **self._tokenizer("gpt2")}


class _Encoder(_HuggingFaceModel):
    def _our_name(self, theirs: str) -> str | None:
        name = re.sub(r"^(bert|roberta)\.", "", theirs).replace(".gamma", ".weight").replace(".beta", ".bias")
        if name.startswith("pooler.dense."):
            return name.replace("pooler.dense", "pool_layer")
        if name.startswith(("cls.", "lm_head.", "classifier.")) or name.endswith("_ids"):
            return None
        return f"bert.{name}"

    def _describe(self, config: dict[str, Any]) -> dict[str, Any]:
        kind = config["model_type"]
        shape = {
            "num_layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "num_attention_heads": config["num_attention_heads"],
            # RoBERTa counts positions from 2.
            "max_position_embeddings": config["max_position_embeddings"] - 2 * (kind == "roberta"),
            "vocab_size": config["vocab_size"],
            "block_lm": False,
            "encoder": config,
        }
        return {"model": shape, **self._tokenizer("bert-base-uncased" if kind == "bert" else kind)}


_READERS: dict[str | None, Any] = {"gpt2": _GPT2, "bert": _Encoder, "roberta": _Encoder}
