"""The cache of tokens: each entry is written once, checked, and memory-mapped."""

import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from data_utils.mapping import map_array
from data_utils.readers.files import suffix_of
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.storage import atomic_folder, locking, partials
from mastercopy.storage.disk import CHECKSUM, ChecksummedFile, Stamp, checksum, make_private, write_file

_HASHED_AT_ONCE = 1 << 22
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems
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


class TokenCache:
    """The cached tokens in a folder. Any number of processes may use it at once.

    One process makes an entry, and the others wait up to `seconds` for it before they raise `LockHeld`.
    On a file system without locks each makes it, and the first to finish wins.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._reporting_os_errors("any text"):
            self.root = _private_folder(folder)

    def tokens(
        self,
        name: str,
        paths: Sequence[Path],
        settings: Sequence[object],
        parts: Parts,
        notes: Callable[[], bytes] = bytes,
        seconds: float = math.inf,
    ) -> TokenisedFile:
        """Map the tokens that `settings` make of the files `paths`. There may be none.

        If the entry is missing or damaged, `parts` is written, and then the result of `notes`.
        """
        with self._reporting_os_errors(name):
            entry = self.root / _digest(self._content_hash(paths, seconds), *settings)
            # Only the holder of the lock hashes an entry, unless the cache is read-only and so has no locks.
            if cached := _open(entry, may_hash=not os.access(self.root, os.W_OK)):
                return cached
            with locking.file_lock(entry.with_suffix(".lock"), seconds):
                existed = entry.exists()  # check before opening: another process may publish it
                if cached := _open(entry):
                    return cached
                if existed:
                    if (entry / "whole").exists():
                        ranks.warn(f"the cached tokens in {entry} are damaged, so {name} is tokenised again.")
                    shutil.rmtree(entry, ignore_errors=True)
                return _build(entry, parts, notes)

    def joined_fingerprint(self, name: str, files: Sequence[TokenisedFile], seconds: float) -> str:
        """Return the fingerprint that one entry with the documents of all `files` would have."""
        if len(files) == 1:
            return files[0].fingerprint
        with self._reporting_os_errors(name):
            return self._remembered([file.fingerprint for file in files], lambda: _hash_joined(files), seconds)

    def _content_hash(self, paths: Sequence[Path], seconds: float) -> str:
        """Hash the files, unless their sizes and times are as they were last time. Tools cannot set a ctime back."""
        stats = [(path.resolve(), path.stat()) for path in paths]
        states = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
        return self._remembered(states, lambda: _digest([(checksum(path), suffix_of(path)) for path in paths]), seconds)

    def _remembered(self, key: object, compute: Callable[[], str], seconds: float) -> str:
        """Return the hash that is stored under `key`. If there is none, compute and store it."""
        stamp = self.root / f"{_digest(key)}.stamp"

        def read() -> str | None:
            text = stamp.read_text(errors="replace") if stamp.exists() else ""
            return text if re.fullmatch("[0-9a-f]{32}", text) else None  # the stamp file may be truncated

        if digest := read():
            return digest
        with locking.file_lock(stamp.with_suffix(".lock"), seconds):
            digest = read() or compute()
            stamp.write_text(digest)
        return digest

    @contextmanager
    def _reporting_os_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot tokenise {name} into {self._folder}: {error}"
            raise MastercopyError(f"{problem}. Choose another --cache-dir.") from error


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


def _hash_joined(files: Sequence[TokenisedFile]) -> str:
    tokens, ends = xxhash.xxh3_128(), xxhash.xxh3_128()
    count = 0
    for file in files:
        for start in range(0, len(file.tokens), _HASHED_AT_ONCE):
            tokens.update(file.tokens[start : start + _HASHED_AT_ONCE].data)
        ends.update((count + file.ends).data)
        count += len(file.tokens)
    return _digest(tokens.hexdigest(), ends.hexdigest())


def _build(folder: Path, parts: Parts, notes: Callable[[], bytes]) -> TokenisedFile:
    """Write a cache entry into `folder` and memory-map it."""
    try:
        with atomic_folder.whole_or_absent(folder) as new:
            fingerprint = _write_tokens(new, parts, notes)
        _seal(folder, fingerprint).touch()
    except OSError:
        if _open(folder) is None:  # a valid entry means that another process wrote it first
            raise
    for leftover in folder.parent.glob(f"{atomic_folder.staging(folder).name}*"):  # left by killed processes
        partials.delete(leftover)
    if (built := _open(folder)) is None:
        raise OSError(f"{folder} was changed as soon as it was written")
    return built


def _write_tokens(folder: Path, parts: Parts, notes: Callable[[], bytes]) -> str:
    """Write an entry's files, and return its fingerprint."""
    count = 0
    with ChecksummedFile(folder / "tokens") as tokens, ChecksummedFile(folder / "ends") as ends:
        for part, ends_in_part in parts:
            tokens.write(part.data)
            ends.write((count + ends_in_part).data)
            count += len(part)
        token_entry, end_entry = tokens.finish(), ends.finish()
    with suppress(OSError):  # backdate the files, so that even a write in this tick of the clock changes their stamps
        for name in ("tokens", "ends"):
            os.utime(folder / name, (time.time(), time.time() - _CLOCK_TICK_SECONDS))
    fingerprint = _digest(token_entry[CHECKSUM], end_entry[CHECKSUM])
    words = [token_entry["bytes"], end_entry["bytes"], fingerprint]
    if noted := notes():
        write_file(folder / "notes", noted)
        words.append(xxhash.xxh3_128_hexdigest(noted))
    write_file(folder / "whole", " ".join(map(str, words)).encode())
    return fingerprint


def _seal(folder: Path, fingerprint: str) -> Path:
    """Return the path of the empty file that marks an entry as intact. Any write to the entry changes this path."""
    return folder / f"{_digest(fingerprint, Stamp.of(folder / 'tokens'), Stamp.of(folder / 'ends'))}.intact"


def _open(folder: Path, may_hash: bool = True) -> TokenisedFile | None:
    """Memory-map a cache entry, or return None if it is missing or damaged.

    An entry without a seal is hashed and sealed. Without `may_hash`, it counts as missing.
    """
    try:
        token_bytes, end_bytes, fingerprint, *of_notes = (folder / "whole").read_text().split()
        notes = (folder / "notes").read_bytes() if of_notes else b""
        tokens, ends = map_array(folder / "tokens", np.int32), map_array(folder / "ends", np.int64)
        if (tokens.nbytes, ends.nbytes) != (int(token_bytes), int(end_bytes)):
            return None
        if of_notes not in ([], [xxhash.xxh3_128_hexdigest(notes)]):
            return None
        if not (seal := _seal(folder, fingerprint)).exists():
            if not may_hash or fingerprint != _digest(checksum(folder / "tokens"), checksum(folder / "ends")):
                return None
            with suppress(OSError):  # on a full disk, the next start hashes the entry again
                seal.touch()
    except (FileNotFoundError, ValueError):
        return None
    return TokenisedFile(tokens, ends, fingerprint, notes=notes)
