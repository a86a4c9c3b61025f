"""The public `train_step` repeats a step that overflows. The witness starts at a scale that never does."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import mastercopy
import mpu
from arguments import get_args
from mastercopy import MastercopyError
from mastercopy.live.notes import notes
from mastercopy.runtime.device import current_device
from pretrain_gpt2 import initialize_distributed
from tests.gpu.support import TP, needs, placed
from tests.support.launch import launch, on_gpus
from tests.support.programs import assert_same_tensors
from train_utils import get_model, get_optimizer_param_groups, setup_model_and_optimizer, train_step

TINY = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --vocab-size 32 --max-position-embeddings 9"
TINY += " --fp16 --lr 0.01 --warmup 0 --train-iters 9 --hidden-dropout 0.3 --gradient-accumulation-steps 2"
TOO_HIGH = 2**22


def batches():
    """They draw from dropout's generator, and share one buffer."""
    buffer = torch.zeros(2, 9, dtype=torch.long)
    while True:
        yield {"text": buffer.copy_(torch.randint(20, (2, 9)))}


def loss_of(batch, model, mems):
    """It changes its batch and `mems` in place, and draws from every generator."""
    tokens = mpu.broadcast_data(["text"], batch and {"text": batch.pop("text").add_(1)}, torch.int64)["text"]
    mems.append(random.random() + np.random.rand())
    logits = model(tokens[:, :-1])[0].float()
    return mpu.vocab_parallel_cross_entropy(logits, tokens[:, 1:]).mean() * sum(mems), mems, "gpt"


def from_iterator(data, model, args, timers, mems):
    return loss_of(data and next(data), model, mems)


def from_pair(data, model, args, timers, mems):
    return loss_of(next(data[args.iteration % 2]), model, mems)


def from_batch(data, model, args, timers, mems):
    return loss_of(data, model, mems)


def from_restarted_loader(data, model, args, timers, mems):
    if (batch := next(data["iterator"], None)) is None:
        data["iterator"] = iter(DataLoader([{"text": torch.arange(9) + n} for n in range(3)], shuffle=True))
        batch = next(data["iterator"])
    return loss_of(batch, model, mems)


def from_nothing(data, model, args, timers, mems):
    return loss_of(next(batches()), model, mems)


class Prefetcher:
    """It has no `__iter__`, and so is no `Iterator`."""

    def __init__(self):
        self.get_batch = batches().__next__

    def __next__(self):
        return self.get_batch()


def same(make):
    """Every call of `train_step` gets one and the same object."""
    return lambda: (lambda data: lambda: data)(make())


# The callback, what makes the data of each call, and `single_step`.
SCRIPTS = {
    "iterator": (from_iterator, same(lambda: None if mpu.get_model_parallel_rank() else batches()), False),
    "pair": (from_pair, same(lambda: (batches(), batches(), None)), True),
    "prefetchers": (from_pair, same(lambda: (Prefetcher(), Prefetcher())), False),
    "batch": (from_batch, lambda: batches().__next__, True),
    "loader": (from_restarted_loader, same(lambda: {"iterator": iter([])}), False),
    "nothing": (from_nothing, same(lambda: None), False),
}


def set_up(flags, has_own_optimizer=False):
    args = get_args(f"{TINY} {flags}".split())
    initialize_distributed(args)
    if not has_own_optimizer:
        return args, *setup_model_and_optimizer(args)
    model = get_model(args)
    return args, model, torch.optim.SGD(get_optimizer_param_groups(model), lr=0.1), None


def train(script, flags, has_own_optimizer):
    """Return all that a script sees of its first step, and the scale at its end."""
    forward, make_data, single_step = SCRIPTS[script]
    args, model, optimizer, schedule = set_up(flags, has_own_optimizer)
    data, mems, seen = make_data(), None, []
    for args.iteration in range(1 + single_step):
        loss, skipped, mems = train_step(data(), model, optimizer, schedule, args, None, forward, mems, single_step)
        seen += [float(loss), skipped, list(mems)]
    assert not skipped
    args.iteration = 0
    seen.append(float(forward(data(), model, args, None, [])[0].detach()))  # the next batch, and the next masks
    scale = notes(optimizer)["engine"].scaler.loss_scale
    return seen, mastercopy.fp32_state_dict(model), scale


def _compare(cases):
    for script, flags, has_own_optimizer in cases:
        seen, masters, scale = train(script, f"{flags} --initial-loss-scale {TOO_HIGH}", has_own_optimizer)
        witness = train(script, f"{flags} --initial-loss-scale {scale} --on-overflow skip", has_own_optimizer)
        assert 1 < scale < TOO_HIGH
        assert seen == witness[0], (script, flags)
        assert_same_tensors(masters, witness[1])


def test_a_repeated_step_leaves_no_trace_in_any_kind_of_script():
    launch(_compare, 1, [*((script, "", False) for script in SCRIPTS), ("iterator", "", True)]).succeeded()


def test_the_ranks_repeat_together():
    cases = [("iterator", "", False), ("batch", "", True), ("batch", "--zero-stage 2", False)]
    launch(_compare, 2, [*cases, ("iterator", "--zero-stage 3", False), ("pair", "--fsdp", False)]).succeeded()


@pytest.mark.gpu
def test_ranks_without_an_iterator_repeat_too():
    needs("deepspeed")
    ranks, layout = placed(TP)
    with on_gpus():
        launch(
            _compare, ranks, [("iterator", f"{layout} {each}", False) for each in ("", "--zero-stage 1")]
        ).succeeded()


def _with_hidden_data():
    hidden = iter(torch.arange(9, device=current_device()).expand(2, 9) * n % 31 for n in range(99))

    def forward(data, model, args, timers, mems):
        return loss_of({"text": next(hidden)}, model, mems)

    args, *parts = set_up(f"--initial-loss-scale {TOO_HIGH} --on-overflow skip")
    assert train_step(None, *parts, args, None, forward)[1] == 1
    assert len(list(hidden)) == 97
    for data in (None, (object(), None), {"unread": Prefetcher()}, [torch.ones(1), object()]):
        hidden = iter(torch.arange(9, device=current_device()).expand(2, 9) * n % 31 for n in range(99))
        args, *parts = set_up(f"--initial-loss-scale {TOO_HIGH}")
        with pytest.raises(MastercopyError, match="fetches other data in each call"):
            train_step(data, *parts, args, None, forward)


def test_data_that_cannot_be_repeated_is_refused_or_skipped_on_request():
    launch(_with_hidden_data, 1).succeeded()
