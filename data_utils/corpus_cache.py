"""Corpus files, tokenised once into memory-mapped arrays."""

import codecs
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from data_utils.long_texts import is_long
from data_utils.readers.files import suffix_of
from data_utils.readers.finding import corpus_files
from data_utils.readers.records import read_texts
from data_utils.tokenizer import Tokenizer, fold_quotes
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.storage import atomic_folder, locking, partials
from mastercopy.storage.disk import CHECKSUM, ChecksummedFile, checksum, make_private, write_file

_LAYOUT_VERSION = 1
_CHARACTERS_AT_ONCE = 1 << 20
_CACHE_ENTRY = re.compile(r"[0-9a-f]{32}|^\.")  # a cache file's name holds a hash or starts with a dot

Parts = Iterator[tuple[NDArray[np.int32], NDArray[np.int64]]]  # chunks of (token ids, document end offsets)


@dataclass(frozen=True)
class Excerpt:
    """A lazy range of tokens that supports `len` and slicing. Tokens are read only when sliced."""

    read: Callable[[slice], np.ndarray]
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice) -> np.ndarray:
        return self.read(slice(self.places[part].start, self.places[part].stop))


Document = np.ndarray | Excerpt


@dataclass(frozen=True)
class TokenisedFile:
    tokens: np.ndarray  # all documents, end to end
    ends: NDArray[np.int64]  # where each document ends
    fingerprint: str
    has_end_tokens: bool = False  # whether `tokens` has an end token after each document
    notes: bytes = b""  # what the maker of a cache entry stored beside its tokens

    def bounds(self, index: int) -> tuple[int, int]:
        return int(self.ends[index - 1]) if index else 0, int(self.ends[index])

    def document(self, index: int) -> Document:
        """Return a document's tokens, without the end token. They are read from disk lazily."""
        return self.tokens[slice(*self.bounds(index))]


def tokenised(
    name: str,
    tokenizer: Tokenizer,
    text_key: str | None,
    cache: Path,
    verify: bool = True,
    encoding: str = "utf-8",
    folds_quotes: bool = False,
) -> TokenisedFile:
    """Return the tokens of corpus `name` (a file, folder or glob), tokenising it first on a cache miss."""
    paths = corpus_files(name)
    documents = (text for path in paths for _, text in read_texts(path, text_key or "text", encoding))
    parts = _encode(documents, tokenizer, fold_quotes if folds_quotes else str)
    reading = text_key, codecs.lookup(encoding).name, _LAYOUT_VERSION, *([] if folds_quotes else ["as written"])
    cached = through_cache(name, paths, (tokenizer.fingerprint, *reading), parts, cache, verify)
    if cached is None:
        raise MastercopyError(f"the corpus {name} holds no text.")
    return cached


def through_cache(
    name: str,
    paths: list[Path],
    settings: Sequence[object],
    parts: Parts,
    cache: Path,
    verify: bool = True,
    notes: Callable[[], bytes] = bytes,
) -> TokenisedFile | None:
    """Map the tokens that `settings` make of the files `paths`. Return None if there are none.

    On a cache miss, `parts` is written, and then the result of `notes`. With `verify`, a damaged entry is a miss.
    Any number of processes may call this at once: one tokenises, and the others wait. On a file system without locks
    each tokenises, and the first to finish wins.
    """
    try:
        root = _private_folder(cache)
        key = _digest(_content_hash(paths, root), *settings)
        if (cached := _open(root / key, verify)) is None:
            with locking.file_lock(root / f"{key}.lock", math.inf):
                existed = (root / key).exists()  # check before opening: another process may publish it
                cached = _open(root / key, verify)
                if existed and cached is None:
                    if (root / key / "whole").exists():
                        ranks.warn(f"the cached tokens in {root / key} are damaged, so {name} is tokenised again.")
                    shutil.rmtree(root / key, ignore_errors=True)
                cached = cached or _build(root / key, parts, notes)
    except OSError as error:
        raise MastercopyError(f"cannot tokenise {name} into {cache}: {error}. Choose another --cache-dir.") from error
    return cached


def _private_folder(cache: Path) -> Path:
    """Return a cache folder that only this user can read, because tokens can be decoded back to the text."""
    folder = cache / "corpora"
    if folder.exists():
        is_own = folder.stat().st_uid == os.getuid()
        if not (is_own and all(map(_CACHE_ENTRY.search, os.listdir(folder)))):
            folder = cache / f"corpora-{os.getuid()}"
    make_private(folder)
    return folder


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def _content_hash(paths: list[Path], root: Path) -> str:
    """Return a hash of the files' content, which is cached in a stamp file under `root`.

    The files are hashed again only if a size, mtime or ctime has changed. Tools cannot set the ctime back.
    """
    stats = [(path.resolve(), path.stat()) for path in paths]
    states = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    stamp = root / f"{_digest(states)}.stamp"

    def read() -> str | None:
        text = stamp.read_text(errors="replace") if stamp.exists() else ""
        return text if re.fullmatch("[0-9a-f]{32}", text) else None  # the stamp file may be truncated

    if digest := read():
        return digest
    with locking.file_lock(stamp.with_suffix(".lock"), math.inf):
        digest = read() or _digest([(checksum(path), suffix_of(path)) for path in paths])
        stamp.write_text(digest)
    return digest


def _in_batches(documents: Iterable[str]) -> Iterator[list[str]]:
    batch = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document) + 1
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    yield batch


def _build(folder: Path, parts: Parts, notes: Callable[[], bytes]) -> TokenisedFile | None:
    """Write a cache entry into `folder` and memory-map it. Return None if there are no tokens."""
    try:
        with atomic_folder.whole_or_absent(folder) as new:
            _write_tokens(new, parts, notes)
    except OSError:
        if _open(folder, verify=True) is None:  # a valid entry means that another process wrote it first
            raise
    for leftover in folder.parent.glob(f"{atomic_folder.staging(folder).name}*"):  # left by killed processes
        partials.delete(leftover)
    return _open(folder, verify=False)


def _encode(documents: Iterable[str], tokenizer: Tokenizer, fold: Callable[[str], str]) -> Parts:
    for are_long, run in groupby(documents, is_long):
        if are_long:
            for document in run:
                yield from _encode_long(document, tokenizer, fold)
            continue
        for batch in _in_batches(map(fold, run)):
            encoded = [tokenizer.started(ids) for ids in tokenizer.encode_batch(batch) if ids]
            lengths = np.array([len(ids) for ids in encoded], dtype=np.int64)
            yield np.fromiter(chain.from_iterable(encoded), np.int32, lengths.sum()), lengths.cumsum()


def _encode_long(document: str, tokenizer: Tokenizer, fold: Callable[[str], str]) -> Parts:
    parts = tokenizer.encode_in_parts(document, fold=fold)
    if first := next(parts, None):
        for ids in chain([tokenizer.started(first)], parts):
            yield np.array(ids, np.int32), np.array([], np.int64)
        yield np.array([], np.int32), np.array([0], np.int64)  # the document ends here


def _write_tokens(folder: Path, parts: Parts, notes: Callable[[], bytes]) -> None:
    count = 0
    with ChecksummedFile(folder / "tokens") as tokens, ChecksummedFile(folder / "ends") as ends:
        for part, ends_in_part in parts:
            tokens.write(part.data)
            ends.write((count + ends_in_part).data)
            count += len(part)
        token_entry, end_entry = tokens.finish(), ends.finish()
    if count:  # the "whole" file marks the entry as complete; an empty corpus gets none
        fingerprint = _digest(token_entry[CHECKSUM], end_entry[CHECKSUM])
        words = [token_entry["bytes"], end_entry["bytes"], fingerprint]
        if noted := notes():
            write_file(folder / "notes", noted)
            words.append(xxhash.xxh3_128_hexdigest(noted))
        write_file(folder / "whole", " ".join(map(str, words)).encode())


def _open(folder: Path, verify: bool) -> TokenisedFile | None:
    """Memory-map a cache entry, or return None if it is missing or damaged."""
    try:
        token_bytes, end_bytes, fingerprint, *of_notes = (folder / "whole").read_text().split()
        notes = (folder / "notes").read_bytes() if of_notes else b""
        tokens = np.memmap(folder / "tokens", np.int32, "r")
        ends = np.memmap(folder / "ends", np.int64, "r")
        whole = (tokens.nbytes, ends.nbytes) == (int(token_bytes), int(end_bytes))
        whole &= of_notes in ([], [xxhash.xxh3_128_hexdigest(notes)])
        if whole and verify:
            whole = fingerprint == _digest(checksum(folder / "tokens"), checksum(folder / "ends"))
    except (FileNotFoundError, ValueError):
        return None
    return TokenisedFile(np.asarray(tokens), np.asarray(ends), fingerprint, notes=notes) if whole else None
