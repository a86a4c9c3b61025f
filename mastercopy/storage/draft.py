"""`Draft`: a checkpoint being written. It hides the difference between folders and buckets from the saving code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from mastercopy.errors import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.storage.location import Location


class Draft(ABC):
    """A checkpoint that no reader sees until it is published. Every rank must take each step."""

    place: Location  # where the checkpoint is published
    folder: Path  # where the files are on this rank's disk
    is_shared: bool  # whether all ranks see the same `folder`
    remedy: str  # the advice to add to an error message when a disk write fails
    channel = ranks.MAIN  # the process group to use; a save in a background thread needs its own

    @abstractmethod
    def opened(self) -> AbstractContextManager[None]:
        """Create the empty `folder` on entry. Delete it if the block fails before the checkpoint is complete."""

    def seal(self, own_files: list[str], record: Mapping[str, Any]) -> None:  # noqa: B027
        """Declare that all files and the manifest are written. `own_files` lists the files that this rank uploads."""

    def submit(self, steps: Callable[[], None]) -> None:
        """Run `steps`, which publish the written files. A draft for a bucket queues them on the upload thread."""
        steps()

    @abstractmethod
    def publish(self) -> None:
        """Make the checkpoint appear at `place` atomically. Call this only from the steps passed to `submit`."""

    @abstractmethod
    def on_rank_0(self, step: Callable[..., object], *args: Any) -> None:
        """Run `step` on rank 0, and raise its error on every rank. Call this only from the steps passed to `submit`."""

    @contextmanager
    def reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot save {self.place}: {error.strerror} (rank {ranks.rank()})"
            raise CheckpointError(f"{problem}. Earlier checkpoints are intact. {self.remedy}") from error
