"""Reading a remote checkpoint: each machine downloads it once, and its ranks share the work."""

import sys
from contextlib import suppress

from mastercopy.checkpoint import manifest
from mastercopy.checkpoint.reading import NativeCheckpoint
from mastercopy.errors import CheckpointError, DamagedCheckpoint
from mastercopy.runtime import ranks
from mastercopy.storage.bucket import objects
from mastercopy.storage.bucket.staging import Scratch, reporting_os_errors
from mastercopy.storage.bucket.url import Listed, Url

_ATTEMPTS = 3
_kept_until_exit: list[Scratch] = []


class DownloadedCheckpoint(NativeCheckpoint):
    """A local copy of a remote checkpoint of ours. Every rank must open it. `close` frees its space."""

    def __init__(self, url: Url, with_optimizer: bool = True) -> None:
        self.listed: dict[str, Listed] = {}  # on rank 0, from before the download, if it has shared files
        self._scratch = Scratch()
        self._url = url
        try:
            self._download_latest(with_optimizer)
        except BaseException:
            self._scratch.release()
            raise
        super().__init__(self._scratch.folder, with_optimizer, is_checked=True)
        self.location = str(url)

    def _download_latest(self, with_optimizer: bool) -> None:
        """Download the checkpoint, and begin again if it is replaced meanwhile."""
        text = self._manifest_text()
        for _ in range(_ATTEMPTS):
            try:
                return self._download(text, with_optimizer)
            except DamagedCheckpoint:
                earlier, text = text, self._manifest_text()
                if text == earlier:
                    raise
        raise CheckpointError(f"{self._url} keeps being replaced while it is downloaded. Load a numbered checkpoint.")

    def _manifest_text(self) -> str | None:
        def read() -> str | None:
            data = (self._url / manifest.FILE_NAME).read()
            return None if data is None else data.decode("latin-1")

        return ranks.run_on_rank_0(read)

    def _download(self, text: str | None, with_optimizer: bool) -> None:
        data = None if text is None else text.encode("latin-1")
        content = manifest.decode(data, self._url / manifest.FILE_NAME)
        files = manifest.needed_files(content, with_optimizer)
        sizes = {name: entry.get("bytes", 0) for name, entry in files.items()} | {manifest.FILE_NAME: 0}
        own = self._scratch.own_share(sizes, self._url)
        with ranks.all_or_fail():
            if content.get("shared") and ranks.rank() == 0:
                self.listed = self._url.listing()
        with ranks.all_or_fail(), reporting_os_errors():
            for name in own:
                if name in files:
                    objects.download(self._url, name, files[name], self._scratch.folder / name)
                else:
                    (self._scratch.folder / name).write_bytes(data or b"")

    def close(self) -> None:
        super().close()
        for name in self.files.keys() - self._shared.keys():  # a save may link the shared ones
            if name.endswith(".safetensors"):
                with suppress(OSError):
                    (self.folder / name).unlink()

    def discard(self) -> None:
        self.close()
        self._scratch.release()


def download_folder(url: Url, listed: dict[str, Listed]) -> str:
    """Download objects of another format, and return the folder that holds them. Every rank must call this."""
    scratch = Scratch()
    _kept_until_exit.append(scratch)  # other formats are read by path, at any time
    folder = scratch.folder / url.name
    if odd := [name for name in listed if not all(map(manifest.is_plain_name, name.split("/")))]:
        raise CheckpointError(f"{url} holds an object named {odd[0]!r}, which no file can be. Rename it.")
    own = scratch.own_share({name: each.size for name, each in listed.items()}, url)
    if ranks.rank() == 0:
        print(f"Downloading {url} to {folder}", file=sys.stderr, flush=True)
    with ranks.all_or_fail(), reporting_os_errors():
        for name in own:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if not (url / name).download(folder / name, listed[name].size):
                raise CheckpointError(f"{url / name} was deleted while it was being downloaded. Try again.")
    return str(folder)
