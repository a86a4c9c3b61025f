"""Reading and writing Transformers' GPT-2: its tensor names, its settings and its tokenizer."""

import re
from typing import Any

from torch import Tensor

from mastercopy.checkpoint.source import Source, TensorInfo, View
from mastercopy.formats.exports.tensors import write_tensors
from model.export.folder import Export, head_name, head_size
from model.reader import HuggingFaceModel, NotOurs, has_own_output_layer

GPT2_NAMES = {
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
    "add_cross_attention": (False,),
    "reorder_and_upcast_attn": (False,),
    "is_causal": (True,),
}
_GPT2_SIZES = {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "vocab_size": "vocab_size",
}


def gpt2_name(ours: str, source: Source) -> str:
    """Return a tensor's name in Transformers' GPT-2, with or without a classifier head."""
    layer, _, kind = ours.rpartition(".")
    if layer.endswith((".lora_A", ".lora_B")):
        return f"{gpt2_name(layer, source)}.{kind}"
    body = "model" if head_size(source) else "transformer"
    theirs = {our_layer: their_layer for their_layer, our_layer in GPT2_NAMES.items()}
    if in_block := re.fullmatch(r"transformer\.layers\.(\d+)\.(.+)", layer):
        return f"{body}.h.{in_block[1]}.{theirs[in_block[2]]}.{kind}"
    return head_name(ours) or f"{body}.{theirs[layer]}.{kind}"


def _is_transposed_in_gpt2(name: str) -> bool:
    """Return whether GPT-2 stores this tensor transposed, as its Conv1D layers do."""
    return name.endswith(".weight") and (".attention." in name or ".mlp." in name)


class GPT2Reader(HuggingFaceModel):
    is_transposed = staticmethod(_is_transposed_in_gpt2)

    def our_name(self, theirs: str) -> str | None:
        if theirs == "lm_head.weight" or theirs.endswith((".attn.bias", ".attn.masked_bias")):
            return None
        match = re.fullmatch(r"(?:transformer\.|model\.)?(?:h\.(\d+)\.)?(.+)\.(weight|bias)", theirs)
        if match is None or match[2] not in GPT2_NAMES:
            return theirs
        block = f"transformer.layers.{match[1]}." if match[1] else ""
        return f"{block}{GPT2_NAMES[match[2]]}.{match[3]}"

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        for key, supported in _GPT2_ARITHMETIC.items():
            if config.get(key, supported[0]) not in supported:
                raise NotOurs(f"has {key} = {config[key]!r}")
        if config.get("n_inner") not in (None, 4 * config["n_embd"]):
            raise NotOurs(f"has n_inner = {config['n_inner']}")
        if has_own_output_layer(self.files, self.their_names.get("word_embeddings.weight")):
            raise NotOurs("has an lm_head of its own")
        shape = {ours: config[theirs] for ours, theirs in _GPT2_SIZES.items()} | {"block_lm": False}
        return {"model": shape, **self.describe_tokenizer()}


class _Transposed(View):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        for name, (shape, dtype) in source.tensors.items():
            self.tensors[name] = TensorInfo(shape[::-1] if _is_transposed_in_gpt2(name) else shape, dtype)

    def read(self, name: str) -> Tensor:
        return self.inner.read(name).T if _is_transposed_in_gpt2(name) else self.inner.read(name)


def write_gpt2(export: Export) -> None:
    source = export.source
    write_tensors(_Transposed(source), {gpt2_name(name, source): name for name in source.tensors}, export.folder)
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "activation_function": "gelu_new"}
    export.write_left_to_right(config | {theirs: export.shape[ours] for ours, theirs in _GPT2_SIZES.items()})
