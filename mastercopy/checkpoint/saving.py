"""Writing a `Source` as a checkpoint, one tensor at a time, with the files divided among the ranks."""

import math
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import chain, starmap, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mastercopy.checkpoint import rank_buffers, tensorfile
from mastercopy.checkpoint.frozen_files import Link, SharedFiles
from mastercopy.checkpoint.relay import Relay
from mastercopy.checkpoint.shares import spread
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.errors import CheckpointError
from mastercopy.runtime import ranks
from mastercopy.storage import manifest
from mastercopy.storage.atomic_folder import FolderDraft
from mastercopy.storage.bucket.uploading import find_leftovers, uploading
from mastercopy.storage.disk import write_file
from mastercopy.storage.draft import Draft
from mastercopy.storage.location import Location

MAX_FILE_BYTES = 2 << 30
_MAX_NUMPY_NUMEL = 1 << 18  # NumPy checks small tensors faster: PyTorch would start its thread pool
_STREAM_SYNC_BYTES = 64 << 20  # fsync this often, while a streamed source computes its next pieces
_SMALLEST_SHARED_BYTES = 128 << 10  # smaller files are never hard-linked: damage would reach every checkpoint


class _Entry(NamedTuple):
    file: str
    name: str  # the name in the file
    info: TensorInfo
    tensor: str  # the name in the source
    key: str | None  # the optimizer moment, such as "exp_avg", or None for the tensor itself


def save_to(
    place: Location,
    source: Source,
    record: Mapping[str, Any],
    files: Mapping[str, bytes],
    with_optimizer: bool = True,
    shared: SharedFiles | None = None,
) -> None:
    """Save a standalone checkpoint, outside any run, and wait until it is published. Every rank must call this."""
    if isinstance(place, Path):
        write_and_publish(CheckpointWriter(FolderDraft(place.resolve()), source, record, files, with_optimizer, shared))
        return
    with uploading(place) as uploads:
        earlier = find_leftovers(uploads.folder)
        write_and_publish(CheckpointWriter(uploads.new_draft(place), source, record, files, with_optimizer, shared))
        for leftover in earlier:  # the new checkpoint replaces any unfinished uploads of earlier jobs
            leftover.delete()


def write_and_publish(writer: "CheckpointWriter") -> None:
    """Save a checkpoint without updating the run's tracker file or pruning. Every rank must call this."""
    writer.check_and_plan()
    with writer.draft.opened():
        writer.write()
        writer.draft.submit(writer.draft.publish)
        writer.remember_shared_files()


@dataclass
class CheckpointWriter:
    """Writes one checkpoint into a draft. Every rank must call each public method, in order."""

    draft: Draft
    source: Source
    record: Mapping[str, Any]
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    with_optimizer: bool = True
    shared: SharedFiles | None = None  # if given, frozen tensors get separate files, which later saves hard-link

    def check_and_plan(self) -> None:
        """Check the source's values, and assign tensors to files and files to ranks."""
        source = self.source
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
        self._writers = dict(zip(self._files, spread(len(self._files)), strict=True))
        if not self.draft.is_shared:  # rank 0 writes shared files, since it can hard-link only local files
            self._writers |= dict.fromkeys(self._files.keys() & self._shareable, 0)
        self._own_files = {file: self._layout[file] for file, writer in self._writers.items() if writer == ranks.rank()}
        # Interleave the files' tensors, so that every writing rank stays busy.
        self._entries = list(filter(None, chain.from_iterable(zip_longest(*self._files.values()))))
        self._relay = self._plan_relay()
        self._snapshot: list[Tensor | None] | None = None

    def _plan_relay(self) -> Relay | None:
        """Return None if the source gives only whole tensors, as files and DeepSpeed's AutoTP do."""
        holdings = [holding for entry in self._entries if (holding := self.source.holding((entry.tensor, entry.key)))]
        if len(holdings) < len(self._entries):
            return None
        writers = [self._writers[entry.file] for entry in self._entries]
        return Relay(holdings, [entry.info for entry in self._entries], writers)

    def take_snapshot(self) -> None:
        """Optionally copy this rank's tensors to host memory, so that a thread can write them during training."""
        if self._relay:
            self._relay.take_snapshot()
        else:
            self._snapshot = [None if tensor is None else tensor.to("cpu", copy=True) for tensor in self._gather()]
        ranks.all_sum(0)  # creates the process groups, which only the main thread may do

    def write(self) -> None:
        """Write all files into the opened draft, with the manifest last, and mark the draft complete."""
        draft = self.draft
        reports = ranks.collect((self._stream_into(self._write_files), sorted(self.source.widened)), draft.channel)
        own_files = list(self._own_files)
        with ranks.all_or_fail(draft.channel), draft.reporting_os_errors():
            if ranks.rank() == 0:
                self._write_manifest(reports)
                self._check_readable([manifest.FILE_NAME, *(self._layout if draft.is_shared else own_files)])
                own_files += [*self._small_files, *self._linked]
            elif not draft.is_shared:
                self._check_readable(own_files)
        draft.seal(own_files, self.record)

    def checksums(self) -> dict[str, str]:
        """Return the checksum that each tensor file would have. This takes the place of `write`, and needs no disk."""
        own = self._stream_into(lambda pieces: tensorfile.checksums(self._own_files, starmap(self._checked, pieces)))
        return {name: checksum for of_rank in ranks.gather(own) for name, checksum in of_rank.items()}

    def remember_shared_files(self) -> None:
        """Record the shared files for later saves to hard-link. Call this after pruning, which changes their ctime."""
        if self.shared and self._shareable and ranks.rank() == 0:
            self.shared.remember(self.draft.folder, self._manifest, self._shareable, self._linked)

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
        """Decide which files can be shared by hard link, and skip writing any that an earlier save already wrote."""
        self._linked: dict[str, Link] = {}  # only rank 0 has the links
        self._shareable: dict[str, Any] = {}
        if not (self.shared and frozen):
            return
        layout = {file: tensors for file, tensors in self._layout.items() if tensors.keys() <= frozen}
        small = {name: data for name, data in self._small_files.items() if name not in self.shared.never}
        small = {name: data for name, data in small.items() if len(data) >= _SMALLEST_SHARED_BYTES}
        self._shareable = layout | small
        names, self._linked = self.shared.find_links(self.source, layout, small)
        for name in names:
            del (self._files if name in layout else self._small_files)[name]

    def _gather(self) -> Iterator[Tensor | None]:
        """Yield each tensor whole, or None if another rank writes it."""
        for entry in self._entries:
            is_own = entry.file in self._own_files
            # If one rank fails to gather a tensor, the others must not go on to gather the next.
            with ranks.all_or_fail() if self.source.is_collective else nullcontext():
                whole = self._read(entry) if is_own or self.source.is_collective else None
            yield whole if is_own else None
            del whole

    def _read(self, entry: _Entry) -> Tensor:
        return self.source.read_moment(entry.tensor, entry.key) if entry.key else self.source.read(entry.tensor)

    def _own_pieces(self) -> Iterator[tuple[_Entry, Tensor]]:
        """Yield the tensors that this rank writes, in order, from a source that is not relayed."""
        if self.source.is_streamed:
            own = {entry.tensor: entry for file in self._own_files for entry in self._files[file]}
            for name, piece in self.source.stream(own):
                yield own[name]._replace(info=own[name].info._replace(shape=tuple(piece.shape))), piece
            return
        wholes = self._gather() if self._snapshot is None else iter(self._snapshot)
        for entry in self._entries:
            if (whole := next(wholes)) is not None:
                yield entry, whole

    def _relayed_pieces(self, relay: Relay) -> Generator[tuple[_Entry, Tensor], None, None]:
        for entry in (self._entries[number] for number in relay.incomplete):
            raise self._refusal(entry, f"is a placeholder: the ranks do not hold all values of {entry.info.shape}")
        with closing(relay.pieces()) as pieces:
            for number, piece in pieces:
                entry = self._entries[number]
                yield entry._replace(info=TensorInfo((len(piece),), entry.info.dtype)), piece

    def _stream_into(self, consume: Callable[[Iterable[tuple[_Entry, Tensor]]], dict[str, Any]]) -> dict[str, Any]:
        """Call `consume` with the pieces of this rank's files, while serving the other ranks theirs."""
        with ranks.all_or_fail(self.draft.channel):
            if self._relay:
                with self._relay.serving(self.draft.channel), closing(self._relayed_pieces(self._relay)) as pieces:
                    return consume(pieces)
            stream = self._own_pieces()
            try:
                return consume(stream)
            finally:
                for _ in stream if self.source.is_collective else ():  # the other ranks wait in the remaining gathers
                    pass

    def _write_files(self, pieces: Iterable[tuple[_Entry, Tensor]]) -> dict[str, Any]:
        """Create the hard links, write this rank's tensor files, and return the written files' manifest entries."""
        folder = self.draft.folder
        sync_every = _STREAM_SYNC_BYTES if self.source.is_streamed else 0
        with self.draft.reporting_os_errors():
            for name, link in self._linked.items():
                link.place(folder / name)
            written = tensorfile.write_files(folder, self._own_files, starmap(self._checked, pieces), sync_every)
        self.source.check_what_was_read()
        return written

    def _checked(self, entry: _Entry, tensor: Tensor) -> tuple[str, Tensor]:
        if (tuple(tensor.shape), tensor.dtype) != entry.info:
            problem = f"is a placeholder of shape {tuple(tensor.shape)} and not the whole {entry.info.shape}"
        elif entry.tensor not in self.source.buffers and not all_finite(tensor):
            problem = "holds NaN or infinity"
        else:
            return entry.file, tensor
        raise self._refusal(entry, problem)

    def _refusal(self, entry: _Entry, problem: str) -> CheckpointError:
        problem = f"{self.draft.place} was not saved: {entry.name} {problem}"
        return CheckpointError(f"{problem}. Earlier checkpoints are intact.")

    def _write_manifest(self, reports: list[tuple[dict[str, Any], list[str]]]) -> None:
        """Write the small files and the manifest. `reports` has each rank's written files and upcast tensors' names."""
        source, folder = self.source, self.draft.folder
        files = {name: entry for written, _ in reports for name, entry in written.items()}
        files |= {name: link.entry for name, link in self._linked.items()}
        files |= {name: write_file(folder / name, data) for name, data in self._small_files.items()}
        self._manifest: dict[str, Any] = {
            "files": dict(sorted(files.items())),
            "record": self.record,
            "ties": source.ties,
            "buffers": sorted(source.buffers & source.tensors.keys()),
            "frozen": sorted(source.frozen & source.tensors.keys()),
            "widened": sorted({name for _, names in reports for name in names}),
            "rounded_at_start": sorted(source.rounded_at_start & source.tensors.keys()),
            "optimizer_scalars": source.scalars if self.with_optimizer else {},
            "optimizer": vars(source.optimizer) if self.with_optimizer else {},
        }
        if source.layer_versions is not None:
            self._manifest["layer_versions"] = source.layer_versions
        if source.extra_state:
            self._manifest["extra_state"] = source.extra_state
        if self._shareable:
            self._manifest["shared"] = sorted(self._shareable)
        write_file(folder / manifest.FILE_NAME, manifest.encode(self._manifest))

    def _check_readable(self, files: Iterable[str]) -> None:
        """Read back the manifest or headers as a load would, since readers have limits that writers lack."""
        folder = self.draft.folder
        try:
            for file in files:
                if file == manifest.FILE_NAME:
                    manifest.read(folder)
                elif tensorfile.TensorFiles([folder / file]).tensors != self._layout[file]:
                    raise CheckpointError(f"{file} does not list the tensors that were written.")
        except CheckpointError as error:
            cause = str(error).replace(f"{folder}/", "").partition(" Restore it")[0]
            problem = f"{self.draft.place} was not saved, as it would not load: {cause}"
            raise CheckpointError(f"{problem} Earlier checkpoints are intact.") from error


def all_finite(tensor: Tensor) -> bool:
    """Return whether a tensor has no NaN or infinity. Only real floats of 16 bits or more are checked."""
    if not tensor.is_floating_point() or tensor.dtype.itemsize == 1 or not tensor.numel():
        return True
    if tensor.dtype == torch.float32 and tensor.is_cpu and tensor.numel() <= _MAX_NUMPY_NUMEL:
        return bool(np.isfinite(tensor.numpy(force=True)).all())
    return all(map(math.isfinite, tensor.aminmax()))
