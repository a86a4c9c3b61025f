"""Giving a model back the fp32 values that an engine, or `from_pretrained` under ZeRO-3, rounded."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mastercopy import ranks
from mastercopy.errors import CheckpointError, MastercopyError, some_of
from mastercopy.live.masters import HALF_DTYPES, fits_in, master_of, set_master
from mastercopy.live.pretrained import AsLoaded
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import is_a
from mastercopy.live.zero import is_partitioned
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import HuggingFaceFiles, weight_files
from mastercopy.sources.originals import Originals, rounds_to


def _source_files(model: nn.Module) -> list[Source]:
    """The files that the Transformers models inside `model` were loaded from, where they are still on this machine."""
    outermost: dict[tuple[str, str | None], Any] = {}
    for module in model.modules():
        if is_a(module, "transformers", "PreTrainedModel") and module.name_or_path:
            outermost.setdefault((str(module.name_or_path), getattr(module.config, "_commit_hash", None)), module)
    sources: list[Source] = []
    for (name, revision), module in outermost.items():
        try:
            if paths := weight_files(name, download=False, revision=revision):
                files = HuggingFaceFiles(name, paths)
                sources += [AsLoaded(files, module), files]
        except MastercopyError as error:
            ranks.warn(f"the original fp32 weights cannot be read again: {error}")
    return sources


class _Search:
    """The places where this rank may find a tensor's fp32 values: its note, and the model's files."""

    def __init__(self, state: LiveState) -> None:
        self._state = state
        sources = _source_files(state.module)
        self._files = Originals(sources)
        self.has_files = bool(sources)
        self._aliases: dict[str, list[str]] = {}
        for alias, name in state.ties.items():
            self._aliases.setdefault(name, []).append(alias)

    def note(self, name: str) -> Tensor | None:
        note = master_of(self._state.tensor(name))
        is_whole = note is not None and not note.requires_grad and note.shape == self._state.tensors[name].shape
        return note if is_whole else None

    def _stored(self, name: str) -> list[tuple[Source, str]]:
        return [found for each in (name, *self._aliases.get(name, ())) for found in self._files.candidates(each)]

    def is_as_stored(self, name: str) -> bool:
        """Whether the files have it in no more precision than the model does."""
        dtypes = {source.stored_as[stored] for source, stored in self._stored(name)}
        return dtypes <= set(HALF_DTYPES) and dtypes == {self._state.store.dtype(self._state.tensor(name))}

    def is_hopeful(self, name: str) -> bool:
        if not self._state.tensors[name].dtype.is_floating_point:
            return False
        return self.note(name) is not None or (bool(self._stored(name)) and not self.is_as_stored(name))

    def original(self, name: str, weight: Tensor) -> Tensor | None:
        """Values that are `weight` or round to it. Rows that were added after loading stay as they are."""
        note = self.note(name)
        if note is not None and (torch.equal(note, weight) or rounds_to(note, weight)):
            return note
        for source, stored in self._stored(name):
            try:
                value = source.read(stored).to(weight.dtype)
            except CheckpointError:  # the tensor is then reported as lost
                continue
            if value.dim() and weight.dim() and value.shape[1:] == weight.shape[1:] and len(value) != len(weight):
                value = torch.cat([value[: len(weight)], weight[len(value) :]])
            if torch.equal(value, weight) or rounds_to(value, weight):
                return value
        return None


def recover(state: LiveState, names: Iterable[str]) -> None:
    """Set each of `names` to its noted value, or else to the one in the source files, if that rounds to it."""
    names = list(names)
    search = _Search(state)
    # Reading is a collective, so a rank that cannot see the files must still read what the others do.
    hopeful = ranks.union(name for name in names if search.is_hopeful(name))
    accounted_for = set(ranks.union(name for name in names if search.is_as_stored(name)))
    if hopeful:
        with state.writing():
            accounted_for.update(name for name in hopeful if _recover_one(state, search, name))
    for name in names:
        state.store.drop_needless_note(state.tensor(name))
    _mark_lost(state, [name for name in names if name not in accounted_for], search.has_files)
    state.widened.clear()


def _recover_one(state: LiveState, search: _Search, name: str) -> bool:
    """Whether the tensor's original is known. Every rank takes the same one, or replicas would part."""
    weight = state.read_weight(name).cpu()
    original = search.original(name, weight)
    if search.note(name) is not None:
        set_master(state.tensor(name), None)
    found = ranks.gather(original is not None)
    if not any(found):
        return False
    if not all(found):
        original = ranks.broadcast(weight if original is None else original, found.index(True))
    assert original is not None
    state.write(name, original)
    return True


def _mark_lost(state: LiveState, names: list[str], has_files: bool) -> None:
    """Mark those that Transformers read from a file straight into ZeRO-3's half-precision partitions."""

    def is_rounded(name: str) -> bool:
        values = state.store.weight_piece(state.tensor(name)).values
        return values.is_floating_point() and any(fits_in(values, half) for half in HALF_DTYPES)

    partitioned = [name for name in names if is_partitioned(state.tensor(name))]
    loaded = [name for name in partitioned if getattr(state.tensor(name), "_is_hf_initialized", False)]
    # A copy or a resized tensor lacks that flag. Only the files could tell it from a new one.
    suspects = partitioned if loaded and not has_files else loaded
    everyone = ranks.distinct([name for name in suspects if is_rounded(name)])
    lost = set.intersection(*map(set, everyone))
    for name in lost:
        state.mark_rounded_at_start(name)
    if lost:
        ranks.warn(
            f"only half precision was to be had for {some_of(sorted(lost))}: ZeRO-3 rounded the weights as they were "
            "loaded, and their originals are not in the model's files. Checkpoints mark them as widened. "
            "Load the model from a folder that stays in place."
        )


def recover_frozen(state: LiveState, names: Iterable[str]) -> None:
    """Once for each of `names` that has neither a master nor a note."""
    unsought = ranks.union(
        name for name in names if state.is_only_half(name) and not hasattr(state.tensor(name), "fp32_sought")
    )
    for name in unsought:
        state.tensor(name).fp32_sought = True  # type: ignore[attr-defined]
    if unsought:
        recover(state, [name for name in unsought if name not in state.rounded_at_start])


def warn_of_widened(state: LiveState) -> None:
    """Say which of the tensors that were read are not exact. Those that ZeRO-3 rounded were reported at the start."""
    if widened := ranks.union(sorted(state.widened - state.rounded_at_start)):
        ranks.warn(
            f"only half precision was to be had for {some_of(widened)}. "
            "Call mastercopy.remember_fp32(model) before the model is rounded."
        )
