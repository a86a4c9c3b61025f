"""Choosing which tensors go into a model's `save_pretrained` files, and writing those files in fp32."""

import warnings
from collections.abc import Container, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mastercopy.checkpoint.precision import rounds_to
from mastercopy.checkpoint.source import Source, View
from mastercopy.formats.imports.huggingface import HuggingFaceFiles, weight_files
from mastercopy.live.checks import fingerprints
from mastercopy.live.recovery import AsLoaded, warn_of_widened
from mastercopy.live.state import LiveState
from mastercopy.live.whole import holding, whole_module
from mastercopy.live.wrappers import is_a, refuse_unknown_wrappers, replacing, unwrap
from mastercopy.runtime import ranks


def model_to_save(trainer: Any) -> Any:
    """Return the model to save: the engine-wrapped model, unless the user replaced `trainer.model` or merged PEFT."""
    model = unwrap(trainer.model)
    if is_a(model, "peft", "PeftModel") and not model.active_peft_config.is_prompt_learning:
        base = model.get_base_model()
        if not hasattr(base, "peft_config"):  # `merge_and_unload` has removed the adapter
            return base
    if model is unwrap(trainer.model_wrapped):
        return trainer.model_wrapped
    refuse_unknown_wrappers(trainer.model_wrapped)
    return trainer.model


def frozen_base(trainer: Any, state: LiveState) -> set[str]:
    """Return the names of the frozen tensors that PEFT does not save (none without PEFT). All ranks must call this."""
    model = state.module
    has_adapters = is_a(model, "peft", "PeftModel") or getattr(model, "_hf_peft_config_loaded", False)
    if not (has_adapters and hasattr(model, "save_pretrained")):
        return set()
    methods = (type(model).save_pretrained, type(trainer)._save)
    if not all(method.__module__.startswith(("peft.", "transformers.")) for method in methods):
        return set()  # custom saving code may need the base model too, for example to merge the adapter into it
    return state.frozen - set(ranks.run_on_rank_0(lambda: _saved_by_peft(state)))


def _saved_by_peft(state: LiveState) -> list[str]:
    """Return the names of the tensors that PEFT would save, by calling PEFT on dummy tensors that take no memory.

    Besides trained tensors, PEFT saves frozen adapters and resized embeddings.
    """
    from peft import get_peft_model_state_dict

    infos = state.tensors.items()
    blanks = {name: torch.zeros((), dtype=dtype, device="cpu").expand(shape) for name, (shape, dtype) in infos}
    names = {blank.data_ptr(): name for name, blank in blanks.items()}
    saved = [name for name in state.tensors if name.startswith("prompt_encoder.")]  # PEFT saves the encoder's output
    with holding(state, blanks.__getitem__) as model, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save itself will issue the same warnings
        for adapter, config in model.peft_config.items():
            if not config.is_prompt_learning:
                tensors = get_peft_model_state_dict(model, model.state_dict(), adapter).values()
                saved += [names[tensor.data_ptr()] for tensor in tensors if tensor.data_ptr() in names]
    return saved


def write_model(trainer: Any, state: LiveState, names: Container[str], folder: str) -> None:
    """Gather the tensors `names` in fp32, and write the Hugging Face files on rank 0. Every rank must call this."""
    with whole_module(state, names, on_this_rank=ranks.rank() == 0) as model:
        warn_of_widened(state)
        ranks.run_on_rank_0(lambda: _write(trainer, model, folder))


def _write(trainer: Any, model: Any, folder: str) -> None:
    with ExitStack() as stack:
        stack.enter_context(replacing(trainer, model=model))
        # Clear `distributed_config`, or saving would gather the tensors again and hang waiting for the other ranks.
        for layer in model.modules():
            config = vars(layer).get("config")
            if getattr(config, "distributed_config", None) is not None:
                stack.enter_context(replacing(config, distributed_config=None))
        if is_a(model, "transformers", "PreTrainedModel") or is_a(model, "peft", "PeftModel"):
            trainer._save(folder)
            return
        # safetensors refuses tensors that share memory.
        tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
        trainer._save(folder, {name: value.clone() for name, value in tensors.items()})
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(folder)


def frozen_fingerprints(state: LiveState) -> dict[str, int]:
    """Return a hash of this rank's shard of each frozen weight, without any communication."""
    names = sorted(state.frozen)
    pieces = (state.store.weight_piece(state.tensor(name)).values for name in names)
    return dict(zip(names, fingerprints(pieces), strict=True))


def unchanged_frozen(state: LiveState, earlier: Mapping[str, int]) -> set[str]:
    """Return the frozen weights whose fingerprints still match `earlier` on all ranks. Every rank must call this."""
    changed = (name for name, number in frozen_fingerprints(state).items() if earlier.get(name) != number)
    return state.frozen - set(ranks.union(changed))


class WithFrozen(View):
    """A view of a checkpoint's weights that omits the frozen weights which the model already holds.

    Weights missing from `source` are read from the Hugging Face files in `folder`. If a saved frozen weight is only a
    rounding of the model's weight, the model keeps its exact value. Every rank must create this view.
    """

    def __init__(self, source: Source, folder: Path, state: LiveState) -> None:
        super().__init__(source)
        self.widened = set(source.widened)
        self._files = _model_files(folder, state) if state.tensors.keys() - source.tensors.keys() else None
        self._from_files = {name for name in getattr(self._files, "tensors", ()) if name not in source.tensors}
        frozen_and_widened = state.frozen & self.widened
        doubtful = [name for name in state.tensors if name in self._from_files or name in frozen_and_widened]
        self.tensors = {name: info for name, info in self.tensors.items() if name not in doubtful}
        self.present = set(doubtful)  # names that count as loaded, even if the view omits them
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
    paths = weight_files(str(folder))
    if not paths or paths[0].name.startswith("adapter_"):
        return None
    files = HuggingFaceFiles(str(folder), paths)
    return AsLoaded(files, state.module) if is_a(state.module, "transformers", "PreTrainedModel") else files
