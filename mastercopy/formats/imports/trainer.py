"""The reader for a `checkpoint-N` folder written by `mastercopy.hf.Trainer`."""

import math
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint.source import Completed, Source
from mastercopy.errors import CheckpointError, some_of
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, HuggingFaceFiles, model_folder, read_json, saved_file
from mastercopy.formats.trainer_folder import open_state


class TrainerCheckpoint(Completed):
    """The state that `mastercopy.hf.Trainer` saved, plus the frozen tensors from Transformers' model files.

    Tensors are named as in the in-memory model. A PEFT model's frozen base is never saved, so it is absent.
    """

    def __init__(self, folder: Path) -> None:
        state = open_state(folder)
        files: Source = HuggingFaceFiles(str(model_folder(folder)))
        record = {key: value for key, value in state.record.items() if key != "trainer_files"}
        if saved_file(folder, ADAPTER_CONFIG):
            record.setdefault("left_out", [])
            frozen: list[str] = []
        else:
            files, frozen = _frozen_part(state, files, record.pop("left_out", None))
        super().__init__(state, files, frozen)
        self.location = str(folder)
        self.kind = "mastercopy Trainer checkpoint"
        self.record = record

    def attachment(self, name: str) -> bytes | None:
        return saved_file(Path(self.location), name)


def _frozen_part(state: Source, files: Source, listed: list[str] | None) -> tuple[Source, list[str]]:
    """Return a source that holds the frozen tensors missing from `state`, and the names of those tensors.

    `listed` is the checkpoint's own list of those names, or None if an earlier release saved it without a list.
    """

    def beyond_state(source: Source) -> list[str]:
        return [name for name in source.tensors if name not in state.tensors and name not in state.ties]

    def not_in(source: Source) -> list[str]:
        held = {state.ties.get(name, name) for name in source.tensors}
        return [name for name in state.tensors if name not in held]

    if listed is not None and files.tensors.keys() >= set(listed):
        return files, listed
    if listed is None and _count(files, beyond_state(files)) == _count(state, not_in(files)):
        return files, []  # the files add no values to `state`, though their names may differ
    if model_class(Path(files.location)):
        files = ReloadedModel(Path(files.location))
    frozen = beyond_state(files) if listed is None else listed
    # If the checkpoint does not list its frozen tensors, a renamed tensor looks the same as a frozen one.
    absent = not_in(files) if listed is None and frozen else [name for name in frozen if name not in files.tensors]
    if absent:
        raise CheckpointError(
            f"{files.location} cannot be imported whole: its model files have no {some_of(absent)}. They may hold "
            "them under other names. Resume from the folder itself, or take its weights with `mastercopy export`."
        )
    return files, frozen


def _count(source: Source, names: Iterable[str]) -> int:
    return sum(math.prod(source.tensors[name].shape) for name in names)


def model_class(folder: Path) -> Any:
    """Return the Transformers class named in the folder's config.json, or None if unavailable. Runs no saved code."""
    if not (folder / "config.json").is_file() or not find_spec("transformers"):
        return None
    import transformers

    names = read_json(folder / "config.json").get("architectures") or [""]
    found = getattr(transformers, str(names[0]), None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


class ReloadedModel(Source):
    """A model loaded with `from_pretrained`. Unlike other sources, it may hold the whole model in memory."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        # Force eager attention: the config may name an attention kernel that Transformers would download and run.
        safely = {"use_safetensors": True, "trust_remote_code": False, "attn_implementation": "eager"}
        load = model_class(folder).from_pretrained
        model, report = load(folder, dtype=torch.float32, output_loading_info=True, **safely)
        if unmatched := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise CheckpointError(f"{folder} does not fit its own {type(model).__name__}: {some_of(unmatched)}.")
        self._values: dict[str, Tensor] = model.state_dict(keep_vars=True)
        owners: dict[int, str] = {}
        for name, value in self._values.items():
            if owners.setdefault(id(value), name) == name:
                self.list_stored(name, tuple(value.shape), value.dtype)

    def read(self, name: str) -> Tensor:
        return self._values[name].detach()
