import json

import pytest
import torch

import train_utils
from arguments import parse
from engines.optimizers import parameter_groups
from tests.support.programs import manifest, pretrain, weights
from train_utils import get_learning_rate_scheduler


def rates(flags, count):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    schedule = get_learning_rate_scheduler(optimizer, parse("", flags))
    return [(optimizer.param_groups[0]["lr"], schedule.step())[0] for _ in range(count)]


def test_rates_match_the_recorded_ones_but_stay_at_their_floor(shared):
    for case in json.loads((shared / "glm2021/schedules.json").read_text())["lr"]:
        args, recorded = parse("", case["flags"]), case["lr_after_n_updates"]
        if args.lr_decay_style != "exponential":  # which 2021 left constant by mistake
            wanted = [0.0, *(max(rate, args.lr * args.lr_decay_ratio) for rate in recorded[1:])]
            assert rates(case["flags"], 21) == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize(
    ("style", "wanted"),
    [
        ("linear", [0, 0.5, 1, 0.625, 0.25, 0.25]),
        ("exponential", [0, 0.5, 1, 0.5, 0.25, 0.25]),
        ("wsd --lr-decay-fraction 0.25", [0, 0.5, 1, 1, 0.25, 0.25]),
        ("wsd --lr-decay-fraction 0.375", [0, 0.5, 1, 0.75, 0.25, 0.25]),
        ("wsd --lr-decay-fraction 1", [0, 0.5, 1, 0.625, 0.25, 0.25]),
        ("constant", [0, 0.5, 1, 1, 1, 1]),
    ],
)
def test_hand_worked_schedules(style, wanted):
    flags = f"--lr 1 --train-iters 4 --warmup 0.9 --lr-decay-ratio 0.25 --lr-decay-style {style}"
    assert rates(flags.split(), 6) == pytest.approx(wanted)


def _with_frozen_biases():
    def groups(*args):
        decayed, others = parameter_groups(*args)
        return [decayed, others | {"lr_scale": 0.0}]

    train_utils.parameter_groups = groups


@pytest.mark.parametrize("engine", ["--fp16", "--zero-stage 2", "--zero-stage 3"])
def test_a_group_keeps_its_own_rate(engine):
    pretrain(f"--train-iters 2 {engine}", prepare=_with_frozen_biases).succeeded()
    trained = weights("ck/glm/2")
    assert not any(tensor.any() for name, tensor in trained.items() if name.endswith("bias"))
    assert sorted(group["lr"] > 0 for group in manifest("ck/glm/2")["optimizer"]["groups"]) == [False, True]
