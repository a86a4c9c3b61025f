"""Reading safetensors files, and writing them as a stream. The safetensors package needs all tensors in memory."""

import json
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mastercopy.checkpoint.source import TensorInfo
from mastercopy.errors import CheckpointError, Unsupported
from mastercopy.storage.disk import ChecksummedFile

Layout = dict[str, dict[str, TensorInfo]]  # for each file name, the tensors in that file, in order

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# This dtype packs two values a byte. PyTorch's last dimension counts pairs, and safetensors counts values.
_PACKED = torch.float4_e2m1fn_x2
_MAX_HEADER_BYTES = 100_000_000  # as in the safetensors package


def header(tensors: Mapping[str, TensorInfo]) -> bytes:
    """Return the safetensors header for a file that holds `tensors` in the given order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, info in tensors.items():
        if info.dtype not in _CODES:
            raise CheckpointError(f"{name} has dtype {info.dtype}, which safetensors cannot hold.")
        if info.dtype == _PACKED and not info.shape:
            raise CheckpointError(f"{name} is a packed float4 pair without a dimension, which safetensors cannot hold.")
        shape = (*info.shape[:-1], 2 * info.shape[-1]) if info.dtype == _PACKED else info.shape
        span = [offset, offset + info.nbytes]
        entries[name] = {"dtype": _CODES[info.dtype], "shape": shape, "data_offsets": span}
        offset += info.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(read: Callable[[int], bytes], size: int, path: object) -> tuple[int, list[Any]]:
    """Read the header of a file of `size` bytes from its start. The safetensors package reads only local files.

    Return where the first tensor begins, and the tensors in order, as JSON for `infos`.
    """
    try:
        length = int.from_bytes(read(8), "little")
        if length > min(size, _MAX_HEADER_BYTES):
            raise ValueError("its header is too long")
        entries = [(name, each) for name, each in json.loads(read(length)).items() if name != "__metadata__"]
        entries.sort(key=lambda entry: entry[1]["data_offsets"])
        listed = [(name, each["dtype"], list(map(operator.index, each["shape"]))) for name, each in entries]
        ends = list(accumulate((info.nbytes for info in infos(listed).values()), initial=0))
        if [each["data_offsets"] for _, each in entries] != list(map(list, pairwise(ends))):
            raise ValueError("its tensors do not follow each other")
        if 8 + length + ends[-1] != size:
            raise ValueError("its tensors do not fill it")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a whole safetensors file ({error}).") from error
    return 8 + length, listed


def infos(listed: Iterable[Any]) -> dict[str, TensorInfo]:
    return {name: _info(code, tuple(shape), name) for name, code, shape in listed}


def flattened(tensor: Tensor) -> Tensor:
    """Return a tensor's values in row-major order, in a form that can be viewed as bytes. Copy only if necessary."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of one value or none counts as contiguous with any stride.
    return flat if len(flat) > 1 else flat.as_strided(flat.shape, (1,))


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's raw bytes in row-major order, without a copy if it is contiguous and on the CPU."""
    if tensor.dtype == torch.float32 and tensor.is_cpu and tensor.numel():  # the usual case, in fewer calls
        return tensor.numpy(force=True).ravel().data.cast("B")
    return flattened(tensor.cpu()).view(torch.uint8).numpy().data


def write_files(
    folder: Path, layout: Layout, pieces: Iterable[tuple[str, Tensor]], sync_every: int = 0
) -> dict[str, Any]:
    """Stream tensors into the files of `layout`, sync them to disk, and return their entries for the manifest.

    `pieces` yields (file name, next tensor or part of a tensor). Pieces of different files may be interleaved.
    """
    with ExitStack() as stack:
        files = {name: stack.enter_context(ChecksummedFile(folder / name, sync_every)) for name in layout}
        for name, file in files.items():
            file.write(header(layout[name]))
        for name, piece in pieces:
            files[name].write(tensor_bytes(piece))
            del piece  # free the memory before the next piece is read
        return {name: file.finish() for name, file in files.items()}


def checksums(layout: Layout, pieces: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """Return the checksum of each file that `write_files` would write."""
    hashes = {name: xxhash.xxh3_128(header(tensors)) for name, tensors in layout.items()}
    for name, piece in pieces:
        hashes[name].update(tensor_bytes(piece))
    return {name: each.hexdigest() for name, each in hashes.items()}


def shard_files(stem: str, tensors: Mapping[str, TensorInfo], limit: int, apart: Container[str] = ()) -> Layout:
    """Divide tensors among files of at most `limit` bytes, named as Hugging Face names them.

    A tensor larger than `limit` gets its own file. Tensors named in `apart` come first, in separate files.
    """
    shards: list[dict[str, TensorInfo]] = [{}]
    size = 0
    # Wide dtypes go first, so that every tensor is aligned.
    for name, info in sorted(tensors.items(), key=lambda item: (item[0] not in apart, -item[1].dtype.itemsize)):
        if shards[-1] and (size + info.nbytes > limit or (name in apart) != (next(iter(shards[-1])) in apart)):
            shards.append({})
            size = 0
        shards[-1][name] = info
        size += info.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{i:05d}-of-{len(shards):05d}.safetensors": shard for i, shard in enumerate(shards, 1)}


def shard_index(layout: Layout) -> bytes:
    """Return the content of the `.index.json` file that says which shard holds each tensor."""
    weight_map = {name: file for file, tensors in layout.items() for name in tensors}
    total = sum(layout[file][name].nbytes for name, file in weight_map.items())
    return json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()


def _info(code: str, shape: tuple[int, ...], where: str) -> TensorInfo:
    dtype = _DTYPES.get(code)
    if dtype is None or (dtype == _PACKED and shape[-1] % 2):
        raise Unsupported(f"{where} is {code} of shape {list(shape)}, which PyTorch cannot hold.")
    return TensorInfo((*shape[:-1], shape[-1] // 2) if dtype == _PACKED else shape, dtype)


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self.layout: Layout = {}
        self._handles: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                # A memory map would keep every page that was read in the process's resident set.
                handle = safe_open(path, framework="pt", backend="pread")
                for name in handle.offset_keys():
                    part = handle.get_slice(name)
                    self.tensors[name] = _info(part.get_dtype(), tuple(part.get_shape()), f"{name} in {path}")
                    self._handles[name] = handle
                    self._paths[name] = path
                self.layout[path.name] = {name: self.tensors[name] for name in handle.offset_keys()}
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is not a whole safetensors file ({error}).") from error

    def close(self) -> None:
        self._handles.clear()

    def read(self, name: str) -> Tensor:
        info = self.tensors[name]
        if not info.nbytes:
            return torch.empty(info.shape, dtype=info.dtype)
        if info.dtype == _PACKED:  # the pread backend returns the wrong shape for packed float4
            return safe_open(self._paths[name], framework="pt").get_tensor(name)
        return self._handles[name].get_tensor(name)
