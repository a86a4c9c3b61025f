"""Reading other programs' `torch.save` files and pickles without running any code that they refer to.

`torch.load` either refuses an unknown class or runs its code, so this module parses the zip and legacy formats itself.
Tensors in the zip format are memory-mapped, and `borrowed` releases their pages after use.
"""

import ctypes
import io
import mmap
import struct
import sys
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported, some_of
from mastercopy.formats.imports.unpickling import Unpickler, UnreadTensor

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_ENTRY = struct.Struct("<26xHH")  # the last two fields of a zip entry's header: name and padding lengths
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MADV_PAGEOUT = 21
_MIN_BYTES = 1 << 20


@contextmanager
def _explain_errors(where: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{where} is missing. Copy it again.") from error
    except PermissionError as error:
        raise CheckpointError(f"{where} cannot be read: {error.strerror}. Check its permissions.") from error
    except Exception as error:  # a damaged pickle can raise anything
        cause = type(error).__name__
        raise CheckpointError(f"{where} is damaged or is not a PyTorch file ({cause}). Copy it again.") from error


def _start_of(entry: zipfile.ZipInfo, file: IO[bytes]) -> int:
    """Return the offset in `file` at which a zip entry's data starts."""
    if entry.compress_type != zipfile.ZIP_STORED:
        raise NotImplementedError("torch.save does not compress")
    file.seek(entry.header_offset)
    return entry.header_offset + _ZIP_ENTRY.size + sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size)))


def _load_zip(file: IO[bytes], whole: Any) -> Any:
    """Load a `torch.save` zip file. The tensors returned are views of `whole`, a storage with the bytes of `file`."""
    entries = {entry.filename.partition("/")[2]: entry for entry in zipfile.ZipFile(file).infolist()}

    def record(name: str) -> bytes:
        entry = entries[name]
        file.seek(_start_of(entry, file))
        data = file.read(entry.file_size)
        if entry.CRC not in (0, zlib.crc32(data)):  # 0 means no CRC was saved, which `ZipFile.read` would reject
            raise zipfile.BadZipFile
        return data

    def storage(key: str, _size: int) -> Tensor:
        entry = entries[f"data/{key}"]
        start = _start_of(entry, file)
        return torch.empty(0, dtype=torch.uint8).set_(whole[start : start + entry.file_size])

    if "byteorder" in entries and record("byteorder") != b"little":
        raise NotImplementedError("big-endian tensors")
    return Unpickler(io.BytesIO(record("data.pkl")), storage).load()


def _load_legacy(file: IO[bytes]) -> Any:
    """Load the format from before PyTorch 1.6: five pickles, then each storage preceded by its length."""
    storages: dict[str, Tensor] = {}

    def storage(key: str, size: int) -> Tensor:
        return storages.setdefault(key, torch.empty(size, dtype=torch.uint8))

    if Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("no magic number")
    _version, _machine, content, keys = (Unpickler(file, storage).load() for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise ValueError("storages without data")
    for key in keys:
        file.read(8)
        if file.readinto(storages[key].numpy()) != len(storages[key]):  # type: ignore[attr-defined]
            raise EOFError
    return content


def read_saved(path: Path) -> Any:
    """Load a `torch.save` file. Tensors are memory-mapped, except in the format from before PyTorch 1.6."""
    with _explain_errors(path), path.open("rb") as file:
        is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        file.seek(0)
        if is_zip:
            return _load_zip(file, UntypedStorage.from_file(str(path), False, path.stat().st_size))
        return _load_legacy(file)


def read_saved_part(path: Path, offset: int, length: int) -> Any:
    """Load `torch.save` data from a byte range of a file, after verifying its CRCs if it has any."""
    with _explain_errors(path), path.open("rb") as file:
        file.seek(offset)
        data = bytearray(file.read(length))
        part = io.BytesIO(data)
        archive = zipfile.ZipFile(part)
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile
        return _load_zip(part, torch.frombuffer(data, dtype=torch.uint8).untyped_storage())


def read_pickle(path: Path) -> dict[str, Any]:
    content = read_saved(path)
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a checkpoint's dictionary.")
    return content


def read_plain_pickle(path: Path) -> Any:
    with _explain_errors(path), path.open("rb") as file:
        return Unpickler(file).load()


def tensors_in(state_dict: Mapping[str, Any], where: object) -> dict[str, Tensor]:
    """Return the tensors of a state dict. Raise `Unsupported` if one could not be read, rather than skip it."""
    if unread := [str(name) for name, value in state_dict.items() if isinstance(value, UnreadTensor)]:
        problem = f"{where} holds {some_of(unread)} as sparse, quantised or sharded tensors"
        raise Unsupported(f"{problem}, which are not read. Save them as plain tensors.")
    return {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}


def page_out(address: int, size: int) -> None:
    """Ask Linux to reclaim the pages of a memory range. Do nothing for a small range, or on other systems."""
    if sys.platform == "linux" and size >= _MIN_BYTES:
        start = address - address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), _MADV_PAGEOUT)


def borrowed(mapped: Tensor) -> Tensor:
    """Return a view of a memory-mapped tensor. The pages are released when the view is garbage-collected."""
    view = mapped.detach()
    weakref.finalize(view, page_out, view.data_ptr(), view.nbytes)
    return view
