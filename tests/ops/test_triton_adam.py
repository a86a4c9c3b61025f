"""The one-pass AdamW against PyTorch's in float64."""

import random

import pytest
import torch

from mastercopy.runtime.device import current_device
from ops import dispatch
from tests.gpu.support import needs
from tests.support.launch import launch, on_gpus

pytestmark = pytest.mark.gpu

GUARD = 7.0  # the values on either side of each tensor


def _placed(values, dtype, offset):
    block = torch.full([offset + len(values) + 1], GUARD, dtype=dtype)
    block[offset:-1] = values
    block = block.to(current_device())
    return block[offset:-1], block


def _one_case(kernel, rng):
    lr, unscale = 10 ** rng.uniform(-3, -1), 2.0 ** -rng.randint(0, 8)
    betas = rng.choice([(0.9, 0.999), (0.9, 0.95), (0.0, 0.99999)])
    settings = {"lr": lr, "betas": betas, "eps": rng.choice([1e-8, 1e-3]), "weight_decay": rng.choice([0, 0.1])}
    half = rng.choice([torch.float16, torch.bfloat16])
    weights, blocks, wanted = [], [], []
    for _ in range(rng.randint(1, 7)):
        size = rng.choice([0, 1, 3, 8, 64, kernel.TILE_VALUES - 1, kernel.TILE_VALUES, kernel.TILE_VALUES + 8])
        step = rng.choice([0, 1, 2, 9, 240, 260, 100_000])
        master, gradient, mean, root = torch.randn(4, size)
        values = master, (gradient / unscale).to(half), master, mean * (step > 0), root.square() * (step > 0)
        dtypes = half, rng.choice([half, torch.float32]), *[torch.float32] * 3
        placed = [_placed(*each, rng.choice([8, 8, 8, 1])) for each in zip(values, dtypes, strict=True)]
        weights.append([*(each for each, _ in placed), torch.tensor(float(step)).to(current_device())])
        blocks += [block for _, block in placed]
        parameter = master.double()
        parameter.grad = values[1].double() * unscale
        adam = torch.optim.AdamW([parameter], **settings)
        moments = {"exp_avg": values[3].double(), "exp_avg_sq": values[4].double()}
        adam.state[parameter] = {"step": torch.tensor(float(step)), **moments}
        adam.step()
        wanted.append([parameter, *moments.values(), adam.state[parameter]["step"].double()])
    assert all(map(kernel.suit, weights))
    kernel.update(weights, settings, unscale)
    for (weight, _, *state), expected in zip(weights, wanted, strict=True):
        torch.testing.assert_close([each.cpu().double() for each in state], expected, rtol=5e-6, atol=1e-6)
        assert torch.equal(weight, state[0].to(half))
    assert all(block[0] == block[-1] == GUARD for block in blocks)


def _cases():
    kernel = dispatch.one_pass_adam(torch.float16, torch.float16)
    kernel._MOST_TENSORS = 2
    for seed in range(30):
        torch.manual_seed(seed)
        _one_case(kernel, random.Random(seed))

    weight, master = (torch.zeros(4, 4, dtype=each).to(current_device()) for each in (torch.float16, torch.float32))
    good = [weight, weight, master, master, master, master[0, 0]]
    assert kernel.suit(good)
    for index, other in [(0, master), (1, weight.T), (3, weight), (4, master[:2]), (5, torch.zeros(()))]:
        assert not kernel.suit([*good[:index], other, *good[index + 1 :]])


def test_any_tensors_step_as_in_float64_and_their_neighbours_stay():
    needs("triton")
    with on_gpus():
        launch(_cases, 1).succeeded()
