"""Finding and memory-mapping Megatron corpora: PREFIX.bin holds token ids, and PREFIX.idx their offsets."""

import errno
import glob
import os
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data_utils.mapping import map_array
from data_utils.readers.files import out_of_memory
from data_utils.readers.finding import corpus_files
from mastercopy import MastercopyError
from mastercopy.runtime import ranks

_MAGIC = b"MMIDIDX\0\0"
_OLDER_MAGIC = b"TNTIDX"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequence count, document count + 1
_ID_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SUFFIXES = (".idx", ".bin")
_CHECKED_AT_ONCE = 1 << 16
_COPY_AGAIN = "Copy both files again, or make them again with Megatron's preprocessor."


def indexed_prefixes(name: str) -> list[str]:
    """Return the prefixes of the .bin/.idx pairs that `name` matches. A text corpus gives an empty list."""
    if not os.path.lexists(name) and any(os.path.lexists(name + suffix) for suffix in _SUFFIXES):
        return [name]
    if all(os.path.lexists(name + suffix) for suffix in _SUFFIXES):
        ranks.warn_once(f"{name} is read, and not the pair with that prefix. For the pair, give {name}.idx.")
    matches = [name] if os.path.lexists(name) else glob.glob(name, recursive=True)
    inside = [str(path) for match in matches if os.path.isdir(match) for path in Path(match).rglob("*.idx")]
    if not matches:  # `name` may be a glob of prefixes, without a suffix
        return [path.removesuffix(".idx") for path in sorted(glob.glob(f"{name}.idx", recursive=True))]
    if not any(map(_is_indexed, [*matches, *inside])):
        return []
    files = [str(path) for path in corpus_files(name)]
    if text := [file for file in files if not file.endswith(_SUFFIXES)]:
        remedy = "Give the prefixes, or a pattern that ends in .idx."
        raise MastercopyError(f"{name} holds Megatron's indexed files and others too, such as {text[0]}. {remedy}")
    return list(dict.fromkeys(file[: -len(".idx")] for file in files))


def _is_indexed(path: str) -> bool:
    """Return whether a file is part of a Megatron corpus, even an incomplete one. The suffix alone is no proof."""
    stem, suffix = os.path.splitext(path)
    if suffix not in _SUFFIXES:
        return False
    with suppress(OSError), open(f"{stem}.idx", "rb") as index:
        return os.path.lexists(f"{stem}.bin") or index.read(len(_MAGIC)).startswith((_MAGIC, _OLDER_MAGIC))
    return all(os.path.lexists(stem + each) for each in _SUFFIXES)


def map_pair(prefix: str) -> tuple[np.ndarray, NDArray[np.int64]]:
    """Validate a .bin/.idx pair. Return the memory-mapped ids, and the end offset of each non-empty document."""
    index, data = (Path(prefix + suffix) for suffix in _SUFFIXES)
    try:
        id_type, lengths, offsets, firsts = _map_index(index)
        ends = _sequence_ends(index, lengths, offsets, id_type.itemsize)
        needed = int(ends[-1]) * id_type.itemsize if len(ends) else 0
        size = data.stat().st_size
        if size != needed:
            problem = "is cut short" if size < needed else "is longer than its index says"
            sizes = f"it has {size:,} bytes, and {index} lists {needed:,}"
            raise MastercopyError(f"{data} {problem}: {sizes}. {_COPY_AGAIN}")
        if not needed:
            raise MastercopyError(f"the corpus {prefix} holds no text.")
        return map_array(data, id_type), _document_ends(index, ends, firsts)
    except MemoryError as error:
        raise out_of_memory(index) from error
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise out_of_memory(data) from error
        problem = f"{error.filename or prefix} cannot be read: {error.strerror}"
        raise MastercopyError(f"{problem}. An indexed corpus needs both {data.name} and {index.name}.") from error


def _map_index(index: Path) -> tuple[np.dtype, np.ndarray, np.ndarray, np.ndarray]:
    """Read an .idx file: the id dtype, the sequences' lengths and byte offsets, and each document's first sequence."""
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if header.startswith(_OLDER_MAGIC):
        remedy = "Make it again with --dataset-impl mmap, or with today's preprocessor."
        raise MastercopyError(f"{index} has Megatron's older layout, `lazy` or `cached`, which is not read. {remedy}")
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise MastercopyError(f"{index} is not an index of Megatron's: it does not begin with MMIDIDX. {_COPY_AGAIN}")
    if len(header) < _HEADER.size:
        raise MastercopyError(f"{index} is cut short: it has only {len(header)} bytes. {_COPY_AGAIN}")
    _, version, code, sequences, borders = _HEADER.unpack(header)
    if version != 1:
        raise MastercopyError(f"{index} has version {version}, and only 1 is read. {_COPY_AGAIN}")
    if code not in _ID_TYPES:
        raise MastercopyError(f"{index} has ids of type {code}, which is none of Megatron's integers. {_COPY_AGAIN}")
    needed = _HEADER.size + 12 * sequences + 8 * borders
    size = index.stat().st_size
    if sequences and size == needed + sequences:
        raise MastercopyError(f"{index} is of a multimodal corpus, which is not read. Give one of text alone.")
    if size != needed:
        problem = "is cut short" if size < needed else "is damaged"
        sizes = f"it has {size:,} bytes, and its header needs {needed:,}"
        raise MastercopyError(f"{index} {problem}: {sizes}. {_COPY_AGAIN}")
    body = map_array(index, np.uint8)[_HEADER.size :]
    lengths, offsets, firsts = np.split(body, [4 * sequences, 12 * sequences])
    return np.dtype(_ID_TYPES[code]), lengths.view("<i4"), offsets.view("<i8"), firsts.view("<i8")


def _sequence_ends(index: Path, lengths: np.ndarray, offsets: np.ndarray, id_bytes: int) -> NDArray[np.int64]:
    """Return each sequence's end offset in tokens, and check that the sequences are contiguous."""
    ends = np.empty(len(lengths), np.int64)
    for first in range(0, len(lengths), _CHECKED_AT_ONCE):
        part = slice(first, first + _CHECKED_AT_ONCE)
        sizes = lengths[part].astype(np.int64)
        ends[part] = sizes.cumsum() + (ends[first - 1] if first else 0)
        wrong = (sizes < 0) | (offsets[part] != (ends[part] - sizes) * id_bytes)
        if wrong.any():
            problem = f"sequence {first + wrong.argmax():,} does not follow the one before it"
            raise MastercopyError(f"{index} is damaged: {problem}. {_COPY_AGAIN}")
    return ends


def _document_ends(index: Path, ends: NDArray[np.int64], firsts: np.ndarray) -> NDArray[np.int64]:
    if len(firsts) > 1:  # without document boundaries, each sequence is a document, as in Megatron's GPT
        if firsts[0] != 0 or firsts[-1] != len(ends) or (firsts[1:] < firsts[:-1]).any():
            raise MastercopyError(f"{index} is damaged: its documents do not divide its sequences. {_COPY_AGAIN}")
        if len(firsts) != len(ends) + 1 or (firsts[1:] == firsts[:-1]).any():
            ends = ends[firsts[firsts > 0] - 1]
    has_tokens = np.append(ends[0] > 0, ends[1:] > ends[:-1])
    return ends if has_tokens.all() else ends[has_tokens]
