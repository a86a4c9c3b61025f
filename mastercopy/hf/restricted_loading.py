"""Letting Transformers' own code load a checkpoint, without running any code that its pickles refer to.

DeepSpeed passes `weights_only=False` to `torch.load`, and `torch.distributed.checkpoint` calls `pickle.load`.
"""

import os
import pickle
import pkgutil
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch.distributed.checkpoint import filesystem

from mastercopy.errors import CheckpointError, some_of
from mastercopy.formats.imports.dcp_files import METADATA
from mastercopy.live import zero
from mastercopy.live.wrappers import replacing
from mastercopy.runtime import ranks

_VARIABLES = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
_DCP = "torch.distributed.checkpoint"
_METADATA_CLASSES = "Metadata MetadataIndex StorageMeta BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata"
# The only globals that a DCP `.metadata` pickle may refer to. All are plain data types.
_IN_METADATA = {
    *(f"{_DCP}.metadata.{name}" for name in (*_METADATA_CLASSES.split(), "TensorProperties", "_MEM_FORMAT_ENCODING")),
    f"{_DCP}.filesystem._StorageInfo",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
    "torch.Size",
    "torch.serialization._get_layout",
    *(str(value) for value in vars(torch).values() if isinstance(value, torch.dtype)),
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _IN_METADATA:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def _load_metadata(file: IO[bytes]) -> Any:
    return _MetadataUnpickler(file).load()


@contextmanager
def restricted_loading(folder: Path, under_deepspeed: bool) -> Iterator[None]:
    """Restrict the unpicklers of PyTorch and DeepSpeed to safe classes inside the block. Every rank must enter.

    The files in `folder` are scanned on entry, so that an unsafe file raises on all ranks, with its name.
    """
    allowed = [pkgutil.resolve_name(name) for name in zero.PICKLED_CLASSES] if under_deepspeed else []
    # Skip classes that the user has already allowed: `safe_globals` would disallow them on exit.
    allowed = [each for each in allowed if each not in torch.serialization.get_safe_globals()]
    with ExitStack() as stack:
        for name, value in _VARIABLES.items():
            stack.callback(os.environ.update, {name: os.environ.get(name, "0")})
            os.environ[name] = value
        stack.enter_context(replacing(filesystem, pickle=SimpleNamespace(load=_load_metadata)))
        stack.enter_context(torch.serialization.safe_globals(allowed))
        with ranks.all_or_fail():
            # The ranks divide the files among themselves.
            files = sorted(folder.glob("global_step*/**/*.pt" if under_deepspeed else f"*/{METADATA}"))
            for path in files[ranks.rank() :: ranks.world_size()]:
                _refuse_code_in(path)
        yield


def _refuse_code_in(path: Path) -> None:
    try:
        if path.name == METADATA:
            with path.open("rb") as file:
                _load_metadata(file)
        elif zipfile.is_zipfile(path) and (names := torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            raise pickle.UnpicklingError(f"it names {some_of(sorted(names))}")
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is not loaded, as its pickle could run code: {error}. `mastercopy import` reads the weights "
            "without running any. For a class of your own, call torch.serialization.add_safe_globals first."
        ) from error
