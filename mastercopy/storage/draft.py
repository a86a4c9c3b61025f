"""`Draft`: a checkpoint on its way into a folder or a bucket. A save sees no other difference between the two."""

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
    remedy: str  # what to tell a user whose disk fails
    channel = ranks.MAIN  # a save in a thread needs collectives of its own

    @abstractmethod
    def opened(self) -> AbstractContextManager[None]:
        """Create the empty `folder` for the block. An error before the checkpoint is whole deletes it."""

    def seal(self, own_files: list[str], record: Mapping[str, Any]) -> None:  # noqa: B027
        """Declare that all files and the manifest are written. `own_files` are those that this rank delivers."""

    def submit(self, steps: Callable[[], None]) -> None:
        """Run the steps that follow the writing. A bucket's draft leaves them to the upload thread."""
        steps()

    @abstractmethod
    def publish(self) -> None:
        """Make the checkpoint appear at `place`, whole or not at all. Call it among the submitted steps."""

    @abstractmethod
    def on_rank_0(self, step: Callable[..., object], *args: Any) -> None:
        """Have rank 0 change the storage, and raise its error on every rank. Call it among the submitted steps."""

    @contextmanager
    def reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot save {self.place}: {error.strerror} (rank {ranks.rank()})"
            raise CheckpointError(f"{problem}. Earlier checkpoints are intact. {self.remedy}") from error
