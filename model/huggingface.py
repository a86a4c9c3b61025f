"""The base of the readers that present a Hugging Face model under our names."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor

from mastercopy.errors import CheckpointError
from mastercopy.hub import model_file
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import HuggingFaceFiles, read_json


def read_config(files: HuggingFaceFiles) -> dict[str, Any]:
    """Return the model's config.json, or an empty dictionary if it has none."""
    path = None if Path(files.location).is_file() else model_file(files.location, "config.json")
    return read_json(path) if path else {}


class HuggingFaceModel(Source):
    """A Hugging Face model as a source of weights. Each family's subclass maps its names and its config to ours."""

    kind = "Hugging Face model"

    def __init__(self, files: HuggingFaceFiles, config: dict[str, Any]) -> None:
        super().__init__(files.location)
        self._files = files
        self._their_names = {ours: theirs for theirs in files.tensors if (ours := self.our_name(theirs))}
        for ours, theirs in self._their_names.items():
            shape = files.tensors[theirs].shape
            self.list_stored(ours, shape[::-1] if self.is_transposed(ours) else shape, files.stored_as[theirs])
        try:
            self.record = self.describe(config)
        except KeyError as error:
            raise CheckpointError(f"the config.json of {files.location} lacks {error}.") from error

    @abstractmethod
    def our_name(self, theirs: str) -> str | None:
        """Return our name for one of their tensors, or None if our model has no use for it."""

    @abstractmethod
    def describe(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the model's shape and tokenizer, as the JSON of a `RunRecord`."""

    def is_transposed(self, name: str) -> bool:
        """Return whether the files hold the transpose of our tensor `name`."""
        return False

    def describe_tokenizer(self, kind: str, usual_vocabulary: str) -> dict[str, Any]:
        """Name the model's own tokenizer or, if it has no files for one, the usual one, which flags may overrule."""
        if any(model_file(self.location, file) for file in ("tokenizer.json", "vocab.json", "vocab.txt")):
            return {"tokenizer": {"type": kind, "vocabulary": self.location}}
        return {"usual_tokenizer": {"type": kind, "vocabulary": usual_vocabulary}}

    def read(self, name: str) -> Tensor:
        tensor = self._files.read(self._their_names[name])
        return tensor.T.contiguous() if self.is_transposed(name) else tensor
