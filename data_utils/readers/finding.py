"""Expanding the paths that a user gives into lists of data files."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_utils.readers.files import OPENERS, suffix_of
from data_utils.readers.saved_datasets import is_dataset, is_saved, saved_files, saved_splits
from data_utils.readers.workbooks import WORKBOOK_SUFFIXES
from mastercopy.errors import MastercopyError, some_of
from mastercopy.runtime import ranks

_NOT_CORPUS = re.compile(
    r"([._]|~\$).*|.*(~|\.py|\.sh|(md5|sha\d*|check)sums)|(readme|licen[cs]e)(-\w+)?(\.\w+)?"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow",
    re.IGNORECASE,
)
_SAVED_TOGETHER_SECONDS = 600
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])")


def corpus_files(name: str, kind: str = "corpus") -> list[Path]:
    """Expand a file, folder or glob pattern into a corpus's data files, sorted by name."""
    matches = [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        remedy = "Give the path of a file or a folder, or a pattern."
        raise MastercopyError(f"the {kind} {name} does not exist, and matches no file. {remedy}")
    files: list[Path] = []
    skipped = [match for match in matches if match != name and _is_not_data(Path(match))]
    for path in [Path(match) for match in matches if match not in skipped]:
        files += _files_under(path, skipped) if path.is_dir() else [path]
    if skipped:
        ranks.log(f"Notice: not taken as part of the {kind} {name}: {some_of(skipped)}.")
    if files != [Path(name)]:
        ranks.log(f"The {kind} {name} is {len(files):,} file(s): {some_of(file.name for file in files)}.")
    if unreadable := [file for file in files if not file.is_file()]:
        raise MastercopyError(f"{unreadable[0]} is a broken link, a pipe or a device. Give plain files.")
    return list(dict.fromkeys(files))


def _is_not_data(path: Path) -> bool:
    is_unlisted = path.suffix == ".arrow" and is_dataset(path.parent) and path not in saved_files(path.parent)
    return is_unlisted or bool(_NOT_CORPUS.fullmatch(path.name))


def refuse_held_out(folder: Path) -> None:
    """Refuse a folder that mixes training and held-out files, such as train.jsonl and test.jsonl."""
    forms: dict[str, dict[bool, Path]] = {}
    for file in _files_under(folder, []) if os.path.isdir(folder) else ():
        name = re.sub(r"-[0-9]+-of-[0-9]+(-\w+)?", "", file.relative_to(folder).as_posix().lower())
        if words := _SPLIT_NAME.findall(name):
            splits = forms.setdefault(_SPLIT_NAME.sub("*", name), {})
            splits["train" in words] = file
            if len(splits) > 1:
                remedy = f"Name the files of one split, or give '{folder}/*' to read all as one"
                raise MastercopyError(f"{folder} holds both {splits[True]} and the held-out {splits[False]}. {remedy}.")


def _files_under(folder: Path, skipped: list[str]) -> list[Path]:
    """List a folder's data files recursively. Append non-data files and symlink loops to `skipped`."""
    if is_saved(folder):
        return saved_files(folder)
    files = []
    for entry in sorted(folder.iterdir()):
        if _NOT_CORPUS.fullmatch(entry.name) or folder.resolve().is_relative_to(entry.resolve()):
            skipped.append(entry.name)
        else:
            files += _files_under(entry, skipped) if entry.is_dir() else [entry]
    return files


def split_files(folder: Path, stems: Sequence[str], suffixes: Sequence[str]) -> list[Path]:
    """Return the file that holds a dataset split, or its numbered shards.

    The official file name is `stems[0] + suffixes[0]`. That path is preferred to any other, and is also
    returned if nothing matches.
    """
    official = folder / f"{stems[0]}{suffixes[0]}"
    if official.exists():
        return [official]
    if ".arrow" in suffixes and is_dataset(folder):
        raise MastercopyError(f"{folder} holds one split. Give a folder that has it as `train`, beside the others.")
    if ".arrow" in suffixes and any(split.lower() in stems for split in saved_splits(folder)):
        return saved_files(folder, stems)
    ending = f"({_any_of(suffixes)})({_any_of(OPENERS)})?"
    pattern = re.compile(rf"({_any_of(stems)})(?:-[0-9]+-of-([0-9]+)(?:-\w+)?)?{ending}", re.IGNORECASE)
    found: dict[tuple[str | None, ...], list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if match := pattern.fullmatch(path.name):
            found.setdefault(match.groups(), []).append(path)
        elif path.name.lower() in stems and path.is_dir():
            inside = saved_files(path) if is_dataset(path) else sorted(path.iterdir())
            named = [each for each in inside if re.fullmatch(f".*{ending}", each.name, re.IGNORECASE)]
            found[path.name, None] = _exports_first([each for each in named if not _NOT_CORPUS.fullmatch(each.name)])
    kept = _exports_first([paths[0] for paths in found.values() if paths])
    found = {form: paths for form, paths in found.items() if paths and paths[0] in kept}
    if len(found) > 1:
        names = " and ".join(paths[0].name for paths in found.values())
        raise MastercopyError(f"{folder} holds one split more than once: {names}. Keep one.")
    paths = next(iter(found.values()), [official])
    shards = re.search("-[0-9]+-of-([0-9]+)", paths[0].name)
    if shards and len(paths) != int(shards[1]):
        raise MastercopyError(f"{paths[0]} is one of {int(shards[1])} files, but {len(paths)} are there. Copy all.")
    return paths


def _exports_first(paths: list[Path]) -> list[Path]:
    """Drop workbooks and Arrow files that have a converted copy, such as train.xlsx beside train.csv."""
    originals = {path for path in paths if suffix_of(path) in (".arrow", *WORKBOOK_SUFFIXES)}
    copies = {path.name.partition(".")[0]: path for path in paths if path not in originals}
    for path in (path for path in originals if path.stem in copies):
        if path.stat().st_mtime > copies[path.stem].stat().st_mtime + _SAVED_TOGETHER_SECONDS:
            raise MastercopyError(f"{path} is newer than {copies[path.stem]}, which holds the same split. Keep one.")
    return [path for path in paths if path not in originals or path.stem not in copies]


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, words))
