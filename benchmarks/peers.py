"""The baselines: Transformers' GPT-2 and Llama, and PEFT, set up for speed.

They use SDPA, fused GELU and AdamW, an aligned vocabulary, and no mask or KV cache. Both sides clip gradients.
In bf16 they run under autocast, which keeps fp32 masters, with TF32 for what is left in fp32.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.subjects import POSITIONS, VOCABULARY, Setup
from mastercopy.runtime.device import allow_tf32, current_device, pinned, to_device
from ops import dispatch
from ops.cpu import onednn

PADDING = VOCABULARY - 1
_left_open = ExitStack()

Step = Callable[[dict[str, Tensor]], None]


def use_our_products() -> None:
    """Send all of this process's fp32 products to the library that mastercopy uses on this processor."""
    dispatch.configure_kernels()
    if dispatch.uses_onednn():
        _left_open.enter_context(onednn.products())


def training_step(setup: Setup, kind: str, compiled: bool) -> Step:
    """Build a model of the Transformers class named `kind`, and return a function that trains it on one batch."""
    import transformers
    from transformers.models.gpt2 import modeling_gpt2

    transformers.logging.set_verbosity_error()
    # Padding is on the right, so no mask is needed. Under `torch.compile` Transformers would build one all the same,
    # and lose FlashAttention.
    modeling_gpt2.create_causal_mask = lambda **_: None
    shape = {"n_layer": setup.layers, "n_embd": setup.width, "n_head": setup.width // 64, "n_positions": POSITIONS}
    shape |= {"vocab_size": VOCABULARY, "pad_token_id": PADDING}
    config = transformers.GPT2Config(**shape, use_cache=False, attn_implementation="sdpa")
    config.activation_function = "gelu_pytorch_tanh"
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = setup.dropout
    model = getattr(transformers, kind)(config).to(current_device()).train()
    model.loss_type = "ForCausalLM"  # without this, a warning splits the graph between the logits and the loss
    run = torch.compile(model, fullgraph=True, dynamic=kind != "GPT2LMHeadModel") if compiled else model
    return _step_of(model, run, setup)


def llama_step(setup: Setup, lora_rank: int, compiled: bool) -> tuple[Step, int]:
    """Load a Llama classifier, with LoRA on all linear layers if `lora_rank`. Return its step function and pad id."""
    import peft
    import transformers
    from transformers.models.llama import modeling_llama

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    modeling_llama.create_causal_mask = lambda **_: None
    dtype = setup.dtype if lora_rank else torch.float32  # frozen weights need no masters
    model = transformers.LlamaForSequenceClassification.from_pretrained(setup.llama, dtype=dtype, use_cache=False)
    padding = model.config.pad_token_id = model.config.vocab_size - 1
    blocks = model.model.layers
    if lora_rank:
        size = {"r": lora_rank, "lora_alpha": 2 * lora_rank}
        settings = peft.LoraConfig(**size, target_modules="all-linear", task_type="SEQ_CLS")
        model = peft.get_peft_model(model, settings)
    model.to(current_device()).train()
    for block in blocks if compiled else ():  # all blocks share one compiled graph
        block.compile(fullgraph=True, dynamic=True)
    return _step_of(model, model, setup), padding


def _step_of(model: nn.Module, run: Any, setup: Setup) -> Step:
    device = current_device()
    is_half = setup.dtype != torch.float32
    allow_tf32(is_half)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(batch: dict[str, Tensor]) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=is_half):
            loss = run(**{name: to_device(value, device) for name, value in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def padded(texts: Sequence[Tensor], padding: int = PADDING) -> dict[str, Tensor]:
    """Build a classification batch with dummy labels, padded to the length of its longest text."""
    ids = pad_sequence(list(texts), batch_first=True, padding_value=padding)
    return {"input_ids": pinned(ids), "labels": pinned(torch.arange(len(ids)) % 2)}
