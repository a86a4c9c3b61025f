"""The attention backends against PyTorch's own, and the switch that forces the references."""

import random

import pytest
import torch
import torch.nn.functional as F

from model.kv_cache import KeyValueCache
from ops import chunked_loss, dispatch, output_loss, widened
from ops.cpu import attention as cpu_attention
from ops.cpu import elementwise, grouped_attention
from ops.packed_attention import LoopedAttention, PaddedAttention, SequenceInfo
from ops.reference import ReferenceAttention
from tests.support.launch import on_gpus
from tests.support.programs import NO_DROPOUT, logged, moments, pretrain, relative_error
from tests.training.test_recorded_losses import bert_head

BACKENDS = {
    "chosen": lambda sequences, device: dispatch.PackedAttention(sequences),
    "looped": lambda sequences, device: LoopedAttention(dispatch.attention, sequences, device),
    "padded": lambda sequences, device: PaddedAttention.of(dispatch.attention, sequences, device),
    "reference": lambda sequences, device: ReferenceAttention(sequences),
}


def pytorchs(query, key, value, sep=0):
    """Grouped-query attention over one sequence of [tokens, heads, head_dim]."""
    mask = torch.ones(len(query), len(query), dtype=torch.bool).tril() | (torch.arange(len(query)) < sep)
    heads_first = (each.cpu().float().transpose(0, 1)[None] for each in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, mask, scale=0.3, enable_gqa=True)[0].transpose(0, 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "sep"), [(torch.float32, 3), (torch.float16, 0)])
@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_keys_and_values_may_have_fewer_heads_than_queries(backend, dtype, sep, key_heads, device):
    inputs = [torch.randn(14, heads, 8).to(device, dtype).requires_grad_() for heads in (6, key_heads, key_heads)]
    found = BACKENDS[backend]([SequenceInfo(9, sep), SequenceInfo(5, sep)], device).attend(*inputs, 0.0, 0.3)
    wanted = torch.cat([pytorchs(*(each[part] for each in inputs), sep) for part in (slice(9), slice(9, 14))])
    weights = torch.randn(wanted.shape)
    found, wanted = (
        (each, *torch.autograd.grad((each * weights).sum(), inputs)) for each in (found.cpu().float(), wanted)
    )
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


def random_sequence(rng):
    length = rng.randint(1, 12)
    sep = rng.choice([0, 1, length, rng.randint(0, length)])
    # A branch may be empty, where one choice is the start of another.
    branches = sorted(rng.choices(range(max(sep, 1), length + 1), k=rng.choice([0, 0, 2, 4])))
    return SequenceInfo(length, sep, tuple(branches))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("heads", [2, 4])
def test_any_batch_of_prefixes_and_branches_attends_as_its_masks_say(heads, dtype, device, monkeypatch):
    monkeypatch.setattr(grouped_attention, "_LENGTH_STEP", 5)
    monkeypatch.setattr(cpu_attention, "QUERY_CHUNK", 4)
    monkeypatch.setattr(cpu_attention, "_LONGEST_KEPT", 8)
    for seed in range(60):
        rng = random.Random(seed)
        sequences = [random_sequence(rng) for _ in range(rng.randint(1, 4))]
        qkv = torch.randn(sum(each.length for each in sequences), heads + 4, 8).to(device, dtype).requires_grad_()
        weights = torch.randn(len(qkv), heads, 8).to(device)
        results = []
        for backend in (dispatch.PackedAttention, ReferenceAttention):
            output = backend(sequences).attend(*qkv.split([heads, 2, 2], 1), 0.0, 0.3)
            results.append((output, *torch.autograd.grad((output * weights).sum(), qkv)))
        tolerance = 1e-5 if dtype == torch.float32 else 1e-2
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, msg=str(sequences))


def test_the_cache_holds_fewer_heads_than_the_queries_have():
    query, key, value = (torch.randn(7, heads, 8) for heads in (4, 2, 2))
    cache = KeyValueCache([SequenceInfo(5)], 1, 2, torch.device("cpu"))
    found = [cache.attend(query[:5], key[:5], value[:5], 0.0, 0.3)]
    for index in (5, 6):
        cache.advance([0])
        found.append(cache.attend(*(each[index : index + 1] for each in (query, key, value)), 0.0, 0.3))
    torch.testing.assert_close(torch.cat(found), pytorchs(query, key, value))


def _without_fast_kernels():
    def refuse(*_, **__):
        raise AssertionError("a fast kernel ran")

    functions = widened.Linear, widened.LayerNorm, widened.Embedding, chunked_loss.ChunkedCrossEntropy
    for function in (
        *functions,
        output_loss.SummedLoss,
        output_loss.TokenLosses,
        output_loss.TiedEmbedding,
        cpu_attention._Attention,
    ):
        function.apply = refuse
    F.scaled_dot_product_attention = F.linear = F.layer_norm = torch._fused_adamw_ = torch._foreach_norm = refuse
    elementwise.Masks.draw = refuse


@pytest.mark.parametrize(
    "layout", ["--model-parallel-size 2", "--fp16 --loss-scale 256 --zero-stage 3", "--bf16 --fp32-layernorm"]
)
def test_a_run_on_the_references_uses_no_fast_kernel_and_follows_one_that_does(layout):
    flags = f"--train-iters 3 --lr 1e-3 {NO_DROPOUT} {layout}"
    pretrain(f"{flags} --experiment-name fast", 2).succeeded()
    pretrain(f"{flags} --reference-kernels", 2, _without_fast_kernels).succeeded()
    tolerance = 3e-2 if "16" in layout else 1e-5
    assert logged("glm", "loss") == pytest.approx(logged("fast", "loss"), rel=tolerance / 10)
    assert relative_error(moments("ck/glm/3"), moments("ck/fast/3")) < tolerance


@pytest.mark.gpu
def test_the_references_run_on_a_gpu_with_dropout():
    with on_gpus():
        pretrain("--train-iters 6 --fp16 --reference-kernels", 1, _without_fast_kernels).succeeded()
    assert logged("glm", "loss")[-1] < logged("glm", "loss")[0] - 0.5


def test_the_references_serve_a_model_from_transformers():
    bert_head(f"{NO_DROPOUT} --output-dropout 0 --experiment-name fast").succeeded()
    bert_head(f"{NO_DROPOUT} --output-dropout 0 --reference-kernels").succeeded()
    assert logged("glm", "loss") == pytest.approx(logged("fast", "loss"), rel=1e-4)
    assert logged("glm", "grad_norm") != logged("fast", "grad_norm"), "other kernels round in other ways"
