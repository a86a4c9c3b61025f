"""GLMs in Hugging Face's format: reading THUDM's models without running their code, and writing exports."""

from dataclasses import replace
from typing import Any

from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BPE, CHINESE, FIRST, SECOND, find_vocabulary
from mastercopy import CheckpointError
from mastercopy.formats.exports.tensors import write_tensors
from mastercopy.formats.imports.huggingface import read_json
from mastercopy.runtime import ranks
from mastercopy.runtime.hub import model_file, optional_file
from model.export.folder import HEAD_NAMES, Export, head_name
from model.export.tokenizer import Template
from model.reader import HuggingFaceModel

# For each field of `ModelConfig`, its key and its default in THUDM's config.json.
_GLM_SIZES = {
    "num_layers": ("num_layers", 24),
    "hidden_size": ("hidden_size", 1024),
    "num_attention_heads": ("num_attention_heads", 16),
    "max_position_embeddings": ("max_sequence_length", 512),
    "vocab_size": ("vocab_size", 30592),
}
_EXPORTED_SIZES = "hidden_size", "num_attention_heads", "max_position_embeddings", "vocab_size"
_TOKENIZERS = {
    "GLMRobertaTokenizer": TokenizerSpec(BPE, block_lm=True),
    "GLMGPT2Tokenizer": TokenizerSpec(BPE, block_lm=True, task_mask=True),
    "GLMChineseTokenizer": TokenizerSpec(CHINESE, block_lm=True, task_mask=True, fix_command_token=True),
}
_CHINESE_VOCABULARY = "cog-pretrain.model"
_ADDED_TOKENS = "added_tokens.json"
_UNUSED_IN_CHINESE = ("[UNUSED1]", "[UNUSED2]")  # placeholders for [UNK]'s id and for a skipped id


class GLMReader(HuggingFaceModel):
    """Reads a GLM published by THUDM, such as glm-2b. Raises if the folder departs from THUDM's format."""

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
        for name, count in rows.items():  # loading would otherwise silently extend an embedding table that is too short
            wanted = [count, shape["hidden_size"]]
            found = list(self.tensors[name].shape) if name in self.tensors else "nothing"
            if found != wanted:
                raise self._unlike(f"has {found} for {name}, where its config.json means {wanted}")
        tokenizer = self._tokenizer()
        ranks.log(
            "Notice: this GLM runs with the tanh GELU that it was trained with. Its folder's code has the exact one."
        )
        return {"model": shape | {"block_lm": True}, "tokenizer": tokenizer.record(), "from_2021": True}

    def _tokenizer(self) -> Tokenizer:
        """Build the tokenizer that tokenizer_config.json names, with special-token ids that match added_tokens.json."""
        name = self._json("tokenizer_config.json").get("tokenizer_class")
        if not isinstance(name, str) or name not in _TOKENIZERS:
            raise self._unlike(f"has the tokenizer_class {name!r}, which is not one of {', '.join(_TOKENIZERS)}")
        usual = replace(_TOKENIZERS[name], vocabulary=self.files.pinned)
        if usual.type == CHINESE:
            path = model_file(self.files.pinned, _CHINESE_VOCABULARY)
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
        path = optional_file(self.files.pinned, name)
        if path is None:
            raise self._unlike(f"has no {name}")
        return read_json(path)

    def _unlike(self, problem: str) -> CheckpointError:
        remedy = "Give a whole, unchanged folder, or the model's 2021 checkpoint with its flags"
        return CheckpointError(f"{self.location} {problem}, and so is unlike THUDM's GLMs of 2021 and 2022. {remedy}.")


class ExportedGLMReader(HuggingFaceModel):
    """Reads a GLM that `write_glm` exported."""

    def our_name(self, theirs: str) -> str:
        return theirs.removeprefix("glm.")

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        shape = {name: config[name] for name in _EXPORTED_SIZES} | {"num_layers": config["num_hidden_layers"]}
        return {"model": shape | {"block_lm": True}}


def glm_name(ours: str) -> str:
    return head_name(ours) or f"glm.{ours}"


def write_glm(export: Export) -> None:
    source = export.source
    tokenizer = export.tokenizer
    if tokenizer is None:
        remedy = "Convert it with `mastercopy import` and its --tokenizer-type first"
        raise CheckpointError(f"{source.location} records no tokenizer, whose special tokens a GLM needs. {remedy}.")
    write_tensors(source, {glm_name(name): name for name in source.tensors}, export.folder)
    start, separator, end = ((tokenizer[name], 0) for name in ("ENC", "sep", "eos"))
    export.write_tokenizer(Template([start, (FIRST, 0), end], [start, (FIRST, 0), separator, (SECOND, 0), end]))

    config = {"model_type": "mastercopy_glm", "num_hidden_layers": export.shape["num_layers"]}
    config |= {name: export.shape[name] for name in _EXPORTED_SIZES}
    config |= {f"{name}_token_id": tokenizer[name] for name in ("sop", "eop", "eos")}
    config |= {"pad_token_id": tokenizer["eos"], "gmask_token_id": tokenizer.commands.get("gMASK")}
    config["mask_token_ids"] = sorted({tokenizer[name] for name in ("MASK", "gMASK", "sMASK")})
    classes = {"AutoModelForCausalLM": "GLMForBlankInfilling", "AutoModel": "GLMModel", "AutoConfig": "GLMConfig"}
    if export.labels:
        config["pool_token"] = export.pool_token
        classes = {"AutoModelForSequenceClassification": "GLMForSequenceClassification"} | classes
    export.write_remote_model(config, "modeling_glm", classes)
    export.write_generation_config([tokenizer["eop"], tokenizer["eos"]], pad_token_id=tokenizer["eos"])
