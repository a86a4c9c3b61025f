"""The baseline: Transformers' GPT-2, trained with SDPA, fused AdamW, gradient clipping and no key-value cache."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.subjects import POSITIONS, VOCABULARY, Setup
from mastercopy.device import current_device

_PADDING = VOCABULARY - 1


class Way(Enum):
    STOCK = auto()  # GPT-2's own configuration
    FUSED_GELU = auto()  # the same GELU in one kernel, as in our model
    COMPILED = auto()


def training_step(setup: Setup, kind: str, way: Way) -> Callable[[dict[str, Tensor]], None]:
    """Build a model of the Transformers class named `kind`, and return a function that trains it on one batch."""
    import transformers

    transformers.logging.set_verbosity_error()
    shape = {"n_layer": setup.layers, "n_embd": setup.width, "n_head": setup.width // 64, "n_positions": POSITIONS}
    shape |= {"vocab_size": VOCABULARY, "pad_token_id": _PADDING}
    config = transformers.GPT2Config(**shape, use_cache=False, attn_implementation="sdpa")
    if way is not Way.STOCK:
        config.activation_function = "gelu_pytorch_tanh"
    model = getattr(transformers, kind)(config).to(current_device()).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    run: Any = torch.compile(model, dynamic=kind != "GPT2LMHeadModel") if way is Way.COMPILED else model

    def step(batch: dict[str, Tensor]) -> None:
        run(**{name: value.to(current_device()) for name, value in batch.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def padded(texts: Sequence[Tensor]) -> dict[str, Tensor]:
    """Build a classification batch with dummy labels, padded to the length of its longest text."""
    ids = pad_sequence(list(texts), batch_first=True, padding_value=_PADDING)
    return {"input_ids": ids, "attention_mask": (ids != _PADDING).long(), "labels": torch.arange(len(ids)) % 2}
