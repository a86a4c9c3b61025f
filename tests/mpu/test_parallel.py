import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mastercopy
import mpu
from mastercopy.checkpoint.split import Split
from mastercopy.live.notes import split_of
from mastercopy.runtime.device import current_device
from ops.dispatch import dropout
from tests.support.launch import on_ranks


@given(st.integers(1, 4), st.integers(1, 13), st.sampled_from([1, 3]), st.integers(0, 1))
def test_shards_join_to_the_whole(ranks, size, stride, dim):
    size *= ranks * stride if stride > 1 else 1
    whole, split = torch.randn(size, size), Split(dim, size, ranks, stride)
    shards = [split.shard(whole, rank) for rank in range(ranks)]
    assert {shard.shape[dim] for shard in shards} == {split.local_size}
    assert torch.equal(split.join(shards), whole)


def _against_dense(vocabulary):
    mpu.initialize_model_parallel(dist.get_world_size())
    torch.manual_seed(0)
    words = mpu.VocabParallelEmbedding(vocabulary, 6)
    up, down = mpu.ColumnParallelLinear(6, 18, stride=3), mpu.RowParallelLinear(18, 6, stride=3)
    model = nn.ModuleDict({"words": words, "up": up, "down": down})
    up.bias.data.fill_(dist.get_rank() + 1)
    down.bias.data.normal_()
    dense = {name: value.requires_grad_() for name, value in mastercopy.fp32_state_dict(model).items()}
    ids, targets = torch.randint(vocabulary, (2, 4, 5))

    hidden = down(up(words(ids)).tanh())
    loss = mpu.vocab_parallel_cross_entropy(words.parallel_logits(hidden), targets)
    inner = F.linear(F.embedding(ids, dense["words.weight"]), dense["up.weight"], dense["up.bias"]).tanh()
    logits = F.linear(inner, dense["down.weight"], dense["down.bias"]) @ dense["words.weight"].T
    wanted = F.cross_entropy(logits.mT, targets, reduction="none")
    torch.testing.assert_close((words.logits(hidden), loss), (logits, wanted))

    loss.sum().backward()
    wanted.sum().backward()
    for name, parameter in model.named_parameters():
        split = split_of(parameter)
        torch.testing.assert_close(
            split.gather(parameter.grad) if split else parameter.grad, dense[name].grad, atol=1e-4, rtol=1e-4
        )
    return mpu.clip_grad_norm(model.parameters(), 1.0), float(nn.utils.clip_grad_norm_(dense.values(), 1.0))


@pytest.mark.parametrize(("ranks", "vocabulary"), [(1, 7), (2, 7), (3, 7)])
def test_parallel_layers_equal_dense_ones(ranks, vocabulary):
    for ours, dense in on_ranks(_against_dense, ranks, vocabulary):
        assert ours == pytest.approx(dense, rel=1e-5)


def _masks():
    mpu.initialize_model_parallel(2)
    mpu.model_parallel_cuda_manual_seed(1)
    ones = torch.ones(200, device=current_device())
    with mpu.get_cuda_rng_tracker().fork():
        split = dropout(ones, 0.5)
    own = {"rank": torch.full((2, 3), dist.get_rank())} if mpu.get_model_parallel_rank() == 0 else None
    return str(dropout(ones, 0.5)), str(split), mpu.broadcast_data(["rank"], own, torch.int64)["rank"].tolist()


def test_dropout_agrees_only_on_replicated_activations():
    replicated, split, received = zip(*on_ranks(_masks, 4), strict=True)
    assert replicated[0] == replicated[1] != replicated[2] == replicated[3]
    assert len(set(split)) == 4
    assert received == tuple([[source] * 3] * 2 for source in (0, 0, 2, 2))
