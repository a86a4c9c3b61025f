"""Reading the entries of a `torch.distributed.checkpoint` (DCP) folder, joining each tensor from its chunks."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mastercopy.checkpoint.source import TensorInfo
from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported
from mastercopy.formats.imports.pickles import read_plain_pickle, read_saved_part
from mastercopy.storage.manifest import is_plain_name

METADATA = ".metadata"


class _Place(NamedTuple):
    path: Path
    offset: int
    length: int


class _Chunk(NamedTuple):
    starts: tuple[int, ...]
    sizes: tuple[int, ...]


class DcpFiles:
    """The entries of one DCP folder. Opening it checks that no file or chunk is missing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.paths: dict[str, tuple[Any, ...]] = {}  # flat key -> its path of keys in the nested state dict
        self.tensors: dict[str, TensorInfo] = {}  # the entries that are tensors; all others are pickled objects
        self._chunks: dict[str, list[_Chunk]] = {}
        self._places: dict[tuple[str, tuple[int, ...]], _Place] = {}
        path = folder / METADATA
        metadata = read_plain_pickle(path)
        try:
            self._list_places(metadata.storage_data)
            self._list_entries(metadata.state_dict_metadata, metadata.planner_data or {})
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise CheckpointError(f"{path} does not describe a distributed checkpoint ({error!r}).") from error

    def _list_places(self, storage: dict[Any, Any]) -> None:
        ends: dict[Path, int] = {}
        for index, stored in storage.items():
            if not all(map(is_plain_name, stored.relative_path.split("/"))):
                listed = f"{self.folder / METADATA} lists {stored.relative_path!r}"
                raise CheckpointError(f"{listed}, which is not a file of its own folder.")
            if transforms := getattr(stored, "transform_descriptors", None):
                raise Unsupported(f"{self.folder} was saved through the extension {transforms[0]}, which is not read.")
            place = _Place(self.folder / stored.relative_path, stored.offset, stored.length)
            self._places[index.fqn, tuple(getattr(index, "offset", None) or ())] = place
            ends[place.path] = max(ends.get(place.path, 0), place.offset + place.length)
        for path, end in ends.items():
            if not path.is_file():
                raise DamagedCheckpoint(f"{path} is missing. Copy the files of all ranks.")
            if path.stat().st_size < end:
                raise CheckpointError(f"{path} is cut off: it has {path.stat().st_size} bytes of {end}. Copy it again.")

    def _list_entries(self, entries: dict[str, Any], paths: dict[str, Any]) -> None:
        for key, entry in entries.items():
            if not isinstance(key, str):
                raise TypeError("a key is not a string")
            self.paths[key] = tuple(map(str, paths.get(key) or (key,)))
            if not hasattr(entry, "chunks"):
                if (key, ()) not in self._places:
                    raise KeyError(key)
                continue
            properties = entry.properties.pickled_state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            if not isinstance(dtype, torch.dtype):
                raise TypeError(f"{key} has no dtype")
            self.tensors[key] = TensorInfo(tuple(torch.Size(entry.size)), dtype)
            chunks = {_Chunk(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks}
            self._chunks[key] = [chunk for chunk in chunks if math.prod(chunk.sizes)]
            is_stored = all((key, chunk.starts) in self._places for chunk in self._chunks[key])
            if not is_stored or not _cover_exactly(self._chunks[key], self.tensors[key].shape):
                problem = f"the chunks of {key} in {self.folder} leave a gap or overlap"
                raise CheckpointError(f"{problem}: they do not make a tensor of shape {list(entry.size)}.")

    def read(self, key: str) -> Any:
        if key not in self.tensors:
            return read_saved_part(*self._places[key, ()])
        shape, dtype = self.tensors[key]
        whole = torch.empty(shape, dtype=dtype)
        for starts, sizes in self._chunks[key]:
            place = self._places[key, starts]
            chunk = read_saved_part(*place)
            if not isinstance(chunk, Tensor) or (chunk.shape, chunk.dtype) != (sizes, dtype):
                raise CheckpointError(f"{place.path} does not hold the chunk of {key} that {METADATA} describes.")
            whole[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))] = chunk
        return whole


def _cover_exactly(chunks: list[_Chunk], shape: tuple[int, ...]) -> bool:
    """Return whether `chunks` tile a tensor of `shape`, with no gap or overlap."""
    spans = [[(start, start + size) for start, size in zip(*chunk, strict=True)] for chunk in chunks]
    if any(len(span) != len(shape) for span in spans):
        return False
    cuts = []
    for dim, length in enumerate(shape):
        edges = sorted({0, length, *(edge for span in spans for edge in span[dim])})
        if edges[0] < 0 or edges[-1] > length:
            return False
        cuts.append({edge: number for number, edge in enumerate(edges)})
    counts = np.zeros([len(cut) - 1 for cut in cuts], np.int32)
    for span in spans:
        counts[tuple(slice(cut[start], cut[stop]) for cut, (start, stop) in zip(cuts, span, strict=True))] += 1
    return not math.prod(shape) or bool((counts == 1).all())
