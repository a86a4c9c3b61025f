"""Repairing a damaged file of frozen weights, which a run's checkpoints share, from the run's starting model.

A rebuilt file must match the manifest's checksum, so a wrong base model changes nothing.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import xxhash

from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import HuggingFaceVocabulary, find_vocabulary, stored_vocabulary
from mastercopy.checkpoint import tensorfile
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.errors import DamagedCheckpoint, MastercopyError, url_scheme
from mastercopy.live.notes import split_of
from mastercopy.runtime import ranks
from mastercopy.runtime.hub import at_revision
from mastercopy.storage import manifest
from mastercopy.storage.bucket import objects
from mastercopy.storage.bucket.staging import Scratch
from mastercopy.storage.disk import CHECKSUM
from mastercopy.storage.location import Location, Url
from model.adapting import AdaptedSource
from model.backbone import RunOptions
from model.registry import config_from_record, family_of
from model.tokenizer_choice import fitted_vocabulary

_INDEX = "model.safetensors.index.json"


def mend_shared_files(place: Location, open_base: Callable[[str], Source], given: str | None) -> bool:
    """Rebuild a checkpoint's damaged shared files, and return whether any was repaired. Call only on rank 0.

    The files are rebuilt from the model `given`, or else from a base model that the checkpoint names.
    """
    mended = False
    with ranks.alone(), suppress(MastercopyError, OSError):  # the caller then reports the damage
        content = manifest.read(place)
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
    """Return whether a checkpoint file is damaged. A file in a bucket is first downloaded into `folder`."""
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
    """Yield each candidate base model that can be opened. A URL is tried only if the user gave it."""
    recorded = (record.get("base_model"), record.get("flags", {}).get("load_pretrained"))
    names = [given, *(name for name in recorded if isinstance(name, str) and not url_scheme(name))]
    if revision := record.get("revision"):
        names = [at_revision(name, revision) for name in names if name]
    for name in filter(None, dict.fromkeys(names)):
        with suppress(MastercopyError):
            yield open_base(name)


def _rewrite(path: Path, content: dict[str, Any], base: Source) -> bool:
    """Rebuild a file from `base` if the result has the manifest's checksum. Writing in place fixes all hard links."""
    digest = xxhash.xxh3_128()
    try:
        parts = _parts_of(path, content["record"], base)
        for part in parts():
            digest.update(part)
    except (MastercopyError, KeyError, RuntimeError):  # `base` is not the run's starting model
        return False
    if digest.hexdigest() != content["files"][path.name][CHECKSUM]:
        return False
    if path.is_symlink():  # do not write through a symlink: its target does not belong to the run
        path.unlink()
    path.touch()
    with path.open("r+b") as file:  # overwriting in place makes an interruption harmless
        file.writelines(parts())
        file.truncate()
        file.flush()
        os.fsync(file.fileno())
    return True


def _parts_of(path: Path, record: dict[str, Any], base: Source) -> Callable[[], Iterable[bytes | memoryview]]:
    """Return a function that yields the bytes that a run starting from `base` would have written to `path`."""
    spec = TokenizerSpec(**record["tokenizer"])
    vocabulary = stored_vocabulary(spec.type, base.attachment) or find_vocabulary(spec.type, spec.vocabulary)
    if isinstance(vocabulary, HuggingFaceVocabulary):
        rows = base.record["model"]["vocab_size"]
        vocabulary = fitted_vocabulary(vocabulary, rows, record["flags"].get("add_tokens", ()))
    tokenizer = Tokenizer(spec, vocabulary)
    if path.suffix != ".safetensors":
        return lambda: [tokenizer.files()[path.name]]
    index = json.loads(path.with_name(_INDEX).read_bytes())["weight_map"]
    names = [name for name, file in index.items() if file == path.name]
    start = _as_at_the_start(record, base, tokenizer)
    header = tensorfile.header({name: start.tensors[name] for name in names})
    return lambda: chain([header], (tensorfile.tensor_bytes(start.read(name)) for name in names))


def _as_at_the_start(record: dict[str, Any], base: Source, tokenizer: Tokenizer) -> Source:
    """Return `base` adapted as at the start of the run, such as with added positions. Uses a meta-device model."""
    config, flags = config_from_record(record["model"]), record["flags"]
    with torch.device("meta"):
        module = family_of(config).build(config, RunOptions())
    module.tokenizer = tokenizer
    tensors = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        split, shape = split_of(tensor), tuple(tensor.shape)
        tensors[name] = TensorInfo(split.whole_shape(shape) if split else shape, torch.float32)
    live: Any = SimpleNamespace(module=module, tensors=tensors)
    return AdaptedSource(base, live, flags["seed"], flags.get("position_init") == "copy")
