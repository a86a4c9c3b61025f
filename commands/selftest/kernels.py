"""Each fast kernel against its reference, on this rank's device: the output and every gradient."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from arguments import Settings
from commands.selftest import references
from commands.selftest.check import PRECISIONS, Check, Finding, require, why_not_in
from data_utils.batching import SequenceInfo
from fp16 import arithmetic
from fp16.apex import apex_adam, apex_layer_norm
from fp16.dropout import dropout
from mastercopy.device import current_device, device_generator, has_flash_attention, has_gpu
from model import ModelConfig, RunOptions
from model.cache import KeyValueCache
from model.transformer import Layer
from model.visibility import visibility_of
from mpu.cross_entropy import smoothed_cross_entropy
from train_utils import get_optimizer
from training.hardware import missing_compiler

# Relative errors: for the half precisions, a few roundings.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_HIDDEN, _VOCABULARY, _HEADS, _HEAD_SIZES = 768, 50257, 4, (64, 128)
_UNEVEN = (201, 5, 130)
_BATCHES = {
    "causal, equal lengths": [SequenceInfo(256)] * 2,
    "causal, uneven": [SequenceInfo(length) for length in _UNEVEN],
    "bidirectional, uneven": [SequenceInfo(length, length) for length in _UNEVEN],
    "GLM's prefix": [SequenceInfo(length, length * 2 // 3) for length in _UNEVEN],
    "shared context": [SequenceInfo(150, 90, (100, 117, 140)), SequenceInfo(77, 0, (60, 70))],
}

Kernel = Callable[[torch.dtype], float]  # gives its largest relative error


def checks() -> Iterator[Check]:
    kernels: dict[str, Kernel] = {
        "linear": _linear,
        f"layer norm{', Apex' if apex_layer_norm() else ''}": _layer_norm,
        "embedding": _embedding,
        "dropout": _dropout,
        "cross-entropy": _cross_entropy,
        **{f"attention: {name}": partial(_attention, sequences) for name, sequences in _BATCHES.items()},
        "attention: dropout": _attention_dropout,
        "attention: decoding": _decoding,
    }
    for name, kernel in kernels.items():
        yield Check("kernels", name, partial(_in_each_precision, kernel))
    yield Check("kernels", f"fused Adam{', Apex' if apex_adam() else ''}", _adam)
    absent = {
        "bf16": why_not_in("bf16"),
        "FlashAttention": None if has_flash_attention() else "it needs an Ampere GPU or a later one",
        "Apex": None if apex_adam() or apex_layer_norm() else "it needs a GPU and NVIDIA's compiled Apex",
    }
    yield from (Check("kernels", name, Finding, reason) for name, reason in absent.items() if reason)


def compile_check() -> Check:
    compiler = missing_compiler()
    return Check("kernels", "--compile", _compiled_layer, compiler and f"it needs {compiler}")


def _in_each_precision(kernel: Kernel) -> Finding:
    errors = {name: kernel(dtype) for name, dtype in PRECISIONS.items() if not why_not_in(name)}
    for name, error in errors.items():
        _require_within(error, PRECISIONS[name], name)
    return Finding("error " + ", ".join(f"{error:.0e} in {name}" for name, error in errors.items()))


def _require_within(error: float, dtype: torch.dtype, precision: str) -> None:
    limit = _TOLERANCES[dtype]
    require(error <= limit, f"in {precision} it is {error:.1e} off its reference, and {limit:.0e} is allowed")


def _error(found: Tensor, wanted: Tensor) -> float:
    """Relative, over all values and in the worst one. A NaN counts as infinite."""
    wanted = wanted.detach()
    difference = (found.detach().cpu().double() - wanted).nan_to_num(torch.inf)
    return max(float(difference.norm() / wanted.norm()), float(difference.abs().max() / wanted.abs().max()) / 2)


def _compare(
    kernel: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: Sequence[Tensor], dtype: torch.dtype
) -> float:
    narrow = [each.to(dtype).to(current_device(), copy=True).requires_grad_() for each in inputs]
    wide = [each.to(dtype).double().requires_grad_() for each in inputs]
    found, wanted = kernel(*narrow), reference(*wide)
    errors = [_error(found, wanted)]
    grad = torch.randn(wanted.shape).to(found.dtype)
    found_grads = torch.autograd.grad(found, narrow, grad.to(found.device))
    wanted_grads = torch.autograd.grad(wanted, wide, grad.double())
    return max(*errors, *map(_error, found_grads, wanted_grads))


def _linear(dtype: torch.dtype) -> float:
    """Many rows as in training, and a few as in decoding."""
    weight, bias = torch.randn(3 * _HIDDEN, _HIDDEN) / _HIDDEN**0.5, torch.randn(3 * _HIDDEN)
    batches = [torch.randn(count, _HIDDEN) for count in (201, 8)]
    return max(_compare(arithmetic.linear, references.linear, [rows, weight, bias], dtype) for rows in batches)


def _layer_norm(dtype: torch.dtype) -> float:
    def kernel(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.func.functional_call(mpu.LayerNorm(_HIDDEN), {"weight": weight, "bias": bias}, rows)

    inputs = [torch.randn(1000, _HIDDEN) + 1, torch.randn(_HIDDEN), torch.randn(_HIDDEN)]
    return _compare(kernel, references.layer_norm, inputs, dtype)


def _embedding(dtype: torch.dtype) -> float:
    ids = torch.randint(10, (4000,))  # each row's gradient is a long sum
    kernel = partial(arithmetic.embedding, ids.to(current_device()))
    return _compare(kernel, lambda table: table[ids], [torch.randn(12, _HIDDEN)], dtype)


def _repeatable(draw: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`draw`, with the same random numbers at each call."""
    state = device_generator().get_state()

    def again(values: Tensor) -> Tensor:
        device_generator().set_state(state)
        return draw(values)

    return again


def _dropout(dtype: torch.dtype) -> float:
    kernel = _repeatable(partial(dropout, p=0.25))
    kept = kernel(torch.ones(200, _HIDDEN, dtype=dtype, device=current_device())).cpu() != 0
    _require_share(kept, 0.75)
    return _compare(kernel, lambda rows: rows * kept / 0.75, [torch.randn(200, _HIDDEN)], dtype)


def _require_share(kept: Tensor, wanted: float) -> None:
    share = float(kept.float().mean())
    require(abs(share - wanted) < 0.03, f"it keeps {share:.0%} of the values, and should keep {wanted:.0%}")


def _cross_entropy(dtype: torch.dtype) -> float:
    targets = torch.randint(_VOCABULARY, (24,))

    def kernel(logits: Tensor) -> Tensor:
        return smoothed_cross_entropy(logits.clone(), targets.to(logits.device), 0.1, _VOCABULARY)

    reference = partial(references.cross_entropy, targets=targets, smoothing=0.1)
    return _compare(kernel, reference, [3 * torch.randn(len(targets), _VOCABULARY)], dtype)


def _attention(sequences: Sequence[SequenceInfo], dtype: torch.dtype) -> float:
    errors, tokens = [], sum(extent.length for extent in sequences)
    for size in _HEAD_SIZES:
        kernel = partial(visibility_of(sequences, current_device()).attend, dropout=0.0, scale=size**-0.5)
        reference = partial(references.attention, sequences=sequences, scale=size**-0.5)
        errors.append(_compare(kernel, reference, [torch.randn(tokens, 3, _HEADS, size)], dtype))
    return max(errors)


def _attention_dropout(dtype: torch.dtype) -> float:
    """Where the values are the identity matrix, the output shows which probabilities were kept."""
    errors = []
    for size in _HEAD_SIZES:
        sequences = [SequenceInfo(size)]
        kernel = _repeatable(partial(visibility_of(sequences, current_device()).attend, dropout=0.25, scale=size**-0.5))
        probe = torch.zeros(size, 3, _HEADS, size)
        probe[:, 2] = torch.eye(size)[:, None]
        kept = kernel(probe.to(current_device(), dtype).requires_grad_()).cpu().transpose(0, 1) != 0
        _require_share(kept[:, torch.ones(size, size, dtype=torch.bool).tril()], 0.75)
        reference = partial(references.attention, sequences=sequences, scale=size**-0.5, kept=kept / 0.75)
        errors.append(_compare(kernel, reference, [torch.randn(probe.shape)], dtype))
    return max(errors)


def _decoding(dtype: torch.dtype) -> float:
    """One query for each row against the cache: after prompts of one length, and of several."""
    errors, steps = [], 4
    for size, lengths in itertools.product(_HEAD_SIZES, [(255, 255), _UNEVEN]):
        texts = [torch.randn(length + steps, 3, _HEADS, size).to(dtype) for length in lengths]
        wanted = [references.attention(text.double(), [SequenceInfo(len(text))], size**-0.5) for text in texts]
        cache = KeyValueCache([SequenceInfo(length) for length in lengths], 1, steps, current_device())
        cache.attend(torch.cat([text[:-steps] for text in texts]).to(current_device()), 0.0, size**-0.5)
        for place in range(-steps, 0):
            cache.advance(range(len(texts)))
            found = cache.attend(torch.stack([text[place] for text in texts]).to(current_device()), 0.0, size**-0.5)
            errors.append(_error(found, torch.stack([each[place] for each in wanted])))
    return max(errors)


def _adam() -> Finding:
    start, *grads = torch.randn(4, 300, _HIDDEN)
    weight = nn.Parameter(start.to(current_device(), copy=True))
    optimizer = get_optimizer([{"params": [weight]}], Settings(lr=0.1, weight_decay=0.1))
    for grad in grads:
        optimizer.zero_grad()
        optimizer.backward((weight * grad.to(weight.device)).sum())
        optimizer.step()
    wanted = references.adamw(start.double(), [grad.double() for grad in grads], lr=0.1, decay=0.1)
    error = _error(weight.cpu() - start, wanted - start)
    _require_within(error, torch.float32, "fp32")
    return Finding(f"error {error:.0e} in fp32")


def _compiled_layer() -> Finding:
    """In one precision, as each takes its own compilation."""
    mpu.initialize_model_parallel(1)  # the last run may have been tensor parallel
    precision = "fp16" if has_gpu() else "fp32"
    config, sequences = ModelConfig(1, 128, 2, 256, 1, block_lm=False), _BATCHES["causal, uneven"]
    compiled, plain = Layer(config, RunOptions(compiled=True)), Layer(config, RunOptions())
    names = [name for name, _ in plain.named_parameters()]

    def through(layer: nn.Module, hidden: Tensor, *weights: Tensor) -> Any:
        arguments = hidden, visibility_of(sequences, hidden.device)
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), arguments)

    inputs = [torch.randn(sum(_UNEVEN), 128), *(0.2 * torch.randn_like(weight) for weight in plain.parameters())]
    error = _compare(partial(through, compiled), partial(through, plain), inputs, PRECISIONS[precision])
    _require_within(error, PRECISIONS[precision], precision)
    return Finding(f"error {error:.0e} in {precision}")
