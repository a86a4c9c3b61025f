"""Mending a frozen file from the model that its run started from. All the run's checkpoints may link that one file.

The manifest's checksum proves the result, so a wrong base changes nothing.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash

from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import find_vocabulary, stored_vocabulary
from mastercopy import manifest, ranks, tensorfile
from mastercopy.disk import CHECKSUM, ChecksummedFile
from mastercopy.errors import CheckpointError, DamagedCheckpoint, MastercopyError, url_scheme
from mastercopy.remote import objects
from mastercopy.remote.staging import Scratch
from mastercopy.remote.url import Location, Url
from mastercopy.sources.base import Source
from model import lora
from model.backbone import LoraConfig

_INDEX = "model.safetensors.index.json"


def mend_shared_files(place: Location, open_base: Callable[[str], Source], given: str | None) -> bool:
    """Write a checkpoint's damaged shared files again, and return whether any was mended. Call it on rank 0 alone.

    The base is the model `given`, or else one that the checkpoint names.
    """
    mended = False
    with ranks.alone(), suppress(MastercopyError, OSError):  # the caller then reports the damage
        content = objects.read_manifest(place) if isinstance(place, Url) else manifest.read(place)
        if not content.get("shared"):
            return False
        scratch = Scratch() if isinstance(place, Url) else None
        folder = scratch.folder if scratch else Path(str(place))
        damaged = [name for name in (_INDEX, *content["shared"]) if _is_damaged(place, folder, name, content)]
        for base in _bases(content["record"], given, open_base) if damaged and _INDEX not in damaged else ():
            for name in [name for name in damaged if _rewrite(folder / name, content, base)]:
                if isinstance(place, Url):
                    (place / name).upload(folder / name)
                ranks.warn(f"{place / name} was damaged, and is mended from {base.location}.")
                damaged.remove(name)
                mended = True
            if not damaged:
                break
    return mended


def _is_damaged(place: Location, folder: Path, name: str, content: dict[str, Any]) -> bool:
    """Check one file of the checkpoint. One in a bucket is downloaded into `folder` for that."""
    try:
        entry = content["files"].get(name, {})
        if isinstance(place, Url):
            objects.download(place, name, entry, folder / name)
        else:
            manifest.check_file(folder / name, entry)
    except DamagedCheckpoint:
        return True
    return False


def _bases(record: dict[str, Any], given: str | None, open_base: Callable[[str], Source]) -> Iterator[Source]:
    """Yield those of the possible bases that open. A URL is followed only if the user gave it."""
    recorded = (record.get("base_model"), record.get("flags", {}).get("load_pretrained"))
    names = [given, *(name for name in recorded if isinstance(name, str) and not url_scheme(name))]
    for name in filter(None, dict.fromkeys(names)):
        try:
            base = open_base(name)
        except MastercopyError:
            continue
        adapters = LoraConfig.recorded(base.record.get("model", {}))
        yield base if adapters in (None, LoraConfig.recorded(record.get("model", {}))) else lora.merged(base)


def _rewrite(path: Path, content: dict[str, Any], base: Source) -> bool:
    """Write a file as `base` gives it, if that has the manifest's checksum. Writing in place mends every hard link."""
    digest = xxhash.xxh3_128()
    try:
        parts = _tensor_parts(path, base) if path.suffix == ".safetensors" else _tokenizer_parts(path, content, base)
        for part in parts():
            digest.update(part)
    except (MastercopyError, KeyError, RuntimeError):  # it is another model
        return False
    if digest.hexdigest() != content["files"][path.name][CHECKSUM]:
        return False
    if path.is_symlink():  # what it points to is not ours
        path.unlink()
    with ChecksummedFile(path) as file:
        for part in parts():
            file.write(part)
        file.finish()
    return True


def _tensor_parts(path: Path, base: Source) -> Callable[[], Iterator[bytes | memoryview]]:
    """Return a function that yields the file's bytes. Rows that the run added to a table come from the file itself."""
    index = json.loads(path.with_name(_INDEX).read_bytes())["weight_map"]
    names = [name for name, file in index.items() if file == path.name]
    added = {}
    with suppress(CheckpointError):  # it is cut short or missing
        damaged = tensorfile.TensorFiles([path])
        grown = [name for name in names if name in damaged.tensors and damaged.tensors[name] != base.tensors[name]]
        added = {name: damaged.read(name)[base.tensors[name].shape[0] :].clone() for name in grown}

    def read(name: str) -> torch.Tensor:
        return torch.cat([base.read(name), added[name]]) if name in added else base.read(name)

    def parts() -> Iterator[bytes | memoryview]:
        yield tensorfile.header({name: (damaged if name in added else base).tensors[name] for name in names})
        yield from (tensorfile.tensor_bytes(read(name)) for name in names)

    return parts


def _tokenizer_parts(path: Path, content: dict[str, Any], base: Source) -> Callable[[], Iterator[bytes | memoryview]]:
    spec = TokenizerSpec(**content["record"]["tokenizer"])
    vocabulary = stored_vocabulary(spec.type, base.attachment) or find_vocabulary(spec.type, spec.vocabulary)
    data = Tokenizer(spec, vocabulary).files()[path.name]
    return lambda: iter([data])
