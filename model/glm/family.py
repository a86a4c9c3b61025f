"""The family of GPT-2 and GLM, and their Hugging Face files. THUDM's own code is never run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

import mpu
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BPE, CHINESE, find_vocabulary, kind_for_gpt2
from mastercopy import CheckpointError
from mastercopy.checkpoint.source import Source, TensorInfo, View
from mastercopy.formats.exports.tensors import write_json, write_tensors
from mastercopy.formats.sources.huggingface import HuggingFaceFiles, read_json
from mastercopy.runtime import ranks
from mastercopy.runtime.hub import model_file, optional_file
from model.backbone import ModelConfig, RunOptions
from model.export.folder import HEAD_NAMES, CardText, Export, head_name, head_size
from model.export.tokenizer import FIRST, SECOND, Template
from model.family import RUN_FLAGS, BlockSizes, Family, HuggingFaceModel
from model.framing import Framing
from model.glm.framing import GLMFraming
from model.glm.model import GLM, GLMModel
from mpu.layers import Embedding, Linear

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
_GPT2_SIZES = {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "vocab_size": "vocab_size",
}
# For each field of `ModelConfig`, its key and its default in THUDM's config.json.
_GLM_SIZES = {
    "num_layers": ("num_layers", 24),
    "hidden_size": ("hidden_size", 1024),
    "num_attention_heads": ("num_attention_heads", 16),
    "max_position_embeddings": ("max_sequence_length", 512),
    "vocab_size": ("vocab_size", 30592),
}
_TOKENIZERS = {
    "GLMRobertaTokenizer": TokenizerSpec(BPE, block_lm=True),
    "GLMGPT2Tokenizer": TokenizerSpec(BPE, block_lm=True, task_mask=True),
    "GLMChineseTokenizer": TokenizerSpec(CHINESE, block_lm=True, task_mask=True, fix_command_token=True),
}
_CHINESE_VOCABULARY = "cog-pretrain.model"
_ADDED_TOKENS = "added_tokens.json"
_UNUSED_IN_CHINESE = ("[UNUSED1]", "[UNUSED2]")  # they fill [UNK]'s id and a skipped id
_BLOCK_POSITIONS = "transformer.block_position_embeddings.weight"


def _gpt2_name(ours: str, source: Source) -> str:
    """Return a tensor's name in Transformers' GPT-2, with or without a classifier head."""
    layer, _, kind = ours.rpartition(".")
    if layer.endswith((".lora_A", ".lora_B")):
        return f"{_gpt2_name(layer, source)}.{kind}"
    body = "model" if head_size(source) else "transformer"
    theirs = {our_layer: their_layer for their_layer, our_layer in _GPT2_NAMES.items()}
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
        match = re.fullmatch(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.+)\.(weight|bias)", theirs)
        if match is None or match[2] not in _GPT2_NAMES:
            return theirs
        block = f"transformer.layers.{match[1]}." if match[1] else ""
        return f"{block}{_GPT2_NAMES[match[2]]}.{match[3]}"

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        for key, supported in _GPT2_ARITHMETIC.items():
            if config.get(key, supported[0]) not in supported:
                raise CheckpointError(f"{self.location} has {key} = {config[key]!r}; it must be {supported[0]!r}.")
        shape = {ours: config[theirs] for ours, theirs in _GPT2_SIZES.items()} | {"block_lm": False}
        return {"model": shape, **self.describe_tokenizer(kind_for_gpt2(self.location), "gpt2")}


class _Transposed(View):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        for name, (shape, dtype) in source.tensors.items():
            self.tensors[name] = TensorInfo(shape[::-1] if _is_transposed_in_gpt2(name) else shape, dtype)

    def read(self, name: str) -> Tensor:
        return self.inner.read(name).T if _is_transposed_in_gpt2(name) else self.inner.read(name)


def _write_gpt2(export: Export) -> None:
    source = export.source
    write_tensors(_Transposed(source), {_gpt2_name(name, source): name for name in source.tensors}, export.folder)
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "activation_function": "gelu_new"}
    export.write_left_to_right(config | {theirs: export.shape[ours] for ours, theirs in _GPT2_SIZES.items()})


class GLMReader(HuggingFaceModel):
    """One of THUDM's GLMs, such as glm-2b. A folder that differs from theirs is refused."""

    def our_name(self, theirs: str) -> str:
        ours = {their_layer: our_layer for our_layer, their_layer in HEAD_NAMES.items()}
        return head_name(theirs, ours) or theirs.removeprefix("glm.")

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        if config["block_position_encoding"] is not True:
            raise self._unlike("has a block_position_encoding that is not true")
        shape = {ours: config.get(theirs, default) for ours, (theirs, default) in _GLM_SIZES.items()}
        for ours, size in shape.items():
            if type(size) is not int or size < 1:
                raise self._unlike(f"has {_GLM_SIZES[ours][0]} = {size!r}")
        positions = shape["max_position_embeddings"] + 1
        rows = {"word_embeddings.weight": shape["vocab_size"], "transformer.position_embeddings.weight": positions}
        rows["transformer.block_position_embeddings.weight"] = positions
        for name, count in rows.items():  # loading would grow a short table in silence
            wanted = [count, shape["hidden_size"]]
            found = list(self.tensors[name].shape) if name in self.tensors else "nothing"
            if found != wanted:
                raise self._unlike(f"has {found} for {name}, where its config.json means {wanted}")
        return {"model": shape | {"block_lm": True}, "tokenizer": self._tokenizer().record(), "from_2021": True}

    def _tokenizer(self) -> Tokenizer:
        """Return the tokenizer of the class that the folder names, in the variant that has the folder's ids."""
        name = self._json("tokenizer_config.json").get("tokenizer_class")
        if not isinstance(name, str) or name not in _TOKENIZERS:
            raise self._unlike(f"has the tokenizer_class {name!r}, which is not one of {', '.join(_TOKENIZERS)}")
        usual = replace(_TOKENIZERS[name], vocabulary=self.location)
        if usual.type == CHINESE:
            path = model_file(self.location, _CHINESE_VOCABULARY)
            if path is None:
                raise self._unlike(f"has no {_CHINESE_VOCABULARY}")
            usual = replace(usual, vocabulary=str(path))
        vocabulary = find_vocabulary(usual.type, usual.vocabulary)
        first = Tokenizer(usual, vocabulary)
        if first.has_robertas_vocabulary != (name == "GLMRobertaTokenizer"):
            raise self._unlike(f"has a vocabulary that is not that of a {name}")
        added = self._json(_ADDED_TOKENS)
        added = {string: id for string, id in added.items() if string not in _UNUSED_IN_CHINESE}
        if "<|startofpiece|>" not in added:
            raise self._unlike(f"has no <|startofpiece|> in {_ADDED_TOKENS}")
        usual = replace(usual, task_mask="[gMASK]" in added, block_mask="[dBLOCK]" in added)
        for is_fixed in (usual.fix_command_token, not usual.fix_command_token):
            tokenizer = Tokenizer(replace(usual, fix_command_token=is_fixed), vocabulary)
            if added.items() <= tokenizer.command_ids.items():
                return tokenizer
        string = next(string for string, id in added.items() if first.command_ids.get(string) != id)
        raise self._unlike(f"gives {string} the id {added[string]} in {_ADDED_TOKENS}, which no GLM's tokenizer does")

    def _json(self, name: str) -> dict[str, Any]:
        path = optional_file(self.location, name)
        if path is None:
            raise self._unlike(f"has no {name}")
        return read_json(path)

    def _unlike(self, problem: str) -> CheckpointError:
        remedy = "Give a whole, unchanged folder, or the model's 2021 checkpoint with its flags"
        return CheckpointError(f"{self.location} {problem}, and so is unlike THUDM's GLMs of 2021 and 2022. {remedy}.")


def _glm_name(ours: str) -> str:
    return head_name(ours) or f"glm.{ours}"


def _write_glm(export: Export) -> None:
    source = export.source
    tokenizer = export.tokenizer
    if tokenizer is None:
        remedy = "Convert it with `mastercopy import` and its --tokenizer-type first"
        raise CheckpointError(f"{source.location} records no tokenizer, whose special tokens a GLM needs. {remedy}.")
    write_tensors(source, {_glm_name(name): name for name in source.tensors}, export.folder)
    start, separator, end = ((tokenizer[name], 0) for name in ("ENC", "sep", "eos"))
    export.write_tokenizer(Template([start, (FIRST, 0), end], [start, (FIRST, 0), separator, (SECOND, 0), end]))

    sizes = "hidden_size", "num_attention_heads", "max_position_embeddings", "vocab_size"
    config = {"model_type": "mastercopy_glm", "num_hidden_layers": export.shape["num_layers"]}
    config |= {name: export.shape[name] for name in sizes}
    config |= {f"{name}_token_id": tokenizer[name] for name in ("sop", "eop", "eos")}
    config |= {"pad_token_id": tokenizer["eos"], "gmask_token_id": tokenizer.commands.get("gMASK")}
    config["mask_token_ids"] = sorted({tokenizer[name] for name in ("MASK", "gMASK", "sMASK")})
    classes = {"AutoModelForCausalLM": "GLMForBlankInfilling", "AutoModel": "GLMModel", "AutoConfig": "GLMConfig"}
    if export.labels:
        config["pool_token"] = export.pool_token
        classes = {"AutoModelForSequenceClassification": "GLMForSequenceClassification"} | classes
    export.write_remote_model(config, "modeling_glm", classes)

    generation: dict[str, Any] = {"eos_token_id": [tokenizer["eop"], tokenizer["eos"]]}
    generation["pad_token_id"] = tokenizer["eos"]
    if banned := [*tokenizer.never_generated, *range(tokenizer.min_vocab_size, export.shape["vocab_size"])]:
        generation["suppress_tokens"] = banned
    write_json(export.folder / "generation_config.json", generation)


def _open(files: HuggingFaceFiles, config: dict[str, Any]) -> HuggingFaceModel:
    if config["model_type"] == "gpt2":
        return GPT2Reader(files, config)
    if "block_position_encoding" not in config:  # GLM-4 has the same `model_type`
        problem = f"{files.location} is a GLM-4, as its config.json has no block_position_encoding"
        raise CheckpointError(f"{problem}. That is another architecture: give a GLM such as THUDM/glm-2b, or a Llama.")
    reader = GLMReader(files, config)
    notice = "this GLM runs with the tanh GELU that it was trained with"
    ranks.log(f"Notice: {notice}. Its folder's code has the exact one.")
    return reader


class GLMFamily(Family):
    name = "GPT-2 or GLM"
    flag_value = "gpt2"
    own_flags = (*RUN_FLAGS, "position_init")
    can_fill_blanks = True
    matrix_layers = (mpu.ColumnParallelLinear, mpu.RowParallelLinear, mpu.VocabParallelEmbedding, Embedding, Linear)
    norm_layers = (mpu.LayerNorm,)
    position_tables = ("transformer.position_embeddings.weight", _BLOCK_POSITIONS)
    word_tables = ("word_embeddings.weight",)
    lora_layers = {ours: theirs for theirs, ours in _GPT2_NAMES.items() if theirs.startswith(("attn.", "mlp."))}
    huggingface_reader = staticmethod(_open)

    def build(self, config: ModelConfig, options: RunOptions, padded: bool = False) -> GLM:
        return GLMModel(config, options) if padded else GLM(config, options)

    def framing(self, tokenizer: Tokenizer) -> Framing:
        return GLMFraming(tokenizer) if tokenizer.spec.block_lm else Framing(tokenizer)

    def card_text(self, export: Export) -> CardText:
        if not export.shape.get("block_lm"):
            return super().card_text(export)
        notes = ["For each mask, `generate` writes `<|startofpiece|>`, the text that fills it, and `<|endofpiece|>`."]
        if export.tokenizer and export.tokenizer.spec.task_mask:
            notes.append("A text that ends in `[gMASK]` is continued.")
        return CardText("GLM", "The river [MASK] in the night.", notes, has_own_code=True)

    def write_huggingface(self, export: Export) -> None:
        if "num_attention_heads" not in export.shape:
            problem = f"{export.source.location} records no head count"
            raise CheckpointError(f"{problem}. Convert it with `mastercopy import` first.")
        (_write_glm if export.shape.get("block_lm") else _write_gpt2)(export)

    def huggingface_name(self, ours: str, source: Source) -> str:
        return _glm_name(ours) if source.record["model"].get("block_lm") else _gpt2_name(ours, source)

    def adapter_settings(self, source: Source) -> dict[str, Any]:
        if source.record["model"].get("block_lm"):
            return {"task_type": None, "fan_in_fan_out": False}
        return super().adapter_settings(source) | {"fan_in_fan_out": True}

    def added_as_zeros(self, recorded: Mapping[str, Any]) -> Sequence[str]:
        return [_BLOCK_POSITIONS] if recorded.get("block_lm") is False else []  # a GPT-2 that becomes a GLM

    def block_sizes(self, config: ModelConfig) -> BlockSizes:
        return BlockSizes.plain(config.hidden_size, 4 * config.hidden_size)
