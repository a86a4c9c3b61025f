"""Tokenising text corpora into the cache, a file at a time, with the files shared among the ranks."""

import codecs
import json
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
import xxhash

from data_utils.corpus_cache import Parts, TokenCache, TokenisedFile
from data_utils.long_texts import is_long
from data_utils.readers.records import read_texts
from data_utils.shared_work import SharedWork
from data_utils.tokenizer import Tokenizer, fold_quotes
from mastercopy import MastercopyError
from mastercopy.runtime import messages, ranks

_LAYOUT_VERSION = 1
_CHARACTERS_AT_ONCE = 1 << 20
_MOST_FILES_APART = 1000  # in a corpus of more files, small neighbours share a cache entry
_MOST_GROUPS = 4096  # of one corpus
_MOST_GROUPS_IN_ALL = 16_384  # each takes two of the 65,530 maps that Linux allows a process
_SMALLEST_GROUP_BYTES = 1 << 20

# What a reader logged: its file's index in the group, whether it is a warning, and the text around the file's path.
_Remark = tuple[int, bool, list[str]]


@dataclass(frozen=True)
class TextReader:
    """Turns text files into tokens, through the cache in the folder `cache`."""

    tokenizer: Tokenizer
    cache: Path
    text_key: str | None = None
    encoding: str = "utf-8"
    folds_quotes: bool = False

    def read(self, corpora: Mapping[str, list[Path]]) -> dict[str, list[TokenisedFile]]:
        """Return the tokens of each named list of files. Every rank must call this."""
        if not corpora:
            return {}
        cache = ranks.run_patiently(partial(TokenCache, self.cache), ranks.MAIN)
        groups = ranks.run_patiently(partial(_groups_of_each, corpora), ranks.MAIN)
        every_group = list(chain.from_iterable(groups.values()))
        work = SharedWork(cache.root)
        files = work.run([partial(self._tokens, cache, work, group) for group in every_group])
        for group, file in zip(every_group, files, strict=True):
            _log_remarks(group, file)
        remaining = iter(files)
        joins = [partial(_as_one_corpus, cache, name, list(islice(remaining, len(groups[name])))) for name in corpora]
        return dict(zip(corpora, work.run(joins), strict=True))

    def _tokens(self, cache: TokenCache, work: SharedWork, paths: list[Path], seconds: float) -> TokenisedFile:
        settings = [self.tokenizer.fingerprint, self.text_key, codecs.lookup(self.encoding).name, _LAYOUT_VERSION]
        settings += [] if self.folds_quotes else ["as written"]
        name = str(paths[0]) if len(paths) == 1 else f"{paths[0]} to {paths[-1]}"
        remarks: list[_Remark] = []

        def notes() -> bytes:
            return json.dumps(remarks).encode() if remarks else b""

        with closing(self._documents(paths, remarks)) as documents:
            parts = _encode(documents, self.tokenizer, fold_quotes if self.folds_quotes else str)
            return cache.tokens(name, paths, settings, work.until_failure(parts), notes, seconds)

    def _documents(self, paths: list[Path], remarks: list[_Remark]) -> Generator[str, None, None]:
        """Yield the files' texts. What the readers log goes into `remarks`, since rank 0 may never read these files."""
        for index, path in enumerate(paths):
            with _held_back_messages() as records:
                yield from (text for _, text in read_texts(path, self.text_key or "text", self.encoding))
            remarks += [(index, each.levelno > logging.INFO, each.getMessage().split(str(path))) for each in records]


@contextmanager
def _held_back_messages() -> Iterator[list[logging.LogRecord]]:
    """Collect the notices and warnings that are logged inside the block, and show none."""
    records: list[logging.LogRecord] = []
    loggers = messages.progress, messages.warnings

    def hold_back(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    for logger in loggers:
        logger.addFilter(hold_back)
    try:
        yield records
    finally:
        for logger in loggers:
            logger.removeFilter(hold_back)


def _log_remarks(paths: list[Path], file: TokenisedFile) -> None:
    """Log what the readers said of these files, under the names that the files have now."""
    for index, is_warning, around_path in json.loads(file.notes or "[]"):
        log = ranks.warn if is_warning else ranks.log
        log(str(paths[index]).join(around_path))


def _groups_of_each(corpora: Mapping[str, list[Path]]) -> dict[str, list[list[Path]]]:
    most = _MOST_GROUPS
    while most > 1 and sum(min(len(paths), most) for paths in corpora.values()) > _MOST_GROUPS_IN_ALL:
        most //= 2
    return {name: _groups(paths, most) for name, paths in corpora.items()}


def _groups(paths: list[Path], most: int) -> list[list[Path]]:
    """Divide a corpus's files into about `most` runs of neighbours or fewer, each of which becomes one cache entry.

    Whether a file ends a group depends on its own size and a hash of its name.
    So a new file changes only one group, unless it takes the corpus past a limit or a power of two.
    """
    if len(paths) <= min(_MOST_FILES_APART, most):
        return [[path] for path in paths]
    sizes = [path.stat().st_size for path in paths]
    group_bytes = max(_SMALLEST_GROUP_BYTES, 1 << (sum(sizes) // most).bit_length())  # on average
    folder = os.path.commonpath(paths)
    groups: list[list[Path]] = [[]]
    for path, size in zip(paths, sizes, strict=True):
        groups[-1].append(path)
        if xxhash.xxh3_64_intdigest(os.fsencode(path).removeprefix(os.fsencode(folder))) % group_bytes < size:
            groups.append([])
    return [group for group in groups if group]


def _as_one_corpus(cache: TokenCache, name: str, files: list[TokenisedFile], seconds: float) -> list[TokenisedFile]:
    """Drop the empty files, and let the first of the others carry the fingerprint of them all.

    A corpus's fingerprint then depends only on its documents, and not on how they are divided into files.
    """
    files = [file for file in files if len(file.ends)]
    if not files:
        raise MastercopyError(f"the corpus {name} holds no text.")
    fingerprint = cache.joined_fingerprint(name, files, seconds)
    return [replace(file, fingerprint="" if index else fingerprint) for index, file in enumerate(files)]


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
