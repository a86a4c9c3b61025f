"""Transformers' GPT-2 as a competent user trains it: SDPA, fused AdamW, clipping, and no cache."""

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
    FUSED_GELU = auto()  # the same function in one kernel, as we call it
    COMPILED = auto()


def training_step(setup: Setup, kind: str, way: Way) -> Callable[[dict[str, Tensor]], None]:
    import transformers

    transformers.logging.set_verbosity_error()
    shape = {"n_layer": setup.layers, "n_embd": setup.width, "n_head": setup.width // 64, "n_positions": POSITIONS}
    config = transformers.GPT2Config(
        **shape, vocab_size=VOCABULARY, pad_token_id=_PADDING, use_cache=False, attn_implementation="sdpa"
    )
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
    """To the longest text of the batch."""
    ids = pad_sequence(list(texts), batch_first=True, padding_value=_PADDING)
    return {"input_ids": ids, "attention_mask": (ids != _PADDING).long(), "labels": torch.arange(len(ids)) % 2}
