"""The reader for the weight files of a Hugging Face model or adapter."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.tensorfile import TensorFiles
from mastercopy.errors import CheckpointError
from mastercopy.formats.imports.pickles import borrowed, read_pickle, tensors_in
from mastercopy.runtime.hub import model_file, optional_file, pinned
from mastercopy.storage.manifest import MAX_BYTES, is_plain_name

WEIGHT_FILES = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")
ADAPTER_FILES = WEIGHT_FILES[1::2]
ADAPTER_CONFIG = "adapter_config.json"
CONFIG_FILES = ("config.json", ADAPTER_CONFIG)
_ADAPTER_KIND = "PEFT adapter"


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{path} is over {MAX_BYTES >> 20} MiB, which no index or configuration is.")
    return parse_json(path.read_bytes(), str(path))


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{where} is not a JSON object ({error}).") from error


def holds_weights(folder: Path) -> bool:
    return any((folder / name).is_file() or (folder / f"{name}.index.json").is_file() for name in WEIGHT_FILES)


def model_folder(folder: Path) -> Path:
    """Return where `save_pretrained(folder)` wrote its files: `folder`, or a non-default adapter's subfolder."""
    adapters = [path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}")]
    is_in_subfolder = len(adapters) == 1 and (folder / "trainer_state.json").is_file() and not holds_weights(folder)
    return adapters[0] if is_in_subfolder else folder


def saved_file(folder: Path, name: str) -> bytes | None:
    """Return the contents of a small file that `save_pretrained(folder)` wrote, or None if it is absent."""
    path = model_folder(folder) / name
    return path.read_bytes() if path.is_file() else None


def weight_files(
    model: str, download: bool = True, revision: str | None = None, kinds: Sequence[str] = WEIGHT_FILES
) -> list[Path]:
    """Return the weight files of `model`, which is a file, a folder or a hub name, or [] if it has none."""
    if Path(model).is_file():
        return [Path(model)]
    names = [name for kind in kinds for name in (kind, f"{kind}.index.json")]
    # Try the files that are already cached first: asking the hub for another would fail offline.
    for name in sorted(names, key=lambda name: not model_file(model, name, False, revision)):
        path = model_file(model, name, download, revision)
        if path and name in kinds:
            return [path]
        if path:
            listed = read_json(path).get("weight_map")
            shards = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
            paths = [model_file(model, shard, download, revision) if is_plain_name(shard) else None for shard in shards]
            if None in paths:
                absent = shards[paths.index(None)]
                raise CheckpointError(f"{path} names {absent!r}, which is not a file of that model.")
            return [each for each in paths if each]
    return []


class HuggingFaceFiles(Source):
    """The tensors in the weight files of a Hugging Face model or adapter, under their saved names."""

    kind = "Hugging Face model"

    def __init__(self, model: str, paths: list[Path] | None = None) -> None:
        self.pinned = pinned(model) if paths is None else model  # a folder, or `owner/model@commit`
        super().__init__(model if Path(model).exists() else model.partition("@")[0])
        self.paths = weight_files(self.pinned) if paths is None else paths
        if not self.paths:
            raise CheckpointError(f"{model} holds no weights: none of {', '.join(WEIGHT_FILES)}, whole or in shards.")
        if self.paths[0].name.startswith("adapter_"):
            self.kind = _ADAPTER_KIND
        self._files = TensorFiles(path for path in self.paths if path.suffix == ".safetensors")
        self._pickled: dict[str, Tensor] = {}
        for path in self.paths:
            if path.suffix != ".safetensors":
                self._pickled |= tensors_in(read_pickle(path), path)
        listed: dict[str, Any] = {**self._files.tensors, **self._pickled}
        for name, found in listed.items():
            self.list_stored(name, tuple(found.shape), found.dtype)
        if not listed:
            raise CheckpointError(f"{self.paths[0]} holds no tensors: the weights were not saved.")

    def read(self, name: str) -> Tensor:
        stored = borrowed(self._pickled[name]) if name in self._pickled else self._files.read(name)
        return stored.to(self.tensors[name].dtype)

    def as_stored(self) -> dict[str, Tensor]:
        """Return all tensors in their stored dtypes. They are mapped from their files, and must not be changed."""
        mapped = (load_file(path) for path in self.paths if path.suffix == ".safetensors")
        return self._pickled | {name: tensor for file in mapped for name, tensor in file.items()}

    def attachment(self, name: str) -> bytes | None:
        if Path(self.location).is_file():
            return None
        # Do not ask the hub for a model's adapter config, or an adapter's model config: that would fail offline.
        is_of_other_kind = name in CONFIG_FILES and (name == ADAPTER_CONFIG) != (self.kind == _ADAPTER_KIND)
        path = model_file(self.pinned, name, download=False) if is_of_other_kind else optional_file(self.pinned, name)
        return path.read_bytes() if path else None
