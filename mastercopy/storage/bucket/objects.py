"""Atomically writing, replacing and deleting one checkpoint in an object store, which cannot rename.

A checkpoint exists once its manifest does, which is one atomic write. While it is being replaced, the new files are
under `.incoming/`, named by their checksums, and a reader looks there first. They get their final names afterwards.

Before any change, `.unfinished` lists the objects that the change may leave behind. So `tidy` can finish or undo it
after a crash, and never deletes an object that mastercopy did not write.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mastercopy.errors import Archived, CheckpointError, DamagedCheckpoint, some_of
from mastercopy.storage import manifest
from mastercopy.storage.bucket import lease
from mastercopy.storage.disk import CHECKSUM
from mastercopy.storage.location import Listed, Url, aside

UNFINISHED = ".unfinished"
OWN_FILE = re.compile(
    r"(model|optimizer)[-\w]*\.safetensors(\.index\.json)?|rng\.json|tokenizer\w*\.(json|model)"
    r"|(vocab|merges|tekken|added_tokens|special_tokens_map|(generation|(pre)?processor)_config)\.(json|txt)"
    r"|(spiece|spm|sentencepiece(\.bpe)?)\.model|chat_template\.(jinja|json)"
)
_INCOMING = ".incoming/"

Files = Mapping[str, Mapping[str, Any]]  # each file's name -> its manifest entry (size and checksum)


def _incoming(entry: Mapping[str, Any]) -> str:
    return f"{_INCOMING}{entry.get(CHECKSUM)}"


def contents(url: Url) -> dict[str, Listed]:
    return {name: listed for name, listed in url.listing().items() if not name.startswith(f"{lease.FOLDER}/")}


def holds_anything(url: Url) -> bool:
    """Return whether the prefix holds any objects besides the remains of an interrupted first upload."""
    names = contents(url).keys()
    return bool(names - _left_behind(url)) if UNFINISHED in names and manifest.FILE_NAME not in names else bool(names)


def places_of(url: Url, name: str, entry: Mapping[str, Any]) -> list[Url]:
    """Return where a reader looks for a checkpoint's file, in order."""
    return [url / _incoming(entry), url / name]


def download(url: Url, name: str, entry: dict[str, Any], target: Path) -> None:
    for is_last_try in (False, True):  # try twice, in case the transfer corrupted the file
        if not any(each.download(target, entry.get("bytes")) for each in places_of(url, name, entry)):
            target.unlink(missing_ok=True)
        try:
            return manifest.check_file(target, entry, shown=url / name)
        except DamagedCheckpoint:
            if is_last_try:
                raise


def announce(url: Url, names: Iterable[str]) -> None:
    """Record in `.unfinished` the objects that `tidy` may delete."""
    (url / UNFINISHED).write(json.dumps(sorted(names)).encode())


def begin(url: Url, files: Files) -> dict[str, str]:
    """List a new checkpoint's objects in `.unfinished`, and return the name under which to upload each file."""
    present = tidy(url)
    if manifest.FILE_NAME in present:
        try:
            replaced = manifest.read(url)["files"]
        except Archived:
            replaced = list(filter(OWN_FILE.fullmatch, present))
        except CheckpointError as error:
            raise CheckpointError(f"it is not replaced, as {error}") from error
        names = {name: _incoming(entry) for name, entry in files.items()}
    elif present:
        raise CheckpointError(f"it holds other objects than a mastercopy checkpoint: {some_of(present, 3)}. Move them.")
    else:
        replaced = {}
        names = {name: name for name in files}
    announce(url, {*names.values(), *replaced})
    return names


def commit(url: Url, data: bytes, uploaded: Mapping[str, str]) -> dict[str, Listed]:
    """Check that every file was uploaded in full, then write the manifest `data`. Return the new listing."""
    present = contents(url)
    for name, entry in json.loads(data)["files"].items():
        if uploaded[name] not in present or present[uploaded[name]].size != entry["bytes"]:
            raise CheckpointError(f"the store does not list all of {name}. Do all nodes reach the same one?")
    (url / manifest.FILE_NAME).write(data)
    return tidy(url)


def remove(url: Url, names: Iterable[str]) -> None:
    """Delete a checkpoint: first its manifest, then the objects in `names`."""
    announce(url, names)
    (url / manifest.FILE_NAME).delete()
    tidy(url)


def copy(url: Url, target: Url) -> list[str]:
    """Copy all objects of a checkpoint, even if damaged, with the manifest last. Return their names."""
    names = sorted(tidy(url), key=lambda name: name == manifest.FILE_NAME)
    for name in names:
        (target / name).copy_from(url / name)
    return names


def tidy(url: Url) -> dict[str, Listed]:
    """Finish or undo an interrupted change, so that the objects match the manifest. Return the new listing."""
    present = contents(url)
    if UNFINISHED not in present and aside(UNFINISHED) not in present:
        return present
    surplus = _left_behind(url) | {name for name in present if name.startswith(_INCOMING)}
    try:
        files = manifest.read(url)["files"] if manifest.FILE_NAME in present else {}
    except (CheckpointError, Archived):  # without a readable manifest, no file is safe to delete
        files, surplus = {}, {UNFINISHED}
    for name, entry in files.items():
        if _incoming(entry) in present:
            (url / name).copy_from(url / _incoming(entry))
    kept = {*files, manifest.FILE_NAME}
    for name in sorted((surplus & present.keys()) - kept, key=lambda name: name == UNFINISHED):
        (url / name).delete()
    return contents(url)


def _left_behind(url: Url) -> set[str]:
    names = {UNFINISHED, manifest.FILE_NAME}
    with suppress(ValueError, TypeError):
        names |= set(map(str, json.loads((url / UNFINISHED).read() or "[]")))
    return names | set(map(aside, names))
