"""Which tensors `save_model` needs, and letting Transformers or PEFT write them from whole fp32 copies."""

import warnings
from collections.abc import Container
from contextlib import ExitStack
from typing import Any

import torch

from mastercopy import ranks
from mastercopy.live.recovery import warn_of_widened
from mastercopy.live.state import LiveState
from mastercopy.live.whole import holding, whole_module
from mastercopy.live.wrappers import is_a, replacing


def _saves_only_adapters(trainer: Any, model: Any) -> bool:
    has_adapters = is_a(model, "peft", "PeftModel") or getattr(model, "_hf_peft_config_loaded", False)
    if not (has_adapters and hasattr(model, "save_pretrained")):
        return False
    # Someone's own saving code may want the base too, as to merge the adapter into it.
    methods = (type(model).save_pretrained, type(trainer)._save)
    return all(method.__module__.startswith(("peft.", "transformers.")) for method in methods)


def frozen_base(trainer: Any, state: LiveState) -> set[str]:
    """The frozen tensors that the model's own files leave out. All ranks call."""
    if not _saves_only_adapters(trainer, state.module):
        return set()
    return state.frozen - set(ranks.run_on_rank_0(lambda: _saved_by_peft(state)))


def _saved_by_peft(state: LiveState) -> list[str]:
    """Ask PEFT, on tensors that take no memory. It also saves adapters that are frozen, and resized embeddings."""
    from peft import get_peft_model_state_dict

    blanks = {
        name: torch.zeros((), dtype=info.dtype, device="cpu").expand(info.shape) for name, info in state.tensors.items()
    }
    names = {blank.data_ptr(): name for name, blank in blanks.items()}
    saved = [name for name in state.tensors if name.startswith("prompt_encoder.")]  # PEFT runs these
    with holding(state, blanks.__getitem__) as model, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save itself gives them
        for adapter, config in model.peft_config.items():
            if not config.is_prompt_learning:
                tensors = get_peft_model_state_dict(model, model.state_dict(), adapter).values()
                saved += [names[tensor.data_ptr()] for tensor in tensors if tensor.data_ptr() in names]
    return saved


def write_model(trainer: Any, state: LiveState, names: Container[str], folder: str) -> None:
    """All ranks call, and rank 0 writes."""
    writes = ranks.rank() == 0
    with whole_module(state, names, on_this_rank=writes) as model:
        warn_of_widened(state)
        with ranks.all_or_fail():
            if writes:
                _write(trainer, model, folder)


def _write(trainer: Any, model: Any, folder: str) -> None:
    with ExitStack() as stack:
        stack.enter_context(replacing(trainer, model=model))
        # A model that was sharded as it loaded would gather its tensors again, and wait for the other ranks.
        for config in (vars(layer).get("config") for layer in model.modules()):
            if getattr(config, "distributed_config", None) is not None:
                stack.enter_context(replacing(config, distributed_config=None))
        if is_a(model, "transformers", "PreTrainedModel") or is_a(model, "peft", "PeftModel"):
            trainer._save(folder)
            return
        # safetensors refuses tensors that share memory.
        trainer._save(folder, {name: value.clone() for name, value in model.state_dict().items()})
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(folder)
