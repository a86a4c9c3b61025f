"""CUDA's fused attention: one launch each way, with the kernels' own demands on their inputs."""

import torch

from tests.standin import counts
from tests.standin.kernels import HALF, aten, has_atomics, reorder
from tests.standin.runtime import drawing_on_device
from tests.standin.tensors import on_device, to_device, to_host


class _Fused(torch.autograd.Function):
    """Runs `attend` on the host, in fp32 at least."""

    @staticmethod
    def forward(ctx, attend, query, key, value):
        counts.launches["attention"] += 1
        ctx.inputs = [to_host(each).requires_grad_() for each in (query, key, value)]
        wide = torch.promote_types(query.dtype, torch.float32)
        # The host's tensors are no business of the hooks that recomputation or a test has set.
        unhooked = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        with torch.enable_grad(), unhooked, drawing_on_device():
            ctx.output = attend(*(each.to(wide) for each in ctx.inputs)).to(query.dtype)
        return to_device(ctx.output.detach())

    @staticmethod
    def backward(ctx, grad):
        counts.launches["attention_backward"] += 1
        grads = torch.autograd.grad(ctx.output, ctx.inputs, to_host(grad))
        if has_atomics():
            reorder(grads[0])
        return None, *map(to_device, grads)


def _require(condition, complaint):
    if not condition:
        raise RuntimeError(complaint)


def _require_alike(query, key, value):
    _require(all(map(on_device, (query, key, value))), "Expected query, key and value on the same device")
    _require(query.dtype == key.dtype == value.dtype, "Expected query, key and value to have the same dtype")


def _backend(query, mask):
    """What PyTorch chooses on an H100."""
    if query.dtype not in HALF or query.shape[-1] % 8:
        return "efficient"
    if torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled():
        return "cudnn"
    return "flash" if mask is None else "efficient"


def _scaled_dot_product(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **keywords):
    _require_alike(query, key, value)
    mask = attn_mask
    if mask is not None:
        _require(on_device(mask), "Expected attn_mask on the same device as query")
        _require(mask.dtype in (torch.bool, query.dtype), "invalid dtype for bias: it should match query's dtype")
        mask = to_host(mask).float() if mask.dtype in HALF else to_host(mask)
    backend = _backend(query, mask)
    if backend == "efficient" and key.shape[-3] != query.shape[-3]:  # that kernel takes no grouped heads
        backend = "math"
    counts.attention[f"{backend} {len(query)}x{query.shape[-2]}x{key.shape[-2]}"] += 1
    if backend == "cudnn":  # PyTorch 2.11 lets it round
        dropout_p = round(16 * dropout_p) / 16

    def attend(*qkv):
        return aten.scaled_dot_product_attention(*qkv, mask, dropout_p, is_causal, **keywords)

    return _Fused.apply(attend, query, key, value)


def _variable_length(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, dropout_p, is_causal, debug, *, scale=None):
    _require_alike(query, key, value)
    _require(query.dtype in HALF, "FlashAttention only supports fp16 and bf16")
    _require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "the head size must be a multiple of 8, up to 256")
    _require(all(each.stride(-1) == 1 for each in (query, key, value)), "the last dimension must be contiguous")
    for borders in (cu_seq_q, cu_seq_k):
        _require(on_device(borders) and borders.dtype == torch.int32, "cu_seqlens must be int32, on the device")
    query_lengths, key_lengths = (to_host(borders).diff().tolist() for borders in (cu_seq_q, cu_seq_k))
    _require(max_q >= max(query_lengths) and max_k >= max(key_lengths), "a sequence is longer than max_seqlen")
    _require(min(query_lengths + key_lengths) > 0 and not debug, "the stand-in takes no empty sequence and no debug")
    counts.attention["varlen"] += 1

    def attend_one(q, k, v):
        # FlashAttention aligns the diagonal with the bottom right corner.
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if is_causal else None
        heads_first = (each.transpose(0, 1) for each in (q, k, v))
        return aten.scaled_dot_product_attention(*heads_first, mask, dropout_p, scale=scale, enable_gqa=True).transpose(
            0, 1
        )

    def attend(q, k, v):
        return torch.cat(list(map(attend_one, q.split(query_lengths), k.split(key_lengths), v.split(key_lengths))))

    return _Fused.apply(attend, query, key, value), *(query.new_empty(0) for _ in range(4))


def register():
    library = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", _scaled_dot_product, key)
        library.impl("_flash_attention_forward", _variable_length, key)
    torch.backends.cuda.is_flash_attention_available = lambda: True
    return library
