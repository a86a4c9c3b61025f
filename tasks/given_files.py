"""The files of a task that takes `--train-data`, and holds out a share of it unless given `--valid-data`."""

from pathlib import Path

from arguments import Settings
from data_utils.readers.finding import corpus_files, refuse_held_out
from data_utils.readers.saved_datasets import is_saved, saved_files
from mastercopy import MastercopyError
from tasks.task import DEV, STEMS, TEST, TRAIN


class GivenFiles:
    def __init__(self, args: Settings, kind: str) -> None:
        """`kind` names such a file in messages."""
        self.holds_out = not args.valid_data and (not args.no_validation or args.only_scores)
        self._kind = kind
        self._names = {TRAIN: args.train_data, DEV: args.valid_data, TEST: args.test_data}
        self._paths: dict[str, list[Path]] = {}

    def name(self, split: str) -> str:
        """Name a split's files as they were typed."""
        return ", ".join(self._names[split])

    def paths(self, split: str) -> list[Path]:
        if split == DEV and self.holds_out:
            return self.paths(TRAIN)
        if split == TRAIN and not self._names[TRAIN]:
            raise MastercopyError(f"--train-data is missing. Give the {self._kind}.")
        if split not in self._paths:
            self._paths[split] = [path for name in self._names[split] for path in self._expanded(name, split)]
        return self._paths[split]

    def _expanded(self, name: str, split: str) -> list[Path]:
        """Expand a file, a folder, a pattern or a saved dataset."""
        if is_saved(Path(name)):
            return saved_files(Path(name), STEMS[split])
        refuse_held_out(Path(name))
        return corpus_files(name, self._kind)
