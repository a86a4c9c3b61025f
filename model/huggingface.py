"""Hugging Face models, read under our names."""

import json
import re
from abc import abstractmethod
from typing import Any

from torch import Tensor

from data_utils.hub import model_file
from mastercopy.errors import CheckpointError
from mastercopy.live.masters import HALF_DTYPES
from mastercopy.manifest import is_plain_name
from mastercopy.sources.base import Source, TensorInfo, stored_dtype
from mastercopy.tensorfile import TensorFiles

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


def open_huggingface(model: str) -> Source:
    config = _read_json(model, "config.json")
    kind = config.get("model_type")
    if kind not in _READERS:
        raise CheckpointError(
            f"{model} is a {kind!r} model. Give a GPT-2, or a BERT or RoBERTa with --pretrained-bert."
        )
    return _READERS[kind](model, config)


def _read_json(model: str, file: str) -> dict[str, Any]:
    path = model_file(model, file)
    if path is None:
        raise CheckpointError(f"{model} has no {file}.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is not a JSON object ({error}).") from error


def _weight_files(model: str) -> TensorFiles:
    if single := model_file(model, "model.safetensors"):
        return TensorFiles([single])
    if not model_file(model, "model.safetensors.index.json"):
        raise CheckpointError(f"{model} has no model.safetensors. Load it in Transformers and call save_pretrained.")
    paths = []
    for name in sorted(set(_read_json(model, "model.safetensors.index.json").get("weight_map", {}).values())):
        path = model_file(model, name) if is_plain_name(name) else None
        if path is None:
            raise CheckpointError(f"the index of {model} names {name!r}, which is not a file of that model.")
        paths.append(path)
    return TensorFiles(paths)


class _HuggingFaceModel(Source):
    kind = "Hugging Face model"

    def __init__(self, model: str, config: dict[str, Any]) -> None:
        super().__init__(model)
        self._files = _weight_files(model)
        self._theirs = {ours: theirs for theirs in self._files.tensors if (ours := self._our_name(theirs))}
        for ours, theirs in self._theirs.items():
            shape, dtype = self._files.tensors[theirs]
            self.tensors[ours] = TensorInfo(shape[::-1] if self._is_transposed(ours) else shape, stored_dtype(dtype))
            if dtype in HALF_DTYPES:
                self.widened.add(ours)
        try:
            self.record = self._describe(config)
        except KeyError as error:
            raise CheckpointError(f"the config.json of {model} lacks {error}.") from error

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
        tensor = self._files.read(self._theirs[name]).to(self.tensors[name].dtype)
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
        return name.endswith(".weight") and (".attention." in name or ".mlp." in name)

    def _describe(self, config: dict[str, Any]) -> dict[str, Any]:
        for key, supported in _GPT2_ARITHMETIC.items():
            if config.get(key, supported[0]) not in supported:
                raise CheckpointError(
                    f"{self.location} has {key} = {config[key]!r}; only {supported[0]!r} is supported."
                )
        shape = {
            "num_layers": config["n_layer"],
            "hidden_size": config["n_embd"],
            "num_attention_heads": config["n_head"],
            "max_position_embeddings": config["n_positions"],
            "vocab_size": config["vocab_size"],
            "block_lm": False,
        }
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
