"""Reading and writing Transformers' GPT-2: its tensor names, its settings and its tokenizer."""

import re
from typing import Any

from torch import Tensor

from data_utils.vocabularies import kind_for_gpt2
from mastercopy import CheckpointError
from mastercopy.checkpoint.source import Source, TensorInfo, View
from mastercopy.formats.exports.tensors import write_tensors
from model.export.folder import Export, head_name, head_size
from model.family import HuggingFaceModel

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


def gpt2_name(ours: str, source: Source) -> str:
    """Return the name that one of our tensors has in Transformers' GPT-2, alone or under our head."""
    layer, _, kind = ours.rpartition(".")
    if layer.endswith((".lora_A", ".lora_B")):
        return f"{gpt2_name(layer, source)}.{kind}"
    body = "model" if head_size(source) else "transformer"
    theirs = {our_layer: their_layer for their_layer, our_layer in _GPT2_NAMES.items()}
    if in_block := re.fullmatch(r"transformer\.layers\.(\d+)\.(.+)", layer):
        return f"{body}.h.{in_block[1]}.{theirs[in_block[2]]}.{kind}"
    return head_name(ours) or f"{body}.{theirs[layer]}.{kind}"


def is_transposed_in_gpt2(ours: str) -> bool:
    """Return whether GPT-2 stores one of our tensors transposed, as its Conv1D layers do."""
    return ours.endswith(".weight") and (".attention." in ours or ".mlp." in ours)


class GPT2Reader(HuggingFaceModel):
    """A Hugging Face GPT-2, under our names."""

    def our_name(self, theirs: str) -> str | None:
        if theirs == "lm_head.weight" or theirs.endswith((".attn.bias", ".attn.masked_bias")):
            return None
        match = re.fullmatch(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)\.(weight|bias)", theirs)
        if match is None or match[2] not in _GPT2_NAMES:
            return theirs
        block = f"transformer.layers.{match[1]}." if match[1] else ""
        return f"{block}{_GPT2_NAMES[match[2]]}.{match[3]}"

    def is_transposed(self, name: str) -> bool:
        return is_transposed_in_gpt2(name)

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        for key, supported in _GPT2_ARITHMETIC.items():
            if config.get(key, supported[0]) not in supported:
                raise CheckpointError(f"{self.location} has {key} = {config[key]!r}; it must be {supported[0]!r}.")
        shape = {ours: config[theirs] for ours, theirs in GPT2_SIZES.items()} | {"block_lm": False}
        return {"model": shape, **self.describe_tokenizer(kind_for_gpt2(self.location), "gpt2")}


class _Transposed(View):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        for name, (shape, dtype) in source.tensors.items():
            self.tensors[name] = TensorInfo(shape[::-1] if is_transposed_in_gpt2(name) else shape, dtype)

    def read(self, name: str) -> Tensor:
        return self.inner.read(name).T if is_transposed_in_gpt2(name) else self.inner.read(name)


def write_gpt2(export: Export) -> None:
    source = export.source
    write_tensors(_Transposed(source), {gpt2_name(name, source): name for name in source.tensors}, export.folder)
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "activation_function": "gelu_new"}
    export.write_left_to_right(config | {theirs: export.shape[ours] for ours, theirs in GPT2_SIZES.items()})
