"""Checks of each fast kernel on this rank's device: its output and every gradient, against a float64 reference."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from commands.selftest import optimizers
from commands.selftest.check import PRECISIONS, Check, Finding, relative_error, require, require_within, skip_reason
from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.runtime import device
from mastercopy.runtime.device import current_device, device_generator
from model import ModelConfig, RunOptions
from model.backbone import LoraConfig
from model.glm.transformer import Block
from model.joined import JoinedLayers
from model.kv_cache import KeyValueCache
from model.tuning.lora import add_to_block
from ops import dispatch, reference
from ops.chunked_loss import LossOptions
from ops.dispatch import apex_kernel
from ops.output_loss import TiedGradient
from ops.packed_attention import SequenceInfo
from training.hardware import missing_compiler

_HIDDEN, _VOCABULARY = 768, 50257
_LOSS_TOKENS, _LOSS_WORDS = 75, 9003  # a vocabulary larger than one Triton tile
_HEADS, _HEAD_SIZES = 4, (64, 128)
_UNEVEN = (201, 5, 130)
_BATCHES = {
    "causal, equal lengths": [SequenceInfo(256)] * 2,
    "causal, uneven": [SequenceInfo(length) for length in _UNEVEN],
    "bidirectional, uneven": [SequenceInfo(length, length) for length in _UNEVEN],
    "GLM's prefix": [SequenceInfo(length, length * 2 // 3) for length in _UNEVEN],
    "shared context": [SequenceInfo(150, 90, (100, 117, 140)), SequenceInfo(77, 0, (60, 70))],
}
# On a GPU, each of these batches takes a different attention dropout kernel.
_DROPOUT_BATCHES = (
    [SequenceInfo(128)],  # PyTorch would choose cuDNN for this shape, as in pretraining
    [SequenceInfo(90, 50), SequenceInfo(38)],
    [SequenceInfo(64, 20, (30, 35, 45, 50, 60))],
)
_DROPOUT = 0.1  # the usual value; a kernel that rounds it to sixteenths fails the check
_NEEDS_AMPERE = "it needs an Ampere GPU or a later one"

Function = Callable[..., Tensor]
Kernel = Callable[[torch.dtype], float]  # tests one kernel, and returns the largest relative error


def checks() -> Iterator[Check]:
    """Yield the check of each kernel, and a skipped one for each fast path that this machine lacks."""
    apex_adam = apex_kernel("FusedAdam")
    apex_norm = apex_kernel("fused_layer_norm_affine")
    triton = ", Triton" if dispatch.triton_row_kernels() else ""
    cases: dict[str, Kernel] = {
        f"linear{', oneDNN' if dispatch.uses_onednn() else ''}": _linear,
        f"layer norm{', Apex' if apex_norm else ''}": _layer_norm,
        "linear with LoRA": _adapted_linear,
        "RMSNorm": _rms_norm,
        f"rotary positions{triton}": _rotation,
        f"SwiGLU{triton}": _swiglu,
        "layers run as one": _joined_layers,
        "embedding": _embedding,
        "GELU": lambda dtype: _compare(dispatch.gelu, reference.gelu, [3 * torch.randn(200, _HIDDEN)], dtype),
        "dropout": _dropout,
        f"cross-entropy{triton}": _cross_entropy,
        f"output loss, summed{triton}": partial(_output_loss, True),
        f"output loss, by token{triton}": partial(_output_loss, False),
        "tied embedding": _tied_table,
        "gradient norms": _gradient_norms,
        **{f"attention: {name}": partial(_attention, sequences) for name, sequences in _BATCHES.items()},
        "attention: dropout": lambda dtype: max(_attention_dropout(each, dtype) for each in _DROPOUT_BATCHES),
        "attention: decoding": _decoding,
    }
    for name, kernel in cases.items():
        yield Check("kernels", name, partial(_in_each_precision, kernel))
    yield from optimizers.checks()
    yield Check("kernels", "--tf32", _tf32, None if device.is_ampere_or_later() else _NEEDS_AMPERE)
    yield Check("kernels", "Triton", _triton, _why_no_triton())
    absent = {
        "bf16": skip_reason("bf16"),
        "FlashAttention": None if device.has_flash_attention() else _NEEDS_AMPERE,
        "Apex": None if apex_adam or apex_norm else "it needs a GPU and NVIDIA's compiled Apex",
    }
    yield from (Check("kernels", name, Finding, reason) for name, reason in absent.items() if reason)


def _why_no_triton() -> str | None:
    if not device.is_ampere_or_later():
        return _NEEDS_AMPERE
    if not find_spec("triton"):
        return "Triton is not installed"
    compiler = missing_compiler()
    return compiler and f"it needs {compiler}"


def _triton() -> Finding:
    """Check that Triton runs. The other checks cannot tell, since they fall back to PyTorch's operators."""
    complaint = "it does not run, for the reason in the warning above. Install Python's headers, or reinstall torch"
    require(dispatch.triton_row_kernels(), complaint)
    for half in HALF_DTYPES:
        problem = dispatch.triton_adam_problem(half, half) or dispatch.triton_adam_problem(half, torch.float32)
        require(not problem, f"its AdamW fails ({problem})")
    return Finding()


def compile_check() -> Check:
    compiler = missing_compiler()
    return Check("kernels", "--compile", _compiled_layer, compiler and f"it needs {compiler}")


def _in_each_precision(kernel: Kernel) -> Finding:
    errors = {name: kernel(dtype) for name, dtype in PRECISIONS.items() if not skip_reason(name)}
    for name, error in errors.items():
        require_within(error, PRECISIONS[name], name)
    return Finding("error " + ", ".join(f"{error:.0e} in {name}" for name, error in errors.items()))


def _compare(kernel: Function, plain: Function, inputs: Sequence[Tensor], dtype: torch.dtype) -> float:
    """Return the largest relative error of the kernel's output and gradients, against `plain` in float64."""
    narrow = [each.to(dtype).to(current_device(), copy=True).requires_grad_() for each in inputs]
    wide = [each.to(dtype).double().requires_grad_() for each in inputs]
    found, wanted = kernel(*narrow), plain(*wide)
    grad = torch.randn(wanted.shape).to(found.dtype)
    found_grads = torch.autograd.grad(found, narrow, grad.to(found.device))
    wanted_grads = torch.autograd.grad(wanted, wide, grad.double())
    return max(relative_error(found, wanted), *map(relative_error, found_grads, wanted_grads))


def _linear(dtype: torch.dtype) -> float:
    """Check the linear kernel on many rows, as in training, and on a few, as in decoding."""
    weight, bias = torch.randn(3 * _HIDDEN, _HIDDEN) / _HIDDEN**0.5, torch.randn(3 * _HIDDEN)
    batches = [torch.randn(count, _HIDDEN) for count in (201, 8)]
    return max(_compare(dispatch.linear, reference.linear, [rows, weight, bias], dtype) for rows in batches)


def _layer_norm(dtype: torch.dtype) -> float:
    def kernel(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.func.functional_call(mpu.LayerNorm(_HIDDEN), {"weight": weight, "bias": bias}, rows)

    inputs = [torch.randn(1000, _HIDDEN) + 1, torch.randn(_HIDDEN), torch.randn(_HIDDEN)]
    return _compare(kernel, reference.layer_norm, inputs, dtype)


def _adapted_linear(dtype: torch.dtype) -> float:
    frozen = [(torch.randn(shape) / _HIDDEN**0.5).to(dtype) for shape in ((200, _HIDDEN), (200,))]

    def plain(rows: Tensor, a: Tensor, b: Tensor) -> Tensor:
        weight, bias = (each.to(rows) for each in frozen)
        return reference.linear(rows, weight, bias) + reference.linear(reference.linear(rows, a), b) / 4

    def kernel(rows: Tensor, a: Tensor, b: Tensor) -> Tensor:
        weight, bias = (each.to(rows) for each in frozen)
        output = dispatch.adapted_linear(rows, weight, bias, a, b, 0.25)
        return plain(rows, a, b) if output is None else output  # a CPU has this kernel only in fp32

    inputs = [torch.randn(201, _HIDDEN), torch.randn(8, _HIDDEN) / _HIDDEN**0.5, torch.randn(200, 8)]
    return _compare(kernel, plain, inputs, dtype)


def _rms_norm(dtype: torch.dtype) -> float:
    """Check RMSNorm on hidden states and on per-head vectors, with values whose squares overflow fp16."""
    kernel, plain = (partial(each.rms_norm, eps=1e-5) for each in (dispatch, reference))
    shapes = (1000, _HIDDEN), (200, _HEADS, 64)
    return max(_compare(kernel, plain, [200 * torch.randn(each) + 99, torch.randn(each[-1])], dtype) for each in shapes)


def _rotation(dtype: torch.dtype) -> float:
    angles = 10 * torch.randn(200, 1, 32)
    cos, sin = angles.cos(), angles.sin()

    def kernel(heads: Tensor) -> Tensor:
        query, key = heads.split([_HEADS, 2], 1)  # columns of one matrix, as a joined product gives them
        return torch.cat(dispatch.rotate(query, key, cos.to(heads.device), sin.to(heads.device)), 1)

    return _compare(kernel, partial(reference.rotate, cos=cos, sin=sin), [torch.randn(200, _HEADS + 2, 64)], dtype)


def _swiglu(dtype: torch.dtype) -> float:
    both = 3 * torch.randn(200, 2 * _HIDDEN)
    apart = _compare(dispatch.swiglu, reference.swiglu, both.chunk(2, 1), dtype)
    return max(apart, _compare(dispatch.swiglu, lambda wide: reference.swiglu(*wide.chunk(2, 1)), [both], dtype))


def _joined_layers(dtype: torch.dtype) -> float:
    """Check three layers as one product against each alone, without LoRA and with it."""
    errors = []
    for lora in (None, LoraConfig(8, 16, ("0", "1", "2"))):
        layers = nn.ModuleList(nn.Linear(_HIDDEN, outputs) for outputs in (128, 64, 64))
        if lora:
            add_to_block(layers, lora, dropout=0)
        for name, parameter in layers.named_parameters():
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5).requires_grad_(not lora or "lora" in name)
        plain = copy.deepcopy(layers.to(dtype)).double()
        joined = JoinedLayers(*layers.to(current_device()))
        joined.join()
        rows, grad = torch.randn(201, _HIDDEN).to(dtype), torch.randn(201, 256).to(dtype)
        found = torch.cat(list(joined.apart(rows.to(current_device()))), 1)
        wanted = torch.cat([layer(rows.double()) for layer in plain], 1)
        found.backward(grad.to(found))
        wanted.backward(grad.double())
        pairs: Any = zip(layers.parameters(), plain.parameters(), strict=True)
        errors += [
            relative_error(found, wanted),
            *(relative_error(one.grad, other.grad) for one, other in pairs if one.requires_grad),
        ]
    return max(errors)


def _embedding(dtype: torch.dtype) -> float:
    ids = torch.randint(10, (4000,))  # each row's gradient is a long sum
    kernel = partial(dispatch.embedding, ids.to(current_device()))
    return _compare(kernel, partial(reference.embedding, ids), [torch.randn(12, _HIDDEN)], dtype)


def _repeatable(draw: Function) -> Function:
    """Wrap `draw` so that each call gets the same random numbers."""
    state = device_generator().get_state()

    def again(*inputs: Tensor) -> Tensor:
        device_generator().set_state(state)
        return draw(*inputs)

    return again


def _dropout(dtype: torch.dtype) -> float:
    kernel = _repeatable(partial(dispatch.dropout, p=0.25))
    kept = kernel(torch.ones(200, _HIDDEN, dtype=dtype, device=current_device())).cpu() != 0
    _require_share(kept, 0.75)
    return _compare(kernel, lambda rows: rows * kept / 0.75, [torch.randn(200, _HIDDEN)], dtype)


def _require_share(kept: Tensor, wanted: float) -> None:
    share = float(kept.float().mean())
    # Allow five standard deviations, plus 1/256 because FlashAttention rounds the dropout probability.
    allowed = 5 * (wanted * (1 - wanted) / kept.numel()) ** 0.5 + 1 / 256
    require(abs(share - wanted) < allowed, f"it keeps {share:.1%} of the values, and should keep {wanted:.1%}")


def _cross_entropy(dtype: torch.dtype) -> float:
    targets = torch.randint(_VOCABULARY, (24,))
    options = LossOptions(_VOCABULARY, smoothing=0.1)
    kernel = partial(dispatch.cross_entropy, targets=targets.to(current_device()), options=options)
    plain = partial(reference.cross_entropy, targets=targets, options=options)
    return _compare(kernel, plain, [3 * torch.randn(len(targets), _VOCABULARY)], dtype)


def _output_loss(summed: bool, dtype: torch.dtype, compiled: bool = False) -> float:
    """Check the output-layer loss over several token chunks, with an unaligned, padded vocabulary."""
    targets = torch.randint(_LOSS_WORDS - 1, (_LOSS_TOKENS,))
    options = LossOptions(_LOSS_WORDS - 1, smoothing=0.1 * summed, summed=summed, compiled=compiled)
    kernel = partial(dispatch.output_loss, targets=targets.to(current_device()), options=options)
    plain = partial(reference.output_loss, targets=targets, options=options)
    return _compare(kernel, plain, [torch.randn(_LOSS_TOKENS, 64), torch.randn(_LOSS_WORDS, 64) / 8], dtype)


def _tied_table(dtype: torch.dtype) -> float:
    """Check an embedding table that is tied to the output layer."""
    ids, targets = torch.randint(10, (2, _LOSS_TOKENS))
    options = LossOptions(100, summed=True)

    def kernel(table: Tensor) -> Tensor:
        tie = TiedGradient()
        hidden = dispatch.embedding(ids.to(table.device), table, tie)
        return dispatch.output_loss(hidden, table, targets.to(table.device), options, tie)

    def plain(table: Tensor) -> Tensor:
        return reference.output_loss(reference.embedding(ids, table), table, targets, options)

    return _compare(kernel, plain, [torch.randn(100, 64) / 8], dtype)


def _gradient_norms(dtype: torch.dtype) -> float:
    grads = [(100 * torch.randn(shape)).to(dtype) for shape in ((300, _HIDDEN), (_HIDDEN,), (1,))]
    found = dispatch.gradient_norms([grad.to(current_device()) for grad in grads], 2)
    return max(relative_error(norm, grad.double().norm()) for norm, grad in zip(found, grads, strict=True))


def _tf32() -> Finding:
    device.allow_tf32(True)
    try:
        error = _linear(torch.float32)
    finally:
        device.allow_tf32(False)
    require_within(error, torch.float16, "TF32")  # TF32 has the same mantissa width as fp16
    return Finding(f"error {error:.0e}")


def _attention(sequences: Sequence[SequenceInfo], dtype: torch.dtype) -> float:
    """Check attention at each head size, with and without grouped key-value heads."""
    errors = []
    tokens = sum(sequence.length for sequence in sequences)
    for size, key_heads in zip(_HEAD_SIZES, (_HEADS, _HEADS // 2), strict=True):
        backends = dispatch.PackedAttention(sequences), reference.ReferenceAttention(sequences)
        kernel, plain = (partial(backend.attend, dropout=0.0, scale=size**-0.5) for backend in backends)
        inputs = [torch.randn(tokens, heads, size) for heads in (_HEADS, key_heads, key_heads)]
        errors.append(_compare(kernel, plain, inputs, dtype))
    return max(errors)


def _attention_dropout(sequences: Sequence[SequenceInfo], dtype: torch.dtype) -> float:
    """Check attention dropout against the kernel's own mask, which is read by passing the identity as the values."""
    size = sum(sequence.length for sequence in sequences)
    kernel = _repeatable(partial(dispatch.PackedAttention(sequences).attend, dropout=_DROPOUT, scale=size**-0.5))
    identity = torch.eye(size)[:, None].repeat(1, _HEADS, 1)
    probe = [each.to(current_device(), dtype).requires_grad_() for each in (0 * identity, 0 * identity, identity)]
    kept = kernel(*probe).cpu() != 0  # [query, head, key]
    is_visible = reference.ReferenceAttention(sequences).attend(0 * identity, 0 * identity, identity, 0.0, 1.0) > 0
    _require_share(kept[is_visible], 1 - _DROPOUT)

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        probabilities = reference.ReferenceAttention(sequences).attend(query, key, identity.double(), 0.0, size**-0.5)
        return torch.einsum("qhk,khd->qhd", probabilities * kept / (1 - _DROPOUT), value)

    return _compare(kernel, plain, list(torch.randn(3, *identity.shape)), dtype)


def _decoding(dtype: torch.dtype) -> float:
    """Check single-token attention over the KV cache, after prompts of equal and of unequal lengths."""
    errors = []
    steps = 4
    for size, lengths in itertools.product(_HEAD_SIZES, [(255, 255), _UNEVEN]):
        scale = size**-0.5
        heads = [_HEADS, *[_HEADS if size == _HEAD_SIZES[0] else _HEADS // 2] * 2]  # of queries, keys and values
        texts = [torch.randn(length + steps, sum(heads), size).to(dtype) for length in lengths]
        by_head = [text.double().transpose(0, 1)[None].split(heads, 1) for text in texts]
        wanted = [reference.attention(q, k, v, None, 0.0, True, scale)[0] for q, k, v in by_head]
        cache: Any = KeyValueCache([SequenceInfo(length) for length in lengths], 1, steps, current_device())
        cache.attend(*torch.cat([text[:-steps] for text in texts]).to(current_device()).split(heads, 1), 0.0, scale)
        for index in range(-steps, 0):
            cache.advance(range(len(texts)))
            newest = torch.stack([text[index] for text in texts]).to(current_device())
            found = cache.attend(*newest.split(heads, 1), 0.0, scale)
            errors.append(relative_error(found, torch.stack([each[:, index] for each in wanted])))
    return max(errors)


def _compiled_layer() -> Finding:
    """Check a compiled block and loss against eager mode. Only one precision is tested, as compiling is slow."""
    mpu.initialize_model_parallel(1)  # the last run may have been tensor parallel
    precision = "fp16" if device.has_gpu() else "fp32"
    config = ModelConfig(1, 128, 2, 256, 1, block_lm=False)
    compiled, plain = Block(config, RunOptions(compiled=True)), Block(config, RunOptions())
    names = [name for name, _ in plain.named_parameters()]

    def through(layer: nn.Module, hidden: Tensor, *weights: Tensor) -> Any:
        arguments = hidden, dispatch.PackedAttention(_BATCHES["causal, uneven"])
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), arguments)

    inputs = [torch.randn(sum(_UNEVEN), 128), *(0.2 * torch.randn_like(weight) for weight in plain.parameters())]
    error = _compare(partial(through, compiled), partial(through, plain), inputs, PRECISIONS[precision])
    error = max(error, _output_loss(True, PRECISIONS[precision], compiled=True))
    require_within(error, PRECISIONS[precision], precision)
    if device.has_gpu():  # on a CPU, the masks are drawn outside the compiled code
        _require_same_masks_when_recomputed(config, PRECISIONS[precision])
    return Finding(f"error {error:.0e} in {precision}")


def _require_same_masks_when_recomputed(config: ModelConfig, dtype: torch.dtype) -> None:
    """Check that a compiled block draws the same dropout masks in its grad and no-grad graphs."""
    block = Block(config, RunOptions(hidden_dropout=0.5, compiled=True)).to(current_device(), dtype)
    nn.init.ones_(block.get_parameter("attention.dense.bias"))
    nn.init.constant_(block.get_parameter("mlp.dense_4h_to_h.bias"), 2)  # other terms are 0, so the masks show
    run = _repeatable(partial(block, backend=dispatch.PackedAttention(_BATCHES["causal, uneven"])))
    hidden = torch.zeros(sum(_UNEVEN), config.hidden_size, dtype=dtype, device=current_device())
    with torch.no_grad():
        first = run(hidden)
    _require_share(first.cpu() != 0, 0.75)
    require(torch.equal(first, run(hidden.requires_grad_())), "a recomputed layer draws other dropout masks")
