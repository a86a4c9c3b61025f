"""The reader for mastercopy's own checkpoints."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from mastercopy.checkpoint import manifest, rank_buffers
from mastercopy.checkpoint.source import OptimizerInfo, Source, TensorInfo
from mastercopy.checkpoint.tensorfile import TensorFiles
from mastercopy.errors import CheckpointError
from mastercopy.runs.record import check_model_sizes
from mastercopy.runtime import ranks
from mastercopy.storage.disk import Stamp


class NativeCheckpoint(Source):
    """A checkpoint in our own format.

    Opening it checks every file against its checksum. Every rank must open it, and each checks a share of the files.
    With `is_checked`, the caller answers for that. Without `with_optimizer`, the optimizer's files are not looked at.
    """

    kind = "mastercopy checkpoint"
    is_checksummed = True

    def __init__(self, folder: Path, with_optimizer: bool = True, is_checked: bool = False) -> None:
        super().__init__(str(folder))
        self.folder = folder
        with ranks.all_or_fail():
            content = manifest.read(folder)
            inode = (folder / manifest.FILE_NAME).stat().st_ino
            self.files = manifest.needed_files(content, with_optimizer)
            self._shared = {name: Stamp.of(folder / name) for name in content.get("shared", ()) if name in self.files}
            unchecked = [] if is_checked else sorted(self.files)
            for name in unchecked[ranks.rank() % ranks.world_size() :: ranks.world_size()]:
                manifest.check_file(folder / name, self.files[name], name in self._shared)
        with ranks.all_or_fail():
            self._model = self._open("model")
            self._optimizer = self._open("optimizer")
            if (folder / manifest.FILE_NAME).stat().st_ino != inode:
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
        """Return the names of the files of the "model" or the "optimizer"."""
        return sorted(name for name in self.files if name.startswith(stem) and name.endswith(".safetensors"))

    def _open(self, stem: str) -> TensorFiles:
        names = self.tensor_files(stem)
        if stem == "model" and not names:
            raise CheckpointError(f"{self.folder / manifest.FILE_NAME} lists no model file.")
        return TensorFiles(self.folder / name for name in names)

    def read(self, name: str) -> Tensor:
        return self._model.read(name)

    def read_moment(self, name: str, key: str) -> Tensor:
        return self._optimizer.read(f"{name}.{key}")

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self._optimizer.tensors[f"{name}.{key}"]

    def shared_files(self) -> Iterator[tuple[str, dict[str, Any], Any, Stamp | None]]:
        """Yield each shared file's name, its entry, its tensors or bytes, and its stamp from before it was checked."""
        for name, stamp in self._shared.items():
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
        """Return the contents of all the small files that came with the tensors, by name."""
        return {name: (self.folder / name).read_bytes() for name in self.files if ".safetensors" not in name}
