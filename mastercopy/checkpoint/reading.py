"""The reader for mastercopy's own checkpoints."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from mastercopy.checkpoint import rank_buffers
from mastercopy.checkpoint.source import OptimizerInfo, Source, TensorInfo
from mastercopy.checkpoint.tensorfile import Layout, TensorFiles
from mastercopy.errors import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.disk import Stamp
from mastercopy.storage.location import Listed, Location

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
        self.with_optimizer = with_optimizer
        self.content = manifest.read(folder)
        self.inode = (folder / manifest.FILE_NAME).stat().st_ino
        self.files = manifest.needed_files(self.content, with_optimizer)
        self.shared = _shared_stamps(folder, self.content)

    def checked(self) -> "FileList":
        """Verify the files' checksums, and return self."""
        for name in sorted(self.files):
            manifest.check_file(self.folder / name, self.files[name], name in self.shared)
        return self


def _shared_stamps(folder: Location, content: dict[str, Any]) -> dict[str, Stamp | None]:
    """Stamp the files that a run's checkpoints share. Only rank 0 links them, and only in a folder."""
    names = [name for name in content.get("shared", ()) if name in content["files"]]
    return {name: Stamp.of(folder / name) if isinstance(folder, Path) and not ranks.rank() else None for name in names}


class OwnCheckpoint(Source):
    """A checkpoint in mastercopy's format, as its manifest describes it. Subclasses read its files."""

    kind = "mastercopy checkpoint"
    is_checksummed = True

    def __init__(self, folder: Location, content: dict[str, Any], with_optimizer: bool) -> None:
        super().__init__(str(folder))
        self.folder = folder
        self.manifest = content
        self.files = manifest.needed_files(content, with_optimizer)
        self.shared = _shared_stamps(folder, content)  # from before the checksums were verified
        self.listed: dict[str, Listed] = {}  # the same for a bucket: rank 0's listing, if any files are shared
        self._layout: Layout = {}
        if not self.tensor_files("model"):
            raise CheckpointError(f"{folder / manifest.FILE_NAME} lists no model file.")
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

    def tensor_files(self, stem: str) -> list[str]:
        """Return the names of the safetensors files that start with `stem`, which is "model" or "optimizer"."""
        return sorted(name for name in self.files if name.startswith(stem) and name.endswith(".safetensors"))

    def _list_tensors(self) -> None:
        """List the tensors and moments, once `_layout` has every file's header."""
        self.tensors, self._moment_infos = (
            {name: info for file in self.tensor_files(stem) for name, info in self._layout[file].items()}
            for stem in ("model", "optimizer")
        )
        for stored in self._moment_infos:
            name, _, key = stored.rpartition(".")
            self.moments.setdefault(name, []).append(key)

    @abstractmethod
    def _read_stored(self, stem: str, stored: str, info: TensorInfo) -> Tensor: ...

    def read(self, name: str) -> Tensor:
        return self._read_stored("model", name, self.tensors[name])

    def read_moment(self, name: str, key: str) -> Tensor:
        return self._read_stored("optimizer", f"{name}.{key}", self.moment_info(name, key))

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self._moment_infos[f"{name}.{key}"]

    def shared_files(self) -> Iterator[tuple[Path, dict[str, Any], Any, Stamp | None]]:
        """Yield (path, manifest entry, tensors or bytes, stamp) for each shared file that is on this disk."""
        for name, stamp in self.shared.items():
            if isinstance(self.folder, Path):
                yield self.folder / name, self.files[name], self._layout.get(name) or self.attachment(name), stamp

    def rank_buffers(self) -> bytes | None:
        return self.attachment(rank_buffers.FILE_NAME)

    def attachments(self) -> dict[str, bytes]:
        return {name: self.attachment(name) or b"" for name in self.files if ".safetensors" not in name}


class NativeCheckpoint(OwnCheckpoint):
    """A checkpoint in a folder, for one process. Opening verifies its checksums, unless the caller passes `listed`."""

    folder: Path

    def __init__(self, folder: Path, listed: FileList | None = None) -> None:
        listed = listed or FileList(folder).checked()
        super().__init__(folder, listed.content, listed.with_optimizer)
        self.shared = listed.shared
        self._readers = {
            stem: TensorFiles(folder / name for name in self.tensor_files(stem)) for stem in ("model", "optimizer")
        }
        if (folder / manifest.FILE_NAME).stat().st_ino != listed.inode:
            raise CheckpointError(f"{folder} was replaced while it was being opened. Load it again.")
        self._layout = self._readers["model"].layout | self._readers["optimizer"].layout
        self._list_tensors()
        check_model_sizes(self)

    def _read_stored(self, stem: str, stored: str, info: TensorInfo) -> Tensor:
        return self._readers[stem].read(stored)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def attachment(self, name: str) -> bytes | None:
        return (self.folder / name).read_bytes() if name in self.files else None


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
