"""Expanding the paths that a user gives into lists of data files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_utils.files import OPENERS
from mastercopy import ranks
from mastercopy.errors import MastercopyError, some_of

_NOT_CORPUS = re.compile(
    r"[._].*|.*(~|\.py|\.sh|sums)|(readme|licen[cs]e)(-\w+)?(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)


def corpus_files(name: str) -> list[Path]:
    """Return the files that `name` stands for, sorted by name. It may be a file, a folder or a glob pattern."""
    matches = [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        remedy = "Give the path of a file or a folder, or a pattern."
        raise MastercopyError(f"the corpus {name} does not exist, and matches no file. {remedy}")
    files: list[Path] = []
    skipped = [match for match in matches if match != name and _NOT_CORPUS.fullmatch(Path(match).name)]
    for path in [Path(match) for match in matches if match not in skipped]:
        files += _files_under(path, skipped) if path.is_dir() else [path]
    if skipped:
        ranks.log(f"Notice: not taken as part of the corpus {name}: {some_of(skipped)}.")
    if files != [Path(name)]:
        ranks.log(f"The corpus {name} is {len(files):,} file(s): {some_of(file.name for file in files)}.")
    if unreadable := [file for file in files if not file.is_file()]:
        raise MastercopyError(f"{unreadable[0]} is a broken link, a pipe or a device. A corpus must be plain files.")
    return list(dict.fromkeys(files))


def _files_under(folder: Path, skipped: list[str]) -> list[Path]:
    """List a folder's files recursively. READMEs and the like, and links that loop, are added to `skipped` instead."""
    files = []
    for entry in sorted(folder.iterdir()):
        if _NOT_CORPUS.fullmatch(entry.name) or folder.resolve().is_relative_to(entry.resolve()):
            skipped.append(entry.name)
        else:
            files += _files_under(entry, skipped) if entry.is_dir() else [entry]
    return files


def split_files(folder: Path, stems: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    """Return the file that holds a dataset split, or its numbered shards.

    The first stem with the first suffix is the official name. It is preferred to any other, and it is also
    returned if nothing matches.
    """
    official = folder / f"{stems[0]}{suffixes[0]}"
    if official.exists():
        return [official]
    ending = f"({_any_of(suffixes)})({_any_of(OPENERS)})?"
    pattern = re.compile(rf"({_any_of(stems)})(?:-[0-9]+-of-([0-9]+)(?:-\w+)?)?{ending}", re.IGNORECASE)
    found: dict[tuple[str | None, ...], list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if match := pattern.fullmatch(path.name):
            found.setdefault(match.groups(), []).append(path)
        elif path.name.lower() in stems and path.is_dir():
            found[path.name, None] = [p for p in sorted(path.iterdir()) if re.fullmatch(rf"[^._].*{ending}", p.name)]
    found = {form: paths for form, paths in found.items() if paths}
    if len(found) > 1:
        names = " and ".join(paths[0].name for paths in found.values())
        raise MastercopyError(f"{folder} holds one split more than once: {names}. Keep one.")
    paths = next(iter(found.values()), [official])
    shards = re.search("-[0-9]+-of-([0-9]+)", paths[0].name)
    if shards and len(paths) != int(shards[1]):
        raise MastercopyError(f"{paths[0]} is one of {int(shards[1])} files, but {len(paths)} are there. Copy all.")
    return paths


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, words))
