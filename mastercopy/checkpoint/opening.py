"""Opening a checkpoint in a folder or a bucket."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from mastercopy.checkpoint.reading import FileList, NativeCheckpoint, OwnCheckpoint
from mastercopy.checkpoint.streaming import StreamedCheckpoint
from mastercopy.errors import CheckpointError, DamagedCheckpoint
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.bucket import objects
from mastercopy.storage.bucket.staging import Scratch, reporting_os_errors, scratch_for_each_machine
from mastercopy.storage.location import Listed, Location, Url

T = TypeVar("T")
_ATTEMPTS = 3
_kept_until_exit: list[Scratch] = []


class DownloadedCheckpoint(NativeCheckpoint):
    """A local copy of a checkpoint in a bucket, for one process that reads it in any order. `close` frees its space."""

    def __init__(self, url: Url, data: bytes | None, with_optimizer: bool) -> None:
        content = manifest.decode(data, url / manifest.FILE_NAME)
        files = manifest.needed_files(content, with_optimizer)
        self._scratch = scratch = Scratch()
        try:
            scratch.check_room(sum(entry.get("bytes", 0) for entry in files.values()), url)
            listed = url.listing() if content.get("shared") else {}
            with reporting_os_errors():
                for name, entry in files.items():
                    objects.download(url, name, entry, scratch.folder / name)
                (scratch.folder / manifest.FILE_NAME).write_bytes(data or b"")
        except BaseException:
            scratch.release()
            raise
        super().__init__(scratch.folder, FileList(scratch.folder, with_optimizer))
        self.location = str(url)
        self.listed = listed

    def close(self) -> None:
        super().close()
        for name in self.files.keys() - self.shared.keys():  # keep shared files: a save may hard-link them
            if name.endswith(".safetensors"):
                with suppress(OSError):
                    (self.folder / name).unlink()

    def discard(self) -> None:
        self.close()
        self._scratch.release()


def open_native(place: Location, needs_optimizer: bool = True, verifies_first: bool = True) -> OwnCheckpoint:
    """Open a checkpoint in mastercopy's format. Every rank must call this.

    Without `verifies_first` each byte is read only once, and so a load may find damage after it has changed the model.
    """
    if verifies_first and ranks.world_size() == 1:
        return open_alone(place, needs_optimizer)

    def stream(data: bytes | None) -> OwnCheckpoint:
        checkpoint = StreamedCheckpoint(place, data, needs_optimizer)
        if verifies_first:
            checkpoint.verify()
        return checkpoint

    return _unless_replaced(place, stream)


def open_alone(place: Location, needs_optimizer: bool = True) -> NativeCheckpoint:
    """Open and verify a checkpoint in a single process. One in a bucket is downloaded."""
    if isinstance(place, Path):
        return NativeCheckpoint(place)
    return _unless_replaced(place, lambda data: DownloadedCheckpoint(place, data, needs_optimizer))


def _unless_replaced(place: Location, open_it: Callable[[bytes | None], T]) -> T:
    """Call `open_it` with the manifest's bytes. Call it again if what looks like damage was a save under that name."""
    data = _manifest_on_all_ranks(place)
    for _ in range(_ATTEMPTS):
        try:
            return open_it(data)
        except DamagedCheckpoint:
            earlier, data = data, _manifest_on_all_ranks(place)
            if data == earlier:
                raise
    raise CheckpointError(f"{place} keeps being replaced while it is read. Load a numbered checkpoint.")


def _manifest_on_all_ranks(place: Location) -> bytes | None:
    with ranks.all_or_fail():
        data = None if ranks.member() else manifest.read_bytes(place)
    return ranks.from_rank_0(data or b"") if ranks.gather(data is not None)[0] else None


def download_folder(url: Url, listed: dict[str, Listed]) -> str:
    """Download a checkpoint of another format, and return its local folder. Every rank must call this."""
    scratch = scratch_for_each_machine()
    _kept_until_exit.append(scratch)  # readers of other formats may open the files at any later time
    folder = scratch.folder / url.name
    if odd := [name for name in listed if not all(map(manifest.is_plain_name, name.split("/")))]:
        raise CheckpointError(f"{url} holds an object named {odd[0]!r}, which no file can be. Rename it.")
    own = scratch.own_share({name: each.size for name, each in listed.items()}, url)
    ranks.log(f"Downloading {url} to {folder}")
    with ranks.all_or_fail(), reporting_os_errors():
        for name in own:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if not (url / name).download(folder / name, listed[name].size):
                raise CheckpointError(f"{url / name} was deleted while it was being downloaded. Try again.")
    return str(folder)
