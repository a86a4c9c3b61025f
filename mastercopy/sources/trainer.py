"""A `checkpoint-N` of our Trainer as one source: its state, completed by the frozen tensors in Transformers' files."""

import math
from collections.abc import Iterable
from pathlib import Path

from mastercopy.errors import CheckpointError, some_of
from mastercopy.sources.base import Source
from mastercopy.sources.completed import Completed
from mastercopy.sources.huggingface import ADAPTER_CONFIG, HuggingFaceFiles, model_folder, saved_file
from mastercopy.trainer_folder import open_state


class TrainerCheckpoint(Completed):
    """The names are the live model's. A PEFT model's frozen base is in neither part, and stays left out."""

    def __init__(self, folder: Path) -> None:
        state = open_state(folder)
        files = HuggingFaceFiles(str(model_folder(folder)))
        record = {key: value for key, value in state.record.items() if key != "trainer_files"}
        if saved_file(folder, ADAPTER_CONFIG):
            record.setdefault("left_out", [])
            frozen = []
        elif "left_out" in record:
            frozen = record.pop("left_out")
        else:
            frozen = _unlisted_frozen(state, files)
        if absent := [name for name in frozen if name not in files.tensors]:
            raise _not_whole(files, f"its model files have no {some_of(absent)}, which are frozen")
        super().__init__(state, files, frozen)
        self.location = str(folder)
        self.kind = "mastercopy Trainer checkpoint"
        self.record = record

    def attachment(self, name: str) -> bytes | None:
        return saved_file(Path(self.location), name)


def _unlisted_frozen(state: Source, files: Source) -> list[str]:
    """Earlier releases do not list the frozen tensors, so these are told from renamed ones by counting."""
    extra = [name for name in files.tensors if name not in state.tensors and name not in state.ties]
    shared = {state.ties.get(name, name) for name in files.tensors}
    renamed = [name for name in state.tensors if name not in shared]
    if not extra or not renamed:
        return extra
    if _count(files, extra) == _count(state, renamed):
        return []
    raise _not_whole(files, f"it does not say which of {some_of(extra)} are frozen")


def _count(source: Source, names: Iterable[str]) -> int:
    return sum(math.prod(source.tensors[name].shape) for name in names)


def _not_whole(files: Source, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{files.location} cannot be imported whole: {problem}. Transformers saves this model under other names "
        "than it has in memory. Resume from the folder itself, or take its weights with `mastercopy export`."
    )
