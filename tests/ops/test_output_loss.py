"""The fused output layer and loss against PyTorch's cross-entropy in float64, and its Triton kernels for real GPUs."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from mastercopy.runtime.device import current_device
from ops import dispatch
from ops.chunked_loss import LossOptions, Slice
from ops.output_loss import TiedGradient
from tests.gpu.support import needs
from tests.support.launch import HAS_REAL_GPU, launch, on_gpus
from tests.support.programs import NO_DROPOUT, logged, pretrain

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def pytorchs(hidden, table, targets, options):
    logits = hidden.cpu().double() @ table.cpu().double()[: options.vocab_size].T
    reduction = "sum" if options.summed else "none"
    return F.cross_entropy(logits, targets, label_smoothing=options.smoothing, reduction=reduction)


def assert_close(found, wanted, dtype):
    assert (found.cpu().double() - wanted.cpu().double()).norm() <= TOLERANCES[dtype] * wanted.double().norm().cpu()


@pytest.mark.parametrize("seed", range(18))
def test_any_sizes_give_pytorchs_loss_and_gradients(seed, device, monkeypatch):
    rng = random.Random(seed)
    dtype = list(TOLERANCES)[seed % 3]
    tokens, words = rng.choice([1, 7, 65, 130, 203]), rng.choice([2, 64, 263, 4100])
    for name in ("_CPU_CHUNK_LOGITS", "_GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(dispatch, name, rng.choice([40 * words, 1 << 25]))
    monkeypatch.setitem(dispatch._CPU_FEATURES, "avx512_bf16", seed % 4 == 1)
    options = LossOptions(words, rng.choice([0, 0.2]), summed=seed % 2 == 0)
    hidden = torch.randn(tokens, 16).to(device, dtype).requires_grad_()
    table = (torch.randn(words + rng.choice([0, 3]), 16) / 4).to(device, dtype).requires_grad_(seed % 5 > 0)
    targets = torch.randint(words, [tokens])
    found, wanted = (
        dispatch.output_loss(hidden, table, targets.to(device), options),
        pytorchs(hidden, table, targets, options),
    )
    assert (found.dtype, found.shape) == (torch.float32, wanted.shape)
    assert_close(found, wanted, dtype)
    with torch.no_grad():
        torch.testing.assert_close(dispatch.output_loss(hidden, table, targets.to(device), options), found.detach())
    weights = torch.rand(wanted.shape) + 0.5
    inputs = [each for each in (hidden, table) if each.requires_grad]
    grads = (torch.autograd.grad((each.cpu() * weights).sum(), inputs) for each in (found, wanted))
    for one, other in zip(*grads, strict=True):
        assert_close(one, other, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("summed", [False, True])
def test_a_tied_table_gets_the_gradients_of_both_its_uses(dtype, summed, device):
    table = (torch.randn(70, 16) / 4).to(device, dtype).requires_grad_()
    ids, targets = torch.randint(9, [2, 200])
    options, tie = LossOptions(70, summed=summed), TiedGradient()
    hidden = 3 * dispatch.embedding(ids.to(device), table, tie)
    found = dispatch.output_loss(hidden, table, targets.to(device), options, tie)
    wanted = pytorchs(3 * table.cpu().double()[ids], table, targets, options)
    assert_close(*(torch.autograd.grad(each.sum(), table)[0] for each in (found, wanted)), dtype)
    assert tie.gradient is None


def test_in_fp16_the_loss_scale_still_saves_the_gradients_of_unlikely_words(device):
    """They are formed before the scale is known. A probability of 2e-9 is far below fp16's smallest number."""
    hidden = torch.ones(1, 8).to(device, torch.float16)
    table = torch.tensor([[2.5] * 8, [0.0] * 8]).to(device, torch.float16).requires_grad_()
    loss = dispatch.output_loss(hidden, table, torch.tensor([0]).to(device), LossOptions(2, summed=True))
    (2**20 * loss).backward()
    assert table.grad[1].tolist() == pytest.approx([2**20 * torch.e**-20] * 8, rel=2e-3)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_hidden_state_that_is_not_finite_spoils_the_loss_and_the_gradients(summed, bad, device):
    hidden, table = (torch.randn(rows, 8).to(device, torch.float16) for rows in (3, 70))
    hidden[1, 0] = bad
    loss = dispatch.output_loss(
        hidden, table.requires_grad_(), torch.arange(3).to(device), LossOptions(70, summed=summed)
    )
    loss.sum().backward()
    assert not loss.sum().isfinite()
    assert not table.grad.isfinite().all()


def _split_over_ranks(backend):
    """Of four words in three slices of two, the last rank has only padding."""
    dist.init_process_group(backend)
    torch.manual_seed(0)
    whole = [torch.randn(rows, 8).requires_grad_() for rows in (70, 6)]
    targets = torch.randint(4, [70])
    own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    for summed in (False, True):
        options = LossOptions(4, 0.1, dist.group.WORLD, summed)
        hidden, table = (each.detach().to(current_device()).requires_grad_() for each in (whole[0], whole[1][own]))
        found = dispatch.output_loss(hidden, table, targets.to(current_device()), options)
        wanted = pytorchs(*whole, targets, options)
        found.sum().backward()
        dist.all_reduce(hidden.grad)
        grad_hidden, grad_table = torch.autograd.grad(wanted.sum(), whole)
        for one, other in ((found, wanted), (hidden.grad, grad_hidden), (table.grad, grad_table[own])):
            assert_close(one, other, torch.float32)


def test_the_vocabulary_may_be_split_over_ranks():
    launch(_split_over_ranks, 3, "gloo").succeeded()


@pytest.mark.gpu
def test_so_it_may_on_gpus():
    with on_gpus():  # these ranks select no GPU, and only gloo lets them share a real one
        launch(_split_over_ranks, 3, "gloo" if HAS_REAL_GPU else "nccl").succeeded()


def _runs_triton():
    return dispatch.triton_row_kernels() is not None


@pytest.mark.gpu
def test_triton_runs():
    """The other tests of the loss would pass without it, on PyTorch's operators."""
    needs("triton")
    with on_gpus():
        outcome = launch(_runs_triton, 1).succeeded()
    assert outcome.values == [True], outcome.output


def _without_triton():
    sys.modules["triton"] = None


@pytest.mark.gpu
def test_a_gpu_without_triton_says_so_and_gives_the_same_losses():
    flags = f"--train-iters 3 --fp16 --loss-scale 256 {NO_DROPOUT}"
    pretrain(f"{flags} --experiment-name cpu").succeeded()
    with on_gpus():
        outcome = pretrain(f"{flags} --experiment-name plain", 1, _without_triton).succeeded()
    assert outcome.output.count("Triton does not run") == 1
    assert logged("plain", "loss") == pytest.approx(logged("cpu", "loss"), rel=2e-3)


def _compile_for(capability):
    """Triton builds what a real launch would, from the same arguments. Only its driver is a mock."""
    os.environ["TRITON_CACHE_DIR"] = os.path.abspath("triton")
    import triton
    from triton.backends.compiler import GPUTarget

    from ops import triton_adam, triton_layers, triton_loss

    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    found = []

    def build(kernel, grid, *arguments, **constants):
        code = kernel.warmup(*arguments, grid=grid, **constants).asm
        Path("kernel.cubin").write_bytes(code["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"], text=True)
        found.append({name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)})
        assert f".target sm_{capability}" in code["ptx"]
        assert ("ld.global.v4" in code["ptx"]) != any(each is False for each in arguments)  # unless it is unaligned

    triton_loss.launch = build
    for dtype in TOLERANCES:
        logits, targets = torch.empty(3, 50304, dtype=dtype), torch.arange(3)
        part = Slice.of(50257, LossOptions(50257))
        _, normaliser = triton_loss.ROW_KERNELS.statistics(logits, targets, part)
        triton_loss.ROW_KERNELS.gradient(logits, targets, part, normaliser, torch.ones(3))
        query, key, _ = torch.empty(3, 15, 64, dtype=dtype).split([9, 3, 3], 1)
        triton_layers.LAYER_KERNELS.rotate(query, key, torch.empty(3, 1, 32), torch.empty(3, 1, 32), -1)
        gate, up = torch.empty(3, 3072, dtype=dtype).chunk(2, 1)
        triton_layers.LAYER_KERNELS.swiglu_gradient(triton_layers.LAYER_KERNELS.swiglu(gate, up), gate, up, gate, up)
    for dtypes, size in [((torch.bfloat16,) * 2, 64), ((torch.float16, torch.float32), 64), ((torch.float16,) * 2, 63)]:
        tensors = [torch.empty(size, dtype=dtype) for dtype in (*dtypes, *[torch.float32] * 3)]
        triton_adam.update([(*tensors, torch.zeros(()))], torch.optim.AdamW(tensors).defaults, 1)
    return found


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernels_compile_for_real_gpus_with_vector_loads_and_no_spills(capability):
    needs("triton")
    (kernels,) = launch(_compile_for, 1, capability).succeeded().values
    assert len(kernels) == 18
    assert all(each["REG"] <= 128 and each["STACK"] == each["LOCAL"] == 0 for each in kernels), kernels
