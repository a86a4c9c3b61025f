"""A saved Transformers model, loaded by Transformers itself to get the names that its tensors have in memory."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.errors import CheckpointError, some_of
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import read_json


def model_class(folder: Path) -> Any:
    """Return the Transformers class that saved the folder, or None if it is not installed. No saved code is run."""
    if not (folder / "config.json").is_file() or not find_spec("transformers"):
        return None
    import transformers

    names = read_json(folder / "config.json").get("architectures") or [""]
    found = getattr(transformers, str(names[0]), None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


class ReloadedModel(Source):
    """A model loaded with `from_pretrained`. Unlike other sources, it may hold the whole model in memory."""

    kind = "Hugging Face model"

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        # The configuration may name an attention kernel, which Transformers would download and run.
        model, report = model_class(folder).from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if unmatched := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise CheckpointError(f"{folder} does not fit its own {type(model).__name__}: {some_of(unmatched)}.")
        self._values: dict[str, Tensor] = model.state_dict(keep_vars=True)
        owners: dict[int, str] = {}
        for name, value in self._values.items():
            if owners.setdefault(id(value), name) == name:
                self.list_stored(name, tuple(value.shape), value.dtype)

    def read(self, name: str) -> Tensor:
        return self._values[name].detach()
