"""safetensors files. The library reads them; it can write only from memory, so we stream the writes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mastercopy.errors import CheckpointError
from mastercopy.sources.base import TensorInfo

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def header(tensors: Mapping[str, TensorInfo]) -> bytes:
    """The start of a file whose tensors follow in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, info in tensors.items():
        if info.dtype not in _CODES:
            raise CheckpointError(f"{name} has dtype {info.dtype}, which safetensors cannot hold.")
        span = [offset, offset + info.nbytes]
        entries[name] = {"dtype": _CODES[info.dtype], "shape": info.shape, "data_offsets": span}
        offset += info.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def shard_files(stem: str, tensors: Mapping[str, TensorInfo], limit: int) -> dict[str, list[str]]:
    """Deal tensors into files of at most `limit` bytes, named as Hugging Face names them."""
    shards: list[list[str]] = [[]]
    size = 0
    # Wide dtypes go first, so that every tensor is aligned.
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        if shards[-1] and size + tensors[name].nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += tensors[name].nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{i:05d}-of-{len(shards):05d}.safetensors": names for i, names in enumerate(shards, 1)}


def shard_index(files: Mapping[str, list[str]], tensors: Mapping[str, TensorInfo]) -> bytes:
    weight_map = {name: file for file, names in files.items() for name in names}
    total = sum(info.nbytes for info in tensors.values())
    return json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()


class TensorFiles:
    """Several files read as one."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._handles: dict[str, Any] = {}
        for path in paths:
            try:
                # A memory map would keep every page that was read in the process's resident set.
                handle = safe_open(path, framework="pt", backend="pread")
                for name in handle.offset_keys():
                    part = handle.get_slice(name)
                    self.tensors[name] = TensorInfo(tuple(part.get_shape()), _DTYPES[part.get_dtype()])
                    self._handles[name] = handle
            except (SafetensorError, OSError, KeyError) as error:
                raise CheckpointError(f"{path} is not a whole safetensors file ({error}).") from error

    def read(self, name: str) -> Tensor:
        return self._handles[name].get_tensor(name)
