"""The integer arithmetic of `--deterministic`, against Python's exact numbers."""

import random
from fractions import Fraction

import pytest
import torch

import mpu
from engines.exact import integers
from engines.exact.integers import Summary, Unit, exponent_above
from engines.microbatch import Division


def _gradients(seed):
    """Microbatches whose values span twelve decades, somewhere in fp32's range."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    shape = rng.randint(1, 9), rng.randint(1, 300)
    values = torch.randn(shape, generator=generator) * 10 ** (-12 * torch.rand(shape, generator=generator))
    return (values * 2.0 ** rng.randint(-60, 100)).to(rng.choice([torch.float32, torch.bfloat16]))


def _summary(parts, bits):
    return Summary(*sum(Summary.terms(part, bits) for part in parts).tolist())


@pytest.mark.parametrize("seed", range(40))
def test_a_sum_in_any_suitable_unit_is_the_exact_one_and_its_summary_has_no_order(seed, device, monkeypatch):
    monkeypatch.setattr(integers, "_CPU_CHUNK", 64)
    rng = random.Random(seed)
    gradients = _gradients(seed)
    peak = sum(gradients.abs().amax(1).tolist())
    unit = Unit(exponent_above(peak) - rng.choice([36, 50, 62]))
    assert unit.suits(peak)
    total = torch.full(gradients.shape[1:], 1 << 60, device=device)
    for number, gradient in enumerate(gradients.to(device)):
        unit.add(total, gradient, is_first=not number)
    exact = [sum(map(Fraction, column)) for column in gradients.T.tolist()]
    for found, wanted in zip(unit.to_floats(total).tolist(), exact, strict=True):
        assert abs(Fraction(found) - wanted) <= abs(wanted) * 2**-24 + len(gradients) * peak * 2**-35

    summary = _summary([total], unit.bits(peak))
    assert summary.norm(peak) == pytest.approx(float(sum(each**2 for each in exact)) ** 0.5, rel=1e-6)
    assert (summary.total - sum(total.tolist())) % 2**64 == 0
    parts = total.flip(0).tensor_split(rng.randint(2, 7))
    assert _summary(parts, unit.bits(peak)) == summary
    total[rng.randrange(len(total))] += 1
    assert _summary([total], unit.bits(peak)).digest() != summary.digest()


def test_a_unit_suits_no_peak_that_overflows_or_is_too_coarse():
    unit = Unit.for_peak(0)
    assert [unit.suits(2.0**power) for power in (-16, -15, 0, 11, 12)] == [False, True, True, True, False]
    assert unit.suits(0)
    for peak in (1e-45, 1e-30, 3e38, 1e42):  # the unit that a step's own peak asks for always suits it
        assert Unit.for_peak(exponent_above(peak)).suits(peak)
    smallest = Unit.for_peak(exponent_above(1e-45))
    assert smallest.to_floats(smallest.to_integers(torch.tensor([2.0**-120]))).item() == 2.0**-120


@pytest.mark.parametrize("seed", range(20))
def test_the_microbatches_and_their_places_are_the_same_on_any_number_of_ranks(seed, monkeypatch):
    rng = random.Random(seed)
    count, batch_size = rng.randint(1, 400), rng.randint(1, 5)
    lengths = [rng.randint(1, 50) for _ in range(count)]
    division = Division.by_size(count, batch_size)

    def in_order(ranks):
        monkeypatch.setattr(mpu, "get_data_parallel_world_size", lambda: ranks)
        plain, balanced = [], []
        for rank in range(ranks):
            monkeypatch.setattr(mpu, "get_data_parallel_rank", lambda rank=rank: rank)
            plain += [list(range(count)[shard]) for shard in division.local_shards(count)]
            balanced += division.balanced_local_shards(range(count), lengths.__getitem__)
        return plain, balanced

    for alone, shared in zip(in_order(1), in_order(rng.randint(2, 90)), strict=True):
        assert sorted(sample for shard in alone for sample in shard) == list(range(count))
        assert all(0 < len(shard) <= batch_size for shard in alone)
        assert shared == alone + [[]] * (len(shared) - len(alone))
