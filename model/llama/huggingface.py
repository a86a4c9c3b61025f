"""Reading and writing a Llama's Hugging Face folder."""

from typing import Any

import torch

from data_utils.vocabularies import HUGGING_FACE
from mastercopy import CheckpointError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.exports.tensors import write_tensors
from mastercopy.formats.sources.huggingface import HuggingFaceFiles
from mastercopy.runtime import ranks
from model.export.folder import Export, head_name
from model.family import HuggingFaceModel
from model.llama.config import TYPES, ConfigError, LlamaConfig

_WORDS = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"


class LlamaReader(HuggingFaceModel):
    """A Hugging Face model of the Llama family."""

    def __init__(self, files: HuggingFaceFiles, config: dict[str, Any]) -> None:
        try:
            self._config = LlamaConfig.of(config)
        except ConfigError as error:
            raise CheckpointError(f"the config.json of {files.location} {error}.") from error
        super().__init__(files, config)
        is_stored_twice = self._config.is_tied and {_WORDS, _OUTPUT} <= files.tensors.keys()
        if is_stored_twice and not torch.equal(files.read(_WORDS), files.read(_OUTPUT)):
            problem = f"{files.location} has tie_word_embeddings = true, but its {_OUTPUT} differs from {_WORDS}"
            raise CheckpointError(f"{problem}. Set it to false in config.json.")
        if window := self._config.window:
            ranks.log(f"Notice: sliding_window is not implemented, so sequences are limited to its {window} tokens.")

    def our_name(self, theirs: str) -> str | None:
        if theirs.endswith("rotary_emb.inv_freq"):
            return None
        if theirs == _OUTPUT and self._config.is_tied:  # a tied tensor may be stored under either name
            return None if _WORDS in self._files.tensors else _WORDS
        return f"model.{theirs}" if theirs.startswith(("embed_tokens.", "layers.", "norm.")) else theirs

    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        shape = {name: config[name] for name in ("hidden_size", "num_attention_heads", "vocab_size")}
        shape |= {"num_layers": config["num_hidden_layers"], "max_position_embeddings": self._config.usable_positions}
        shape |= {"block_lm": False, "encoder": config}
        return {"model": shape, **self.describe_tokenizer(HUGGING_FACE, self.location)}


def llama_name(ours: str, source: Source) -> str:
    return head_name(ours) or ours


def write_llama(export: Export) -> None:
    source = export.source
    unused = [_OUTPUT] if export.labels else []
    write_tensors(
        source, {llama_name(name, source): name for name in source.tensors if name not in unused}, export.folder
    )
    config = export.shape["encoder"]
    architecture = TYPES[config["model_type"]][0]
    export.write_left_to_right(config | {"architectures": [architecture], "vocab_size": export.shape["vocab_size"]})
