"""Reading and writing manifest.json, which lists a checkpoint's files with their sizes and checksums."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError, NewerFormat
from mastercopy.storage.disk import CHECKSUM, checksum
from mastercopy.storage.location import Location, Url

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
MAX_BYTES = 64 << 20
_REMEDY = "Restore it from a copy, or use an earlier checkpoint."
_SHARED_REMEDY = (
    "The run's other checkpoints may link the same file. --resume mends it from the model that the run started "
    "from, if --load-pretrained names that. Or else copy a whole one over it."
)
_VERSION = re.compile(rb'\s*\{\s*"format_version"\s*:\s*"?([0-9]{1,9}(?:\.[0-9]{1,9})?)')
_FIELDS = {
    "files": dict,
    "ties": dict,
    "buffers": list,
    "frozen": list,
    "widened": list,
    "optimizer_scalars": dict,
    "record": dict,
}


def encode(content: dict[str, Any]) -> bytes:
    """Serialize a manifest. Its last field is a checksum of the other fields, to detect damage."""
    return _indented(json.dumps({"format_version": FORMAT_VERSION, **content}))


@lru_cache(maxsize=4)  # Python indents JSON slowly, and a save reads its manifest again several times
def _indented(body: str) -> bytes:
    digest = xxhash.xxh3_128_hexdigest(body.encode())
    return json.dumps(json.loads(body) | {CHECKSUM: digest}, indent=1).encode() + b"\n"


def read(folder: Location) -> dict[str, Any]:
    """Read and validate the manifest in `folder`. The files that it lists are not checked."""
    return decode(read_bytes(folder), folder / FILE_NAME)


def read_bytes(folder: Location) -> bytes | None:
    """Return the bytes of the manifest in `folder`, or None if it has none."""
    path = folder / FILE_NAME
    if isinstance(path, Url):
        return path.read()
    try:
        with path.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unreadable(path, error) from error


def decode(raw: bytes | None, path: object) -> dict[str, Any]:
    """Parse and validate a manifest's bytes. `raw` is None if the file at `path` is missing."""
    if raw is None:
        raise DamagedCheckpoint(f"{path} is missing, so the checkpoint is incomplete. {_REMEDY}")
    try:
        if stated := _VERSION.match(raw[:200]):  # a later format may be larger, or laid out in another way
            _refuse_newer(path, float(stated[1]))
        if len(raw) > MAX_BYTES:
            raise ValueError(f"over {MAX_BYTES >> 20} MiB")
        content = json.loads(raw)
        version = content["format_version"]
        _refuse_newer(path, version)
        del content[CHECKSUM]
        if encode(content) != raw:
            raise ValueError("its checksum does not match")
        if version < 1 or not all(isinstance(content[field], kind) for field, kind in _FIELDS.items()):
            raise ValueError("a field has the wrong type")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} is damaged ({error}). {_REMEDY}") from error
    for name, entry in content["files"].items():
        if not is_plain_name(name) or not isinstance(entry, dict):
            raise CheckpointError(f"{path} lists {name!r}, which is not a file of its own folder. {_REMEDY}")
    return content


def needed_files(content: dict[str, Any], with_optimizer: bool) -> dict[str, Any]:
    files = content["files"]
    return {name: files[name] for name in files if with_optimizer or not name.startswith("optimizer")}


def _refuse_newer(path: object, version: float) -> None:
    if version > FORMAT_VERSION:
        problem = f"has format version {version:g}, newer than this release reads ({FORMAT_VERSION})"
        raise NewerFormat(f"{path} {problem}. Upgrade mastercopy.")


def _unreadable(path: object, error: OSError) -> MastercopyError:
    """Build the error for an unreadable file. It is not a `CheckpointError`, so a resume stops instead of skipping."""
    return MastercopyError(f"{path} cannot be read: {error.strerror}. Check its permissions and its disk.")


def looks_like_ours(folder: Path) -> bool:
    """Return whether `folder` holds a mastercopy checkpoint, even one with a damaged manifest or damaged files."""
    try:
        return (folder / FILE_NAME).is_file() and (any(folder.glob("model*.safetensors")) or bool(read(folder)))
    except CheckpointError as error:
        return isinstance(error, NewerFormat)


def is_plain_name(name: str) -> bool:
    """Return whether `name` is a single printable file name, which cannot lead out of its folder."""
    return name not in ("", ".", "..") and name.isprintable() and not {"/", "\\"} & set(name)


def check_file(path: Path, entry: dict[str, Any], is_shared: bool = False, shown: object = None) -> None:
    """Check a file's size and checksum against its manifest entry. Raise `DamagedCheckpoint` if they differ.

    For a downloaded copy, pass the original's location as `shown`, and the error names that location.
    """
    with reporting_damage(shown or path, is_shared):
        check_size(path.stat().st_size, entry)
        check_digest(checksum(path), entry)


class Mismatch(Exception):
    """How a file differs from its manifest entry. `reporting_damage` adds the file's name and the remedy."""


def check_size(size: int, entry: dict[str, Any]) -> None:
    if size != entry.get("bytes"):
        raise Mismatch(f"it has {size} bytes, not {entry.get('bytes')}")


def check_digest(digest: str, entry: dict[str, Any]) -> None:
    if digest != entry.get(CHECKSUM):
        raise Mismatch("its checksum does not match")


@contextmanager
def reporting_damage(path: object, is_shared: bool) -> Iterator[None]:
    """Raise `DamagedCheckpoint` if the block finds that the file `path` is missing, or raises `Mismatch`."""
    remedy = _SHARED_REMEDY if is_shared else _REMEDY
    try:
        yield
    except Mismatch as mismatch:
        raise DamagedCheckpoint(f"{path} is damaged: {mismatch}. {remedy}") from None
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{path} is missing. {remedy}") from None
    except OSError as error:
        raise _unreadable(path, error) from error
