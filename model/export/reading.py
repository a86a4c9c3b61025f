"""Reading the exports that come with our own code, a GLM or a classifier, without running that code."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mastercopy import CheckpointError
from mastercopy.checkpoint.source import View
from mastercopy.formats.imports.huggingface import HuggingFaceFiles
from model.export.folder import HEAD_NAMES, TOKENIZER_FOLDER, TOKENIZER_KEY, head_name
from model.reader import HuggingFaceModel

_OUR_HEAD = {theirs: ours for ours, theirs in HEAD_NAMES.items()}


def without_head(files: HuggingFaceFiles) -> HuggingFaceFiles:
    body = copy.copy(files)
    body.tensors = {name: info for name, info in files.tensors.items() if not head_name(name, _OUR_HEAD)}
    return body


class OwnExport(View):
    """The language model of an export, with its classifier head and the tokenizer that it was trained with."""

    def __init__(self, body: HuggingFaceModel, files: HuggingFaceFiles, config: Mapping[str, Any]) -> None:
        super().__init__(body)
        if TOKENIZER_KEY not in config:
            problem = f"{files.location} is an export of ours that does not record its tokenizer"
            raise CheckpointError(f"{problem}. Give the checkpoint that it was exported from.")
        self._body = body
        self._files = files
        self._head = {ours: name for name in files.tensors if (ours := head_name(name, _OUR_HEAD))}
        for ours, name in self._head.items():
            self.list_stored(ours, files.tensors[name].shape, files.stored_as[name])
        self.record = body.record | {"tokenizer": config[TOKENIZER_KEY]}

    def our_name(self, theirs: str) -> str | None:
        return self._body.our_name(theirs)

    def is_transposed(self, name: str) -> bool:
        return self._body.is_transposed(name)

    def read(self, name: str) -> Tensor:
        return self._files.read(self._head[name]) if name in self._head else self.inner.read(name)

    def close(self) -> None:
        self._body.close()

    def attachment(self, name: str) -> bytes | None:
        return self._files.attachment(f"{TOKENIZER_FOLDER}/{name}")
