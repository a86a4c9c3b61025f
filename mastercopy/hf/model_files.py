"""Choosing the tensors that `save_model` needs, and having Transformers or PEFT write them from whole fp32 copies."""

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
    # Custom saving code may need the base too, for example to merge the adapter into it.
    methods = (type(model).save_pretrained, type(trainer)._save)
    return all(method.__module__.startswith(("peft.", "transformers.")) for method in methods)


def frozen_base(trainer: Any, state: LiveState) -> set[str]:
    """Return the frozen tensors that an adapter's files leave out: none for other models. All ranks must call this."""
    if not _saves_only_adapters(trainer, state.module):
        return set()
    return state.frozen - set(ranks.run_on_rank_0(lambda: _saved_by_peft(state)))


def _saved_by_peft(state: LiveState) -> list[str]:
    """Return the names of the tensors that PEFT would save, by asking it with stand-ins that take no memory.

    Besides trained tensors, it saves frozen adapters and resized embeddings.
    """
    from peft import get_peft_model_state_dict

    infos = state.tensors.items()
    blanks = {name: torch.zeros((), dtype=dtype, device="cpu").expand(shape) for name, (shape, dtype) in infos}
    names = {blank.data_ptr(): name for name, blank in blanks.items()}
    saved = [name for name in state.tensors if name.startswith("prompt_encoder.")]  # PEFT runs these
    with holding(state, blanks.__getitem__) as model, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save itself will issue the same warnings
        for adapter, config in model.peft_config.items():
            if not config.is_prompt_learning:
                tensors = get_peft_model_state_dict(model, model.state_dict(), adapter).values()
                saved += [names[tensor.data_ptr()] for tensor in tensors if tensor.data_ptr() in names]
    return saved


def write_model(trainer: Any, state: LiveState, names: Container[str], folder: str) -> None:
    """Gather the tensors `names` in fp32, and write the model's own files on rank 0. Every rank must call this."""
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
        for layer in model.modules():
            config = vars(layer).get("config")
            if getattr(config, "distributed_config", None) is not None:
                stack.enter_context(replacing(config, distributed_config=None))
        if is_a(model, "transformers", "PreTrainedModel") or is_a(model, "peft", "PeftModel"):
            trainer._save(folder)
            return
        # safetensors refuses tensors that share memory.
        trainer._save(folder, {name: value.clone() for name, value in model.state_dict().items()})
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(folder)
