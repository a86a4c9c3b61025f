"""What the families' readers of Hugging Face models share."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_utils.huggingface_tokenizer import has_tokenizer
from data_utils.vocabularies import HUGGING_FACE
from mastercopy import CheckpointError, MastercopyError
from mastercopy.checkpoint.source import Source
from mastercopy.formats.imports.huggingface import HuggingFaceFiles
from mastercopy.runtime import ranks
from mastercopy.runtime.hub import name_and_revision

_OUTPUT = "lm_head.weight"
# The tokenizer of a folder that has none.
_USUAL_TOKENIZERS = {"gpt2": "gpt2", "bert": "bert-base-uncased", "roberta": "roberta"}


class NotOurs(MastercopyError):
    """One of our own models cannot compute what a folder asks for. The message follows the folder's name."""


class HuggingFaceModel(Source):
    """A Hugging Face model as a source of weights. Subclasses translate the tensor names and the config."""

    kind = "Hugging Face model"

    def __init__(self, files: HuggingFaceFiles, config: dict[str, Any]) -> None:
        super().__init__(files.location)
        self.files = files
        name, revision = name_and_revision(files.pinned)
        self.name = str(Path(name).resolve()) if Path(name).exists() else name
        self._model_type = config["model_type"]
        self.list_tensors()
        try:
            self.record = self.describe(config) | ({"revision": revision} if revision else {})
        except KeyError as error:
            raise CheckpointError(f"the config.json of {files.location} lacks {error}.") from error

    def list_tensors(self) -> None:
        self.their_names = {ours: theirs for theirs in self.files.tensors if (ours := self.our_name(theirs))}
        for ours, theirs in self.their_names.items():
            shape = self.files.tensors[theirs].shape
            self.list_stored(ours, shape[::-1] if self.is_transposed(ours) else shape, self.files.stored_as[theirs])

    @abstractmethod
    def our_name(self, theirs: str) -> str | None:
        """Map a Hugging Face tensor name to mastercopy's name, or to None if the tensor is not needed."""

    @abstractmethod
    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the model's shape and tokenizer, as the JSON of a `RunRecord`."""

    def is_transposed(self, name: str) -> bool:
        return False

    def describe_tokenizer(self) -> dict[str, Any]:
        """Return the record's tokenizer entry: the folder's tokenizer, or a default that flags may override."""
        own = {"type": HUGGING_FACE, "vocabulary": self.files.pinned}
        if has_tokenizer(self.files.pinned):
            return {"tokenizer": own}
        return {"usual_tokenizer": own | {"vocabulary": _USUAL_TOKENIZERS.get(self._model_type, self.files.pinned)}}

    def read(self, name: str) -> Tensor:
        tensor = self.files.read(self.their_names[name])
        return tensor.T.contiguous() if self.is_transposed(name) else tensor


def has_own_output_layer(files: HuggingFaceFiles, words: str | None) -> bool:
    """Return whether a folder stores an output layer that differs from its word table, the tensor `words`.

    Every rank must call this, and only one reads the two.
    """
    if words is None or _OUTPUT not in files.tensors:
        return False
    return ranks.run_on_rank_0(lambda: not torch.equal(files.read(words), files.read(_OUTPUT)))
