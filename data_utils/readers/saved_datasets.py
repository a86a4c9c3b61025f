"""Finding the Arrow files in a folder that Hugging Face's `datasets` wrote with `save_to_disk`."""

import os
from collections.abc import Sequence
from pathlib import Path

from data_utils.readers.json_files import read_object
from data_utils.readers.row import Row
from mastercopy.errors import MastercopyError, some_of

_STATE = "state.json"
_SPLITS = "dataset_dict.json"


def is_dataset(folder: Path) -> bool:
    """Return whether a folder holds a saved Hugging Face `Dataset`. A state.json alone is not enough."""
    if not os.path.isfile(folder / _STATE):
        return False
    return (folder / "dataset_info.json").is_file() or any(folder.glob("*.arrow"))


def saved_splits(folder: Path) -> list[str]:
    index = folder / _SPLITS
    return _names(_index(index).texts("splits"), index) if os.path.isfile(index) else []


def is_saved(folder: Path) -> bool:
    return is_dataset(folder) or bool(saved_splits(folder))


def saved_files(path: Path, stems: Sequence[str] = ()) -> list[Path]:
    """Return a saved dataset's Arrow files, or [path] for any other path. `stems` picks a `DatasetDict`'s split.

    Only files listed in state.json are returned, because `map` and earlier saves leave stray files behind.
    """
    path = saved_split(path, stems)
    if not is_dataset(path):
        return [path]
    state = _index(path / _STATE)
    if state.get("_indices_data_files"):
        raise state.error("datasets 1.x kept only the numbers of the chosen rows. Call flatten_indices, and save again")
    names = _names([each.text("filename") for each in state.rows("_data_files")], path / _STATE)
    if not names:
        raise MastercopyError(f"{path} holds no rows.")
    for missing in (name for name in names if not (path / name).is_file()):
        raise state.error(f"{missing} is listed, but is not there. Copy the whole folder")
    return [path / name for name in names]


def saved_split(path: Path, stems: Sequence[str] = ()) -> Path:
    """Return the folder of the `DatasetDict` split named in `stems`. Return any other path unchanged."""
    splits = saved_splits(path)
    if not splits:
        return path
    found = [split for split in splits if not stems or split.lower() in stems]
    if len(found) != 1:
        raise MastercopyError(f"{path} holds the split(s) {some_of(splits)}. Name one, as in {path / splits[-1]}.")
    if not is_dataset(path / found[0]):
        raise MastercopyError(f"{path / found[0] / _STATE} is missing. Copy the whole folder.")
    return path / found[0]


def _index(path: Path) -> Row:
    return Row.of(read_object(path), str(path))


def _names(names: list[str], index: Path) -> list[str]:
    for outside in (name for name in names if Path(name).name != name or name in ("", "..")):
        raise MastercopyError(f"{index} names {outside!r}, which is outside its folder. Save the dataset again.")
    return names
