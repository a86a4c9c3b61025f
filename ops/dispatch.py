"""Choosing each operation's kernel for the device. No other module makes this choice.

A choice depends only on the hardware and the tensors, never on a timing, so that runs are reproducible.
"""

import importlib
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mastercopy.checkpoint.precision import HALF_DTYPES
from mastercopy.live.zero import is_partitioned
from mastercopy.runtime import device, ranks
from ops import fused, packed_attention, reference, widened
from ops.chunked_loss import ChunkedCrossEntropy, LossOptions, RowKernels, compiled_row_kernels, plain_row_kernels
from ops.cpu import elementwise, onednn
from ops.cpu.attention import QUERY_CHUNK, TiledAttention, cpu_attention, needs_gradient
from ops.cpu.grouped_attention import LONGEST_GROUPED, GroupedAttention
from ops.cpu.onednn import Products
from ops.output_loss import LossPlan, SummedLoss, TiedEmbedding, TiedGradient, TokenLosses
from ops.packed_attention import AttentionBackend, SequenceInfo, repeat_heads
from ops.varlen_attention import VarlenAttention

_MATRIX_UNITS = {torch.float16: ("amx_fp16",), torch.bfloat16: ("avx512_bf16", "amx_bf16")}
_CPU_FEATURES: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
_HAS_ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
# With AVX-512, oneDNN beats MKL in all large fp32 products on an AMD, and on an Intel only in decoding's few rows.
# On an AMD without AVX-512 it makes a step slower. Only AMD's processors have SSE4a.
_ONEDNN_DECODES = _HAS_ONEDNN and bool(_CPU_FEATURES.get("avx512_f"))
_ONEDNN_TRAINS = _ONEDNN_DECODES and bool(_CPU_FEATURES.get("sse4a")) and not _CPU_FEATURES.get("amx_tile")
_FEWEST_ONEDNN_ROWS, _MOST_DECODED_ROWS = 4, 12
_SMALLEST_ONEDNN_WEIGHT = 1 << 14  # a smaller one does not repay the building of a kernel
_CPU_VECTOR_VALUES = 16
_CUDNN_LENGTH_STEP = 128
_VOCABULARY_ALIGNMENT = 64  # cuBLAS's fastest kernels need each row of logits aligned to this
_CPU_CHUNK_LOGITS = 1 << 25
_GPU_CHUNK_LOGITS = 1 << 28

_use_reference = False
_allow_apex = True
_use_onednn = False
_PLACES = {  # maps each Apex kernel to its module and the compiled extension that it needs
    "FusedAdam": ("apex.optimizers", "amp_C"),
    "fused_layer_norm_affine": ("apex.normalization.fused_layer_norm", "fused_layer_norm_cuda"),
}


def configure_kernels(use_reference: bool = False, allow_apex: bool = True) -> None:
    """Set this process's kernel choice: `use_reference` forces the reference kernels; `allow_apex` permits Apex."""
    global _use_reference, _allow_apex, _use_onednn
    _use_reference = use_reference
    _allow_apex = allow_apex and not use_reference
    _use_onednn = _ONEDNN_TRAINS and not (use_reference or device.has_gpu()) and _onednn_keeps_fp32()


@cache
def _onednn_keeps_fp32() -> bool:
    if not (is_exact := onednn.keeps_fp32()):
        ranks.log("Notice: oneDNN rounds fp32 products on this processor, so the slower MKL computes them.")
    return is_exact


def uses_onednn() -> bool:
    return _use_onednn


def _takes_onednn(weight: Tensor) -> bool:
    return _use_onednn and weight.is_cpu and weight.numel() >= _SMALLEST_ONEDNN_WEIGHT


def products_with(weight: Tensor) -> Products:
    """Return the context in which fp32 products with this weight go to the faster library."""
    return onednn.products if _takes_onednn(weight) else nullcontext


def apex_kernel(name: str) -> Any:
    return import_apex(name) if _allow_apex and device.has_gpu() else None


def adam_kernel(parameters: Sequence[Tensor], ignores_sharding: bool = False) -> dict[str, Any]:
    """Return a group's settings for AdamW's fastest kernel, or for the fastest that gives a shard the whole's bits."""
    # A CPU's fused kernel rounds the values after a tensor's last whole vector otherwise. FSDP shards by rows.
    has_remainders = any(each.is_cpu and each.shape[1:].numel() % _CPU_VECTOR_VALUES for each in parameters)
    is_plain = _use_reference or (ignores_sharding and has_remainders)
    return {"fused": not is_plain, "foreach": False}


def rough_dtype() -> torch.dtype:
    """Return the dtype of the fastest products that have fp32's range, for work that needs little precision."""
    has_units = device.supports_bf16() if device.has_gpu() else cpu_multiplies_in(torch.bfloat16)
    return torch.bfloat16 if has_units and not _use_reference else torch.float32


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in the dtype of `input`, even if the weight has another dtype."""
    if _use_reference:
        return reference.linear(input, weight, bias)
    # F.linear would keep a ZeRO-3-gathered or cast copy of the weight alive until the backward pass.
    is_used_as_stored = weight.dtype == input.dtype and not is_partitioned(weight)
    if is_used_as_stored and (not input.is_cpu or _is_plain_product(input, weight)):
        return F.linear(input, weight, bias)
    if input.dim() != 2:
        return linear(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], len(weight))
    dtype = torch.float32 if input.is_cpu and not cpu_multiplies_in(input.dtype) else input.dtype
    matmul: Any = F.linear
    if input.is_cpu and dtype == torch.float32 and not torch.compiler.is_compiling():
        matmul = _onednn_matmul if _takes_onednn(weight) else _cpu_matmul
    elif dtype == torch.float32 and _takes_onednn(weight):
        matmul = onednn.linear_in_graph
    return widened.Linear.apply(input, weight, bias, matmul, dtype)


def _is_plain_product(input: Tensor, weight: Tensor) -> bool:
    """Return whether plain `F.linear` is as fast on this CPU as `_cpu_matmul`, which has more call overhead.

    In training the answer must not depend on the batch: the two functions deliver the weight's and
    the bias's gradients in different orders, and ZeRO sums the ranks' gradients as they arrive.
    """
    if input.dtype != torch.float32 or _takes_onednn(weight):
        return False
    if torch.compiler.is_compiling():
        return True
    return not _is_narrow(*weight.shape) and (torch.is_grad_enabled() or len(input) > _MOST_DECODED_ROWS)


def _is_narrow(rows: int, columns: int) -> bool:
    return 16 * columns <= rows


def adapted_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor | None:
    """Compute a frozen linear layer and its LoRA update in one fused operation. Return None if it does not apply."""
    if _use_reference or torch.compiler.is_compiling() or rows.dim() != 2:
        return None
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    has_one_dtype = rows.dtype == weight.dtype == a.dtype == b.dtype
    if not (is_frozen and has_one_dtype) or (rows.is_cpu and rows.dtype != torch.float32):
        return None
    return fused.AdaptedLinear.apply(rows, weight, bias, a, b, scale, rows.is_cpu, products_with(weight))


def cpu_multiplies_in(dtype: torch.dtype) -> bool:
    """Return whether this processor has matrix units for `dtype`."""
    return dtype not in HALF_DTYPES or (_HAS_ONEDNN and any(_CPU_FEATURES.get(unit) for unit in _MATRIX_UNITS[dtype]))


def _cpu_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in fp32."""
    is_decoding = _FEWEST_ONEDNN_ROWS <= len(left) <= _MOST_DECODED_ROWS and right.numel() >= 1 << 19
    if _ONEDNN_DECODES and is_decoding and left.is_contiguous() and right.is_contiguous():
        return onednn.linear(left, right, bias)
    if bias is None and not left.is_contiguous() and _is_narrow(len(left), len(right)):
        return F.linear(right, left).T.contiguous()  # 4 times as fast for the gradient of LoRA's B
    return F.linear(left, right, bias)


def _onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    has_rows = len(left) >= _FEWEST_ONEDNN_ROWS and left.numel()
    return onednn.linear(left, right, bias) if has_rows else F.linear(left, right, bias)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    may_use_apex: bool = False,
) -> Tensor:
    """Compute `F.layer_norm` in the dtype of `input`, even if the weight has another dtype."""
    if weight is not None and bias is not None:
        if _use_reference:
            return reference.layer_norm(input, weight, bias, eps)
        if input.is_cpu and input.dtype in HALF_DTYPES:
            return widened.LayerNorm.apply(input, weight, bias, eps)
        is_eager_gpu = not (input.is_cpu or torch.compiler.is_compiling())
        apex = may_use_apex and is_eager_gpu and apex_kernel("fused_layer_norm_affine")
        if apex and weight.dtype == input.dtype:
            return apex(input, weight, bias, normalized_shape, eps)
    weight, bias = (widened.cast(each, input.dtype) for each in (weight, bias))
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute RMSNorm over the last dimension in the dtype of `input`, even if the weight has another dtype."""
    if _use_reference:
        return reference.rms_norm(input, weight, eps)
    if input.is_cpu and not torch.compiler.is_compiling():
        return fused.RMSNorm.apply(input, weight, eps)
    return F.rms_norm(input, input.shape[-1:], weight.to(input.dtype), eps)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate [tokens, heads, head_dim] by the angles whose fp32 cosines and sines are [tokens, 1, head_dim / 2]."""
    if _use_reference:
        return reference.rotate(query, cos, sin), reference.rotate(key, cos, sin)
    return fused.Rotation.apply(_layer_kernels(query), query, key, cos, sin)


def swiglu(*parts: Tensor) -> Tensor:
    """Compute `silu(gate) * up` of [tokens, size], from the two or from one tensor that has them side by side."""
    if parts[0].dtype != parts[-1].dtype:
        parts = tuple(each.float() for each in parts)
    if _use_reference or torch.compiler.is_compiling():  # the compiler fuses the plain form
        return reference.swiglu(*fused.gate_and_up(parts))
    return fused.SwiGLU.apply(_layer_kernels(parts[0]), *(each.contiguous() for each in parts))


def _layer_kernels(rows: Tensor) -> fused.LayerKernels:
    if rows.is_cpu or not triton_row_kernels():
        return fused.PLAIN_KERNELS
    from ops import triton_layers

    return triton_layers.LAYER_KERNELS


def embedding(ids: Tensor, weight: Tensor, tie: TiedGradient | None = None) -> Tensor:
    """Look up embeddings. If the output layer is tied to `weight`, pass the same `tie` to `output_loss`."""
    if _use_reference:
        return reference.embedding(ids, weight)
    if tie is not None and needs_gradient(weight):
        return TiedEmbedding.apply(ids, weight, tie)
    if weight.is_cpu and weight.dtype in HALF_DTYPES:
        return widened.Embedding.apply(ids, weight)
    return F.embedding(ids, weight)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply dropout. On a CPU the mask comes from NumPy; GPUs and `--reference-kernels` use `F.dropout`."""
    if _use_reference or not (input.is_cpu and training and 0 < p < 1) or inplace:
        return F.dropout(input, p, training, inplace)
    return elementwise.dropout(input, p)


def gelu(input: Tensor) -> Tensor:
    if _use_reference:
        return reference.gelu(input)
    if input.is_cpu and torch.compiler.is_compiling():
        return elementwise.gelu_by_sigmoid(input)
    return F.gelu(input, approximate="tanh")


def cross_entropy(logits: Tensor, targets: Tensor, options: LossOptions) -> Tensor:
    """Return each token's fp32 loss, from logits of [tokens, this rank's slice of the vocabulary]."""
    if _use_reference:
        return reference.cross_entropy(logits, targets, options)
    return ChunkedCrossEntropy.apply(logits.contiguous(), targets, options, _row_kernels(logits, options))


def output_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, options: LossOptions, tie: TiedGradient | None = None
) -> Tensor:
    """Return the fp32 cross-entropy of the logits `hidden @ weight.T`, per token or summed (`options.summed`)."""
    if _use_reference:
        return reference.output_loss(hidden, weight, targets, options)
    plan = LossPlan(options, tie, _row_kernels(hidden, options), _CPU_CHUNK_LOGITS, products=products_with(weight))
    if not hidden.is_cpu:
        plan = plan._replace(chunk_logits=_GPU_CHUNK_LOGITS, dtype=hidden.dtype, alignment=_VOCABULARY_ALIGNMENT)
    elif hidden.dtype == torch.bfloat16 and cpu_multiplies_in(hidden.dtype):  # fp16 could overflow
        plan = plan._replace(dtype=hidden.dtype, rounds_products=True, products=nullcontext)
    if options.summed and torch.is_grad_enabled():
        return SummedLoss.apply(hidden, weight, targets, plan)
    losses = TokenLosses.apply(hidden, weight, targets, plan)
    return losses.sum() if options.summed else losses


def _row_kernels(rows: Tensor, options: LossOptions) -> RowKernels:
    if not rows.is_cpu and (kernels := triton_row_kernels()):
        return kernels
    if options.compiled:
        return compiled_row_kernels()
    # The fp32 working copy should fit a CPU's cache. On a GPU it only needs to be bounded.
    return plain_row_kernels(1 << 19 if rows.is_cpu else 1 << 26)


@cache
def triton_row_kernels() -> RowKernels | None:
    """Return the Triton kernels, or None if they cannot run. Triton needs gcc and Python's headers."""
    if not device.is_ampere_or_later():
        return None
    try:
        from ops import triton_loss

        triton_loss.try_out(device.current_device())
    except Exception as error:  # Triton has no specific exception for a missing compiler or driver
        remedy = "Install gcc and Python's headers"
        ranks.warn(f"Triton does not run ({_in_short(error)}), so training is slower. {remedy}.")
        return None
    return triton_loss.ROW_KERNELS


def one_pass_adam(weight_dtype: torch.dtype, gradient_dtype: torch.dtype) -> ModuleType | None:
    """Return `ops.triton_adam` if it is to update such weights. Every rank must call this.

    The kernel writes the master copy through bare addresses, so it must first prove itself on each rank's GPU.
    The ranks choose together, as with different kernels their masters would drift apart.
    """
    if _use_reference or weight_dtype not in HALF_DTYPES or not device.has_gpu():
        return None
    problem = triton_adam_problem(weight_dtype, gradient_dtype)
    if problems := ranks.union([f"rank {ranks.rank()} ({problem})"] if problem else []):
        if triton_row_kernels():  # otherwise the GPU is too old, or a warning has been given
            ranks.warn(f"Triton's AdamW fails on {problems[0]}, so PyTorch's slower one runs.")
        return None
    from ops import triton_adam

    return triton_adam


@cache
def triton_adam_problem(weight_dtype: torch.dtype, gradient_dtype: torch.dtype) -> str | None:
    """Try the kernel on this rank. Return why it cannot be used, or None."""
    if not triton_row_kernels():
        return "Triton does not run there"
    try:
        from ops import triton_adam

        triton_adam.try_out(device.current_device(), weight_dtype, gradient_dtype)
    except Exception as error:
        return _in_short(error)
    return None


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def gradient_norms(grads: list[Tensor], norm_type: float) -> Sequence[Tensor]:
    if _use_reference:
        return [reference.norm(grad, norm_type) for grad in grads]
    if norm_type == 2 and all(grad.is_cpu and grad.dtype != torch.float64 for grad in grads):
        return [elementwise.norm(grad) for grad in grads]
    norms: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(grad.dtype for grad in grads):  # a GPU takes one dtype in a launch
        alike = {index: grad for index, grad in enumerate(grads) if grad.dtype == dtype}
        norms |= zip(alike, torch._foreach_norm(list(alike.values()), norm_type, dtype=torch.float32), strict=True)
    return [norms[index] for index in range(len(grads))]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention` over [batch, heads, length, head_dim]. The mask gets no gradient.

    Keys and values may have fewer heads than queries.
    """
    if _use_reference:
        return reference.attention(query, key, value, attn_mask, dropout_p, is_causal, scale or query.shape[-1] ** -0.5)
    if query.is_cpu and query.dtype not in HALF_DTYPES and not dropout_p:  # supports grouped-query attention
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=True
        )
    is_grouped = key.shape[1] < query.shape[1]
    if is_grouped and not (_suits_flash(query) and attn_mask is None):  # other fused kernels take no grouped heads
        key, value = (repeat_heads(each, query.shape[1]) for each in (key, value))
        is_grouped = False
    if query.is_cpu:
        return cpu_attention(query, key, value, attn_mask, dropout_p, is_causal, scale or query.shape[-1] ** -0.5)
    with cudnn_where_it_suits(query, key, dropout_p, is_causal):
        settings = attn_mask, dropout_p, is_causal
        return F.scaled_dot_product_attention(query, key, value, *settings, scale=scale, enable_gqa=is_grouped)


def _suits_flash(query: Tensor) -> bool:
    has_form = query.dtype in HALF_DTYPES and query.shape[-1] in range(8, 129, 8)
    return has_form and not query.is_cpu and device.has_flash_attention()


def cudnn_where_it_suits(query: Tensor, key: Tensor, dropout_p: float, is_causal: bool) -> AbstractContextManager[None]:
    """Return a context that disables cuDNN attention unless cuDNN suits this batch.

    cuDNN builds a plan for each new shape, which takes up to a second, and on Blackwell it gives wrong results
    for a single query (pytorch#193893). It also rounds the dropout probability to sixteenths (pytorch#174245).
    cuDNN is the fastest backend for causal batches of a few recurring lengths.
    """
    length = query.shape[-2]
    suits_cudnn = is_causal and not dropout_p and length == key.shape[-2] and length % _CUDNN_LENGTH_STEP == 0
    return nullcontext() if query.is_cpu or suits_cudnn else device.without_cudnn_attention()


class PackedAttention:
    """Attention over a packed batch. Dispatches each call to the fastest backend that supports it."""

    def __init__(self, sequences: Sequence[SequenceInfo]) -> None:
        self._sequences = sequences
        self._is_training = torch.is_grad_enabled()  # read now: checkpointed layers later run under no_grad
        self._backends: dict[tuple[Any, ...], AttentionBackend] = {}  # cached, and reused by every layer

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float) -> Tensor:
        case = query.dtype, query.shape[1:], key.shape[1], dropout
        if case not in self._backends:
            self._backends[case] = self._choose(query, key, dropout)
        return self._backends[case].attend(query, key, value, dropout, scale)

    def _choose(self, query: Tensor, key: Tensor, dropout: float) -> AttentionBackend:
        sequences = self._sequences
        if _use_reference:
            return reference.ReferenceAttention(sequences)
        heads, key_heads = query.shape[1], key.shape[1]
        are_short = all(each.length <= LONGEST_GROUPED for each in sequences)
        if query.is_cpu and heads > key_heads and are_short and not dropout and self._is_training:
            return GroupedAttention(sequences, heads, key_heads, onednn.products if _use_onednn else nullcontext)
        if query.is_cpu and (dropout or (query.dtype in HALF_DTYPES and needs_gradient(query))):
            # oneDNN builds kernels for each length, which pays only if the sequences are long and equal.
            is_even = _use_onednn and all(each.length == sequences[0].length >= QUERY_CHUNK for each in sequences)
            return TiledAttention(sequences, onednn.products if is_even else nullcontext)
        if query.is_cpu:  # skipping padding is fastest on a CPU; a GPU gains more from a single kernel launch
            return packed_attention.LoopedAttention(attention, sequences, query.device)
        # A causal batch of one length needs no padding, and may suit cuDNN, which is faster still.
        is_rectangular = len({each.length for each in sequences}) == 1 and all(each.is_causal for each in sequences)
        if _suits_flash(query) and not is_rectangular:
            return VarlenAttention(sequences, query.device)
        return packed_attention.PaddedAttention.of(attention, sequences, query.device)


@cache
def import_apex(name: str) -> Any:
    module, extension = _PLACES[name]
    try:
        importlib.import_module(extension)
        return getattr(importlib.import_module(module), name)
    except Exception:  # PyPI's unrelated `apex` fails to import in many ways
        return None
