"""Giving a model back the fp32 values that an engine, or `from_pretrained` under ZeRO-3, rounded."""

from typing import Any

from torch import Tensor, nn

from mastercopy import ranks
from mastercopy.errors import MastercopyError
from mastercopy.live.dtensor import is_distributed
from mastercopy.live.masters import HALF_DTYPES, master_of, set_master
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import is_a
from mastercopy.sources.huggingface import HuggingFaceFiles, weight_files
from mastercopy.sources.originals import Originals, rounds_to


def _source_files(model: nn.Module) -> Originals:
    """The files that the Transformers models inside `model` were loaded from, where they are still on this machine."""
    inside: list[Any] = [module for module in model.modules() if is_a(module, "transformers", "PreTrainedModel")]
    sources = []
    for name, revision in dict.fromkeys((m.name_or_path, getattr(m.config, "_commit_hash", None)) for m in inside):
        try:
            if name and (paths := weight_files(name, download=False, revision=revision)):
                sources.append(HuggingFaceFiles(name, paths))
        except MastercopyError as error:
            ranks.warn(f"the original fp32 weights cannot be read again: {error}")
    return Originals(sources)


def recover(state: LiveState, names: list[str]) -> None:
    """Set each of `names` to its noted value, or else to the one in the source files, if that rounds to it."""
    originals = _source_files(state.module)

    def is_noted(tensor: Tensor, name: str) -> bool:
        note = master_of(tensor)
        return note is not None and not note.requires_grad and tuple(note.shape) == state.tensors[name].shape

    # Reading is a collective, so a rank that cannot see the files must still read what the others do.
    hopeful = ranks.gather([n for n in names if is_noted(state.tensor(n), n) or originals.candidates(n)])
    if any(hopeful):
        state.begin_writing()
    for name in dict.fromkeys(name for of_rank in hopeful for name in of_rank):
        tensor, current = state.tensor(name), state.read(name).cpu()
        if tensor.dtype in HALF_DTYPES and tensor.shape == current.shape and not is_distributed(tensor):
            current = tensor.detach().float().cpu()  # at stage 0 DeepSpeed has moved the master by a dummy step
        note = master_of(tensor) if is_noted(tensor, name) else None
        original = note if note is not None and rounds_to(note, current) else originals.of(name, current)
        if note is not None and (state.has_own_master(name) or tensor.dtype not in HALF_DTYPES):
            set_master(tensor, None)
        if original is not None:
            state.write(name, original)
    state.widened.clear()


def recover_frozen(state: LiveState) -> None:
    """Once for each tensor that has neither a master nor a note."""
    names = [
        name for name in state.tensors if state.is_only_half(name) and not hasattr(state.tensor(name), "fp32_sought")
    ]
    for name in names:
        state.tensor(name).fp32_sought = True  # type: ignore[attr-defined]
    if names:
        recover(state, names)
