"""The reader for mastercopy's own checkpoints."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from mastercopy.checkpoint import rank_buffers
from mastercopy.checkpoint.source import OptimizerInfo, Source, TensorInfo
from mastercopy.checkpoint.tensorfile import TensorFiles
from mastercopy.errors import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.disk import Stamp

# Config fields to sanity-check: none can exceed the longest dimension of the checkpoint's tensors.
_DIMENSIONS = {
    "model": ("hidden_size", "num_attention_heads", "vocab_size", "num_classes"),
    "encoder": ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"),
    "lora": ("rank",),
    "prompt": ("prefix", "in_slots"),
}
# More config fields with that limit, checked only if the model has position embeddings.
_TABLE_ROWS = ("max_position_embeddings", "vocab_size", "type_vocab_size")


class FileList:
    """The files that a checkpoint's manifest lists. Optimizer files are included only if `with_optimizer`."""

    def __init__(self, folder: Path, with_optimizer: bool = True) -> None:
        self.folder = folder
        self.content = manifest.read(folder)
        self.inode = (folder / manifest.FILE_NAME).stat().st_ino
        self.files = manifest.needed_files(self.content, with_optimizer)
        self.shared = {name: Stamp.of(folder / name) for name in self.content.get("shared", ()) if name in self.files}

    def checked(self, rank: int = 0, count: int = 1) -> "FileList":
        """Verify the checksums of this rank's share of the files, split among `count` ranks. Return self."""
        for name in sorted(self.files)[rank % count :: count]:
            manifest.check_file(self.folder / name, self.files[name], name in self.shared)
        return self


def open_folder(folder: Path) -> "NativeCheckpoint":
    """Open a local checkpoint. Every rank must call this, and each verifies a share of the checksums."""
    with ranks.all_or_fail():
        listed = FileList(folder).checked(ranks.rank(), ranks.world_size())
    with ranks.all_or_fail():
        return NativeCheckpoint(folder, listed)


class NativeCheckpoint(Source):
    """A checkpoint in mastercopy's format. Opening verifies its checksums, unless the caller passes `listed`."""

    kind = "mastercopy checkpoint"
    is_checksummed = True

    def __init__(self, folder: Path, listed: FileList | None = None) -> None:
        super().__init__(str(folder))
        listed = listed or FileList(folder).checked()
        content = listed.content
        self.folder = folder
        self.files = listed.files
        self.shared_stamps = listed.shared
        if not self.tensor_files("model"):
            raise CheckpointError(f"{folder / manifest.FILE_NAME} lists no model file.")
        self._model = TensorFiles(folder / name for name in self.tensor_files("model"))
        self._optimizer = TensorFiles(folder / name for name in self.tensor_files("optimizer"))
        if (folder / manifest.FILE_NAME).stat().st_ino != listed.inode:
            raise CheckpointError(f"{folder} was replaced while it was being opened. Load it again.")
        self.tensors = self._model.tensors
        self.ties = content["ties"]
        self.buffers = set(content["buffers"])
        self.frozen = set(content["frozen"])
        self.widened = set(content["widened"])
        self.rounded_at_start = set(content.get("rounded_at_start", ()))
        self.extra_state = content.get("extra_state", {})
        self.layer_versions = content.get("layer_versions")
        optimizer = content.get("optimizer", {})
        self.optimizer = OptimizerInfo(**{key: optimizer[key] for key in vars(self.optimizer) if key in optimizer})
        self.scalars = content["optimizer_scalars"]
        self.record = content["record"]
        self.unread_state = self.record.get("unread_state", [])
        self.unread_other = self.record.get("unread_other", [])
        check_model_sizes(self)
        for stored in self._optimizer.tensors:
            name, _, key = stored.rpartition(".")
            self.moments.setdefault(name, []).append(key)

    def tensor_files(self, stem: str) -> list[str]:
        """Return the names of the safetensors files that start with `stem`, which is "model" or "optimizer"."""
        return sorted(name for name in self.files if name.startswith(stem) and name.endswith(".safetensors"))

    def read(self, name: str) -> Tensor:
        return self._model.read(name)

    def read_moment(self, name: str, key: str) -> Tensor:
        return self._optimizer.read(f"{name}.{key}")

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self._optimizer.tensors[f"{name}.{key}"]

    def shared_files(self) -> Iterator[tuple[str, dict[str, Any], Any, Stamp | None]]:
        """Yield (name, manifest entry, tensors or bytes, stamp) per shared file. Stamps predate the checksum test."""
        for name, stamp in self.shared_stamps.items():
            path = self.folder / name
            content = TensorFiles([path]).tensors if name.endswith(".safetensors") else path.read_bytes()
            yield name, self.files[name], content, stamp

    def close(self) -> None:
        self._model.close()
        self._optimizer.close()

    def attachment(self, name: str) -> bytes | None:
        return (self.folder / name).read_bytes() if name in self.files else None

    def rank_buffers(self) -> bytes | None:
        return self.attachment(rank_buffers.FILE_NAME)

    def attachments(self) -> dict[str, bytes]:
        return {name: (self.folder / name).read_bytes() for name in self.files if ".safetensors" not in name}


def check_model_sizes(source: Source) -> None:
    """Raise if the recorded config has sizes too large for the tensors. Building such a model could exhaust memory."""
    model = source.record.get("model") or {}
    if "mastercopy" in (model.get("encoder") or {}):  # one of Transformers' models, whose sizes may mean anything
        model = {key: value for key, value in model.items() if key in ("num_layers", "vocab_size", "lora")}
    longest = max((size for info in source.tensors.values() for size in info.shape), default=0)
    widest_norm = max((info.shape[0] for info in source.tensors.values() if len(info.shape) == 1), default=longest)
    tables = _TABLE_ROWS if any("position_embeddings" in name for name in source.tensors) else ()
    for part, dimensions in _DIMENSIONS.items():
        claims = model if part == "model" else model.get(part) or {}
        limits = dict.fromkeys((*dimensions, *tables), longest)
        limits["hidden_size"] = widest_norm
        limits |= dict.fromkeys(("num_layers", "num_hidden_layers"), len(source.tensors))
        for name, limit in limits.items():
            if not isinstance(claims.get(name) or 0, int) or (claims.get(name) or 0) > limit:
                raise CheckpointError(
                    f"{source.location} records {name} = {claims[name]!r:.40}, which its {len(source.tensors)} tensors "
                    "cannot make up. Restore its manifest or config.json from a copy."
                )
