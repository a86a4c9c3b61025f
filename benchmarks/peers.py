"""The baseline: Transformers' GPT-2, set up for speed.

It has SDPA, a fused GELU, an aligned vocabulary, fused AdamW, no mask and no key-value cache. It clips, as we do.
In bf16 it runs under autocast, which keeps fp32 masters, with TF32 for what is left in fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.subjects import POSITIONS, VOCABULARY, Setup
from mastercopy.device import allow_tf32, current_device, pinned, to_device

_PADDING = VOCABULARY - 1


def training_step(setup: Setup, kind: str, compiled: bool) -> Callable[[dict[str, Tensor]], None]:
    """Build a model of the Transformers class named `kind`, and return a function that trains it on one batch."""
    import transformers
    from transformers.models.gpt2 import modeling_gpt2

    transformers.logging.set_verbosity_error()
    # Padding is on the right, so no mask is needed. Under `torch.compile` Transformers would build one all the same,
    # and lose FlashAttention.
    modeling_gpt2.create_causal_mask = lambda **_: None
    shape = {"n_layer": setup.layers, "n_embd": setup.width, "n_head": setup.width // 64, "n_positions": POSITIONS}
    shape |= {"vocab_size": VOCABULARY, "pad_token_id": _PADDING}
    config = transformers.GPT2Config(**shape, use_cache=False, attn_implementation="sdpa")
    config.activation_function = "gelu_pytorch_tanh"
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = setup.dropout
    device = current_device()
    is_half = setup.dtype != torch.float32
    allow_tf32(is_half)
    model = getattr(transformers, kind)(config).to(device).train()
    model.loss_type = "ForCausalLM"  # or a warning splits the graph between the logits and the loss
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    run: Any = torch.compile(model, fullgraph=True, dynamic=kind != "GPT2LMHeadModel") if compiled else model

    def step(batch: dict[str, Tensor]) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=is_half):
            loss = run(**{name: to_device(value, device) for name, value in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def padded(texts: Sequence[Tensor]) -> dict[str, Tensor]:
    """Build a classification batch with dummy labels, padded to the length of its longest text."""
    ids = pad_sequence(list(texts), batch_first=True, padding_value=_PADDING)
    return {"input_ids": pinned(ids), "labels": pinned(torch.arange(len(ids)) % 2)}
