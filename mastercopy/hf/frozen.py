"""Weights that take no gradient, in a Trainer's checkpoints. They may still change, as an EMA teacher's do."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from mastercopy import ranks
from mastercopy.live.fingerprints import fingerprints
from mastercopy.live.pretrained import AsLoaded
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import is_a
from mastercopy.sources.base import Source, View
from mastercopy.sources.huggingface import HuggingFaceFiles, weight_files
from mastercopy.sources.originals import rounds_to


def frozen_fingerprints(state: LiveState) -> dict[str, int]:
    """Return a fingerprint of this rank's part of each frozen weight. Nothing is gathered."""
    names = sorted(state.frozen)
    pieces = (state.store.weight_piece(state.tensor(name)).values for name in names)
    return dict(zip(names, fingerprints(pieces), strict=True))


def unchanged_frozen(state: LiveState, earlier: Mapping[str, int]) -> set[str]:
    """Return the frozen weights whose fingerprints still match `earlier` on all ranks. Every rank must call this."""
    changed = (name for name, number in frozen_fingerprints(state).items() if earlier.get(name) != number)
    return state.frozen - set(ranks.union(changed))


class WithFrozen(View):
    """A view of a checkpoint's weights that omits the frozen ones which the model already has.

    Weights that `source` leaves out are read from the model's own files in `folder`. A saved frozen weight that is only
    a rounding of the model's is skipped, as the model's is the exact one. Every rank must create this view.
    """

    def __init__(self, source: Source, folder: Path, state: LiveState) -> None:
        super().__init__(source)
        self.widened = set(source.widened)
        self._files = _model_files(folder, state) if state.tensors.keys() - source.tensors.keys() else None
        self._from_files = {name for name in getattr(self._files, "tensors", ()) if name not in source.tensors}
        frozen_and_widened = state.frozen & self.widened
        doubtful = [name for name in state.tensors if name in self._from_files or name in frozen_and_widened]
        self.tensors = {name: info for name, info in self.tensors.items() if name not in doubtful}
        self.present = set(doubtful)  # in the checkpoint, whether or not they need loading
        differing = [name for name in doubtful if self._differs(name, state)]
        for name in ranks.union(differing):
            self.tensors[name] = state.tensors[name]._replace(shape=tuple(self.read(name).shape))
            self.widened.add(name)

    def _differs(self, name: str, state: LiveState) -> bool:
        present = state.read(name).cpu()
        saved = self.read(name)
        return not (torch.equal(present, saved) or rounds_to(present, saved))

    def read(self, name: str) -> Tensor:
        return self._files.read(name) if self._files and name in self._from_files else self.inner.read(name)


def _model_files(folder: Path, state: LiveState) -> Source | None:
    """Open the model's weight files in `folder`, or return None if it has none or only an adapter's."""
    paths = weight_files(str(folder))
    if not paths or paths[0].name.startswith("adapter_"):
        return None
    files = HuggingFaceFiles(str(folder), paths)
    return AsLoaded(files, state.module) if is_a(state.module, "transformers", "PreTrainedModel") else files
