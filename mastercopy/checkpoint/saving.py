"""Writing a source as a checkpoint: streamed tensor by tensor, with the files shared among the ranks."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, starmap, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mastercopy.checkpoint import manifest, rank_buffers, tensorfile
from mastercopy.checkpoint.relay import Relay
from mastercopy.checkpoint.sharing import Link, SharedFiles
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.errors import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.storage import publishing
from mastercopy.storage.bucket.url import Location
from mastercopy.storage.disk import write_file

MAX_FILE_BYTES = 2 << 30
_FEW_VALUES = 1 << 18  # up to which NumPy checks them: PyTorch would start threads, which then spin
_STREAM_SYNC_BYTES = 64 << 20  # a stream's next pieces are computed meanwhile
_SMALLEST_SHARED_BYTES = 128 << 10  # to share a file is to share its damage


class _Entry(NamedTuple):
    """One tensor to be written."""

    file: str
    name: str  # in the file
    info: TensorInfo
    tensor: str  # in the source
    key: str | None  # the optimizer moment, such as "exp_avg", or None for the tensor itself


@dataclass
class Save:
    """One save of a checkpoint. Every rank creates it, which checks the source, then calls `now` or `in_background`."""

    folder: Location
    source: Source
    record: Mapping[str, Any]
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    with_optimizer: bool = True
    # These two run on rank 0, just before and after the checkpoint is put in place.
    make_room: Callable[[], None] | None = None  # without it, a protected checkpoint is not replaced
    once_published: Callable[[], None] = lambda: None
    shared: SharedFiles | None = None  # if given, frozen tensors get files of their own, which a later save links

    def __post_init__(self) -> None:
        source = self.source
        self._staging = self._staging_folder()
        self._small_files = dict(self.attachments)
        self._layout: tensorfile.Layout = {}
        self._files: dict[str, list[_Entry]] = {}
        frozen = source.frozen if self.shared else set()
        self._plan("model", {name: (name, None) for name in source.tensors}, apart=frozen)
        self._find_links(frozen)
        source.check([entry.tensor for entries in self._files.values() for entry in entries], self.with_optimizer)
        if (buffers := source.rank_buffers()) is not None:
            self._small_files[rank_buffers.FILE_NAME] = buffers
        if self.with_optimizer and source.moments:
            moments = [(name, key) for name in source.tensors for key in source.moments.get(name, [])]
            self._plan("optimizer", {f"{name}.{key}": (name, key) for name, key in moments})
        self._writers = {file: self._writer(index, file) for index, file in enumerate(self._files)}
        self._own_files = {file: self._layout[file] for file, writer in self._writers.items() if writer == ranks.rank()}
        # Taking from the files in turn keeps every writing rank busy.
        self._entries = list(filter(None, chain.from_iterable(zip_longest(*self._files.values()))))
        all_slices = {entry: source.flat_slices(entry.tensor, entry.key) for entry in self._entries}
        self._slices = {entry: slices for entry, slices in all_slices.items() if slices}

    def _plan(self, stem: str, contents: Mapping[str, tuple[str, str | None]], apart: Container[str] = ()) -> None:
        """Assign tensors to files named after `stem`. `contents` maps each stored name to its tensor and moment."""
        infos = {
            stored: self.source.moment_info(name, key) if key else self.source.tensors[name]
            for stored, (name, key) in contents.items()
        }
        layout = tensorfile.shard_files(stem, infos, MAX_FILE_BYTES, apart)
        self._layout |= layout
        for file, names in layout.items():
            self._files[file] = [_Entry(file, name, infos[name], *contents[name]) for name in names]
        if len(layout) > 1:
            self._small_files[f"{stem}.safetensors.index.json"] = tensorfile.shard_index(layout)

    def _find_links(self, frozen: set[str]) -> None:
        """Decide which files later saves may share, and leave out those that an earlier one has written."""
        self._links: list[Link] = []
        self._shareable: dict[str, Any] = {}
        if not (self.shared and frozen):
            return
        layout = {file: tensors for file, tensors in self._layout.items() if tensors.keys() <= frozen}
        small = {name: data for name, data in self._small_files.items() if name not in self.shared.never}
        small = {name: data for name, data in small.items() if len(data) >= _SMALLEST_SHARED_BYTES}
        self._shareable = layout | small
        names, self._links = self.shared.find_links(self.source, layout, small)
        for name in names:
            del (self._files if name in layout else self._small_files)[name]

    def now(self) -> None:
        """Write the checkpoint, and return once it is in place."""
        self._write(self._gather(), ranks.MAIN)

    def in_background(self) -> Future[None]:
        """Copy this rank's part to host memory, and write it in a thread. The future holds any error, on all ranks."""
        snapshot = [_on_host(tensor) for tensor in self._gather()]
        for slices in self._slices.values():
            slices[:] = [part._replace(values=_on_host(part.values)) for part in slices]
        ranks.all_sum(0)  # creates the process groups, which only the main thread may do
        executor = ThreadPoolExecutor(1, "mastercopy-save")
        future = executor.submit(self._write, snapshot, ranks.BACKGROUND)
        executor.shutdown(wait=False)
        return future

    def _gather(self) -> Iterator[Tensor | None]:
        """Yield, for each entry that is not relayed, its whole tensor if this rank writes it, and else None."""
        for entry in self._entries:
            if entry in self._slices:
                continue
            is_own = entry.file in self._own_files
            # If one rank fails to join a tensor, the others must not go on to gather the next.
            with ranks.all_or_fail() if self.source.is_collective else nullcontext():
                whole = self._read(entry) if is_own or self.source.is_collective else None
            yield whole if is_own else None
            del whole

    def _read(self, entry: _Entry) -> Tensor:
        return self.source.read_moment(entry.tensor, entry.key) if entry.key else self.source.read(entry.tensor)

    def _own_pieces(self, wholes: Iterable[Tensor | None], channel: str) -> Iterator[tuple[_Entry, Tensor]]:
        """Yield the tensors that this rank writes, in order: relayed ones in pieces, and the others from `wholes`."""
        if self.source.is_streamed:
            own = {entry.tensor: entry for file in self._own_files for entry in self._files[file]}
            for name, piece in self.source.stream(own):
                yield own[name]._replace(info=own[name].info._replace(shape=tuple(piece.shape))), piece
            return
        wholes = iter(wholes)
        # Taking the next whole tensor may be a collective, so each relay ends before whole tensors follow.
        for relayed, group in groupby(self._entries, self._slices.__contains__):
            entries = list(group)
            if relayed:
                with ranks.all_or_fail(channel):
                    yield from self._relayed_pieces(entries, Relay(channel))
                continue
            for entry in entries:
                if (whole := next(wholes)) is not None:
                    yield entry, whole
        self._slices.clear()

    def _relayed_pieces(self, entries: list[_Entry], relay: Relay) -> Iterator[tuple[_Entry, Tensor]]:
        """Send this rank's slices of `entries` to their writers, and yield the pieces that it writes itself."""
        relay.start((self._slices[entry], self._writers[entry.file]) for entry in entries)
        for entry in entries:
            if entry.file in self._own_files:
                for piece in relay.pieces(self._slices[entry]):
                    yield entry._replace(info=TensorInfo((len(piece),), entry.info.dtype)), piece
        relay.finish()

    def _write(self, wholes: Iterable[Tensor | None], channel: str) -> None:
        """Write this rank's files into the staging folder, then have rank 0 publish it."""
        with ExitStack() as stack:
            self._open_staging(stack, channel)
            stream = self._own_pieces(wholes, channel)
            with ranks.all_or_fail(channel):
                try:
                    with self._reporting_os_errors():
                        pieces = starmap(self._checked, stream)
                        sync_every = _STREAM_SYNC_BYTES if self.source.is_streamed else 0
                        written = tensorfile.write_files(self._staging, self._own_files, pieces, sync_every)
                    self.source.check_what_was_read()
                finally:
                    for _ in stream:  # the other ranks are waiting in the remaining gathers
                        pass
            reports = ranks.gather((written, sorted(self.source.widened)), channel)
            ranks.run_on_rank_0(partial(self._publish, reports), channel)

    def _checked(self, entry: _Entry, tensor: Tensor) -> tuple[str, Tensor]:
        """Check that a tensor is whole and, unless it is a buffer, finite. Return its file's name and the tensor."""
        if (tuple(tensor.shape), tensor.dtype) != entry.info:
            problem = f"is a placeholder of shape {tuple(tensor.shape)} and not the whole {entry.info.shape}"
        elif entry.tensor not in self.source.buffers and not all_finite(tensor):
            problem = "holds NaN or infinity"
        else:
            return entry.file, tensor
        raise CheckpointError(f"{self.folder} was not saved: {entry.name} {problem}. Earlier checkpoints are intact.")

    def _publish(self, reports: list[tuple[dict[str, Any], list[str]]]) -> None:
        """Write the small files and the manifest, and put the checkpoint in place. Only rank 0 calls this.

        `reports` holds each rank's manifest entries and the names that it found to be widened from half precision.
        """
        files = {name: entry for written, _ in reports for name, entry in written.items()}
        files |= {link.path.name: link.entry for link in self._links}
        widened = sorted({name for _, names in reports for name in names})
        with self._reporting_os_errors():
            files |= {name: write_file(self._staging / name, data) for name, data in self._small_files.items()}
            content = {
                "files": dict(sorted(files.items())),
                "record": self.record,
                "ties": self.source.ties,
                "buffers": sorted(self.source.buffers & self.source.tensors.keys()),
                "frozen": sorted(self.source.frozen & self.source.tensors.keys()),
                "widened": widened,
                "rounded_at_start": sorted(self.source.rounded_at_start & self.source.tensors.keys()),
                "optimizer_scalars": self.source.scalars if self.with_optimizer else {},
                "optimizer": vars(self.source.optimizer) if self.with_optimizer else {},
            }
            if self.source.layer_versions is not None:
                content["layer_versions"] = self.source.layer_versions
            if self.source.extra_state:
                content["extra_state"] = self.source.extra_state
            if self._shareable:
                content["shared"] = sorted(self._shareable)
            write_file(self._staging / manifest.FILE_NAME, manifest.encode(content))
            self._check_readable([manifest.FILE_NAME, *self._files_here()])
            folder = self._put_in_place()
        if self.shared and self._shareable:
            linked = [link.path.name for link in self._links]
            self.shared.remember(folder, files, self._shareable, linked, widened)

    def _place_links(self) -> None:
        for link in self._links:
            link.place(self._staging / link.path.name)

    def _check_readable(self, files: Iterable[str]) -> None:
        """Read back the manifest or headers as a load would, since readers have limits that writers lack."""
        try:
            for file in files:
                if file == manifest.FILE_NAME:
                    manifest.read(self._staging)
                elif tensorfile.TensorFiles([self._staging / file]).tensors != self._layout[file]:
                    raise CheckpointError(f"{file} does not list the tensors that were written.")
        except CheckpointError as error:
            problem = str(error).replace(f"{self._staging}/", "").partition(" Restore it")[0]
            raise CheckpointError(
                f"{self.folder} was not saved, as it would not load: {problem} Earlier checkpoints are intact."
            ) from error

    @contextmanager
    def _reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"cannot save {self.folder}: {error.strerror} (rank {ranks.rank()}). Earlier checkpoints are "
                f"intact. {self._remedy_for_disk()}"
            ) from error

    # These serve a folder that every rank sees. A `RemoteSave` has its own.

    @property
    def _path(self) -> Path:
        assert isinstance(self.folder, Path)
        return self.folder

    def _staging_folder(self) -> Path:
        return publishing.staging(self._path)

    def _writer(self, index: int, file: str) -> int:
        return index % ranks.world_size()

    def _open_staging(self, stack: ExitStack, channel: str) -> None:
        def begin() -> None:
            with self._reporting_os_errors():
                stack.enter_context(publishing.staged(self._path))
                self._place_links()

        ranks.run_on_rank_0(begin, channel)

    def _files_here(self) -> Iterable[str]:
        """Return the tensor files that rank 0 can read."""
        return self._layout

    def _put_in_place(self) -> Path:
        """Publish the staging folder, and return where its files then are."""
        if self.make_room:
            self.make_room()
        else:
            publishing.refuse_if_protected(self._path)
        publishing.publish(self._path)
        self.once_published()
        return self._path

    def _remedy_for_disk(self) -> str:
        return "Free some space or fix the folder, then resume."


def _on_host(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to("cpu", copy=True)


def all_finite(tensor: Tensor) -> bool:
    """Return whether a tensor has no NaN or infinity. Only real floats of 16 bits or more are checked."""
    if not tensor.is_floating_point() or tensor.dtype.itemsize == 1 or not tensor.numel():
        return True
    if tensor.dtype == torch.float32 and tensor.is_cpu and tensor.numel() <= _FEW_VALUES:
        return bool(np.isfinite(tensor.numpy(force=True)).all())
    return all(map(math.isfinite, tensor.aminmax()))
