"""Opening a checkpoint in a folder or a bucket. A machine's ranks share one download."""

from contextlib import suppress
from pathlib import Path

from mastercopy.checkpoint.reading import FileList, NativeCheckpoint, open_folder
from mastercopy.errors import CheckpointError, DamagedCheckpoint
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.bucket import objects
from mastercopy.storage.bucket.staging import Scratch, reporting_os_errors, scratch_for_each_machine
from mastercopy.storage.location import Listed, Location, Url

_ATTEMPTS = 3
_kept_until_exit: list[Scratch] = []


class DownloadedCheckpoint(NativeCheckpoint):
    """A local copy of a checkpoint in a bucket. `close` frees its space."""

    def __init__(self, url: Url, scratch: Scratch, with_optimizer: bool, listed: dict[str, Listed]) -> None:
        super().__init__(scratch.folder, FileList(scratch.folder, with_optimizer))
        self.location = str(url)
        self.listed = listed  # rank 0's listing from before the download; empty if no files are shared
        self._scratch = scratch

    def close(self) -> None:
        super().close()
        for name in self.files.keys() - self.shared_stamps.keys():  # keep shared files: a save may hard-link them
            if name.endswith(".safetensors"):
                with suppress(OSError):
                    (self.folder / name).unlink()

    def discard(self) -> None:
        self.close()
        self._scratch.release()


def open_native(place: Location, needs_optimizer: bool = True) -> NativeCheckpoint:
    """Open a checkpoint in mastercopy's format, downloading it if remote. Every rank must call this."""
    if isinstance(place, Path):
        return open_folder(place)
    scratch = scratch_for_each_machine()
    try:
        listed = _download_latest(place, scratch, needs_optimizer)
    except BaseException:
        scratch.release()
        raise
    with ranks.all_or_fail():
        return DownloadedCheckpoint(place, scratch, needs_optimizer, listed)


def _download_latest(url: Url, scratch: Scratch, with_optimizer: bool) -> dict[str, Listed]:
    data = _manifest_on_all_ranks(url)
    for _ in range(_ATTEMPTS):
        try:
            return _download(url, scratch, data, with_optimizer)
        except DamagedCheckpoint:  # the checkpoint may have been replaced meanwhile
            earlier, data = data, _manifest_on_all_ranks(url)
            if data == earlier:
                raise
    raise CheckpointError(f"{url} keeps being replaced while it is downloaded. Load a numbered checkpoint.")


def _manifest_on_all_ranks(url: Url) -> bytes | None:
    read = (url / manifest.FILE_NAME).read
    text = ranks.run_on_rank_0(lambda: None if (data := read()) is None else data.decode("latin-1"))
    return None if text is None else text.encode("latin-1")


def _download(url: Url, scratch: Scratch, data: bytes | None, with_optimizer: bool) -> dict[str, Listed]:
    """Download the files that the manifest `data` lists. On rank 0, return the bucket's listing if any are shared."""
    content = manifest.decode(data, url / manifest.FILE_NAME)
    files = manifest.needed_files(content, with_optimizer)
    sizes = {name: entry.get("bytes", 0) for name, entry in files.items()} | {manifest.FILE_NAME: 0}
    own = scratch.own_share(sizes, url)
    with ranks.all_or_fail():
        listed = url.listing() if content.get("shared") and ranks.rank() == 0 else {}
    with ranks.all_or_fail(), reporting_os_errors():
        for name in own:
            if name in files:
                objects.download(url, name, files[name], scratch.folder / name)
            else:
                (scratch.folder / name).write_bytes(data or b"")
    return listed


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
