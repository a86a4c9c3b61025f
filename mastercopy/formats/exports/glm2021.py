"""Exporting weights in the format of the 2021 GLM codebase, as a checkpoint named `release`."""

import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mastercopy.checkpoint.source import Source
from mastercopy.checkpoint.split import Split
from mastercopy.checkpoint.tensorfile import tensor_bytes
from mastercopy.errors import CheckpointError
from mastercopy.formats.glm_names import HEAD_PREFIXES
from mastercopy.formats.imports.glm2021 import model_file, split_by_name
from mastercopy.formats.imports.pickles import page_out
from mastercopy.runs.store import TRACKER
from mastercopy.runs.tags import RELEASE
from mastercopy.runtime import ranks

_USUAL_MULTIPLE = 128


def write_glm2021(source: Source, folder: Path, model_parallel_size: int) -> None:
    """Write a GPT-2's or GLM's weights as one pickle for each tensor-parallel rank, with a tracker file."""
    if "transformer.final_layernorm.weight" not in source.tensors or "word_embeddings.weight" not in source.tensors:
        raise CheckpointError(f"{source.location} is not a GPT-2 or GLM, so --format glm cannot hold it.")
    rows, _ = source.tensors["word_embeddings.weight"].shape
    heads = source.record.get("model", {}).get("num_attention_heads", 1 if model_parallel_size == 1 else None)
    if heads is None:
        raise CheckpointError(f"{source.location} records no head count. Convert it with `mastercopy import` first.")
    if model_parallel_size < 1 or rows % model_parallel_size or heads % model_parallel_size:
        flag = f"--model-parallel-size {model_parallel_size}"
        raise CheckpointError(f"{flag} must divide the {rows} word rows and the attention heads.")
    if rows % _USUAL_MULTIPLE:
        ranks.log(f"Notice: the word table has {rows} rows. Load it with --make-vocab-size-divisible-by 1.")
    has_head = any(name.startswith(HEAD_PREFIXES) for name in source.tensors)
    (folder / RELEASE).mkdir()
    for rank in range(model_parallel_size):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            module = {}
            for index, (name, info) in enumerate(source.tensors.items()):
                tensor = source.read(name)
                if found := split_by_name(name):
                    dim, stride = found
                    tensor = Split(dim, info.shape[dim], model_parallel_size, stride).shard(tensor, rank)
                prefix = "model." if has_head and not name.startswith(HEAD_PREFIXES) else ""
                module[prefix + name] = _on_disk(tensor, Path(scratch, str(index)))
            with _PagingOut(io.FileIO(folder / RELEASE / model_file(rank), "w")) as file:
                torch.save({"iteration": source.record.get("iteration", 0), "module": module}, file)
    (folder / TRACKER).write_text(RELEASE)


def _on_disk(tensor: Tensor, path: Path) -> Tensor:
    """Return a copy of `tensor` memory-mapped from `path`. `torch.save` takes all tensors at once, too many for RAM."""
    path.write_bytes(tensor_bytes(tensor))
    return torch.from_file(str(path), size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


class _PagingOut(io.BufferedWriter):
    """A file writer that releases the memory-mapped pages of the data that it has written."""

    def write(self, data: Any) -> int:
        written = super().write(data)
        page_out(np.frombuffer(data, np.uint8).ctypes.data, written)
        return written
