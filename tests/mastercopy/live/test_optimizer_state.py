"""A load restores all that an optimizer holds, in its own form, or refuses."""

import copy
import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler

import mastercopy
from mastercopy import CheckpointError
from mastercopy.live import zero
from tests.mastercopy.checkpoint.test_checkpoints import Tied, adam_for, train
from tests.support.engines import Job, deepspeed_config, layers
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_files, assert_same_tensors, manifest


class Peculiar(torch.optim.Optimizer):
    """An optimizer with moments in three dtypes, counters of three kinds, and a tensor in its group."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "schedule": torch.sin})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["total"] = group.get("total", torch.zeros(2, dtype=torch.float64)) + 1 / 3
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                for dtype in (torch.bfloat16, torch.float64, torch.int8):
                    state[str(dtype)[6:]] = state.get(str(dtype)[6:], 0) + (weight.grad * 50).to(dtype)
                state["calls"] = state.get("calls", 0) + 1
                state["step"] = state.get("step", torch.tensor(0)) + 1
                state["norm"] = weight.norm().double().view(1)
                weight -= group["lr"] * state["bfloat16"] * float(group["total"][0])


def _training(optimizer):
    getattr(optimizer, "train", lambda: None)()
    return optimizer


@pytest.mark.parametrize("kind", [Peculiar, AdamWScheduleFree, partial(torch.optim.Adam, amsgrad=True)])
def test_state_comes_back_in_its_own_form(kind):
    def build(seed):
        model = Tied(seed)
        groups = [{"params": model.words.parameters()}, {"params": []}, {"params": model.norm.parameters(), "lr": 0.3}]
        return model, _training(kind(groups, lr=0.01))

    first, second = build(0), build(1)
    for _ in range(2):
        train(*first)
    first[1].param_groups[2]["lr"] /= 7
    mastercopy.save("one", *first)
    mastercopy.load("one", *second)
    for saved, loaded in zip(first[1].state.values(), second[1].state.values(), strict=True):
        assert {key: repr(value) for key, value in loaded.items()} == {key: repr(value) for key, value in saved.items()}
    assert [group["lr"] for group in second[1].param_groups] == [0.01, 0.01, 0.3 / 7]
    train(*first)
    train(*second)
    assert_same_tensors(first[0].state_dict(), second[0].state_dict())


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        (partial(torch.optim.AdamW, betas=(0.5, 0.6)), partial(torch.optim.AdamW, eps=0.1)),
        (partial(torch.optim.Adam, amsgrad=True), torch.optim.Adam),
        (torch.optim.Adam, partial(torch.optim.Adam, amsgrad=True)),
        (partial(torch.optim.Adam, weight_decay=0.3, decoupled_weight_decay=True), torch.optim.Adam),
        (partial(torch.optim.Adam, weight_decay=0.3), torch.optim.AdamW),
        (partial(torch.optim.SGD, momentum=0.9), torch.optim.SGD),
    ],
)
def test_groups_come_back_as_from_load_state_dict(saving, loading):
    def build(kind, lr):
        model = Tied()
        groups = [{"params": model.words.parameters()}, {"params": [], "lr": lr / 3}]
        return model, kind([*groups, {"params": model.norm.parameters(), "lr": 2 * lr, "name": str(lr)}], lr=lr)

    first, ours, theirs = build(saving, 0.01), build(loading, 0.5), build(loading, 0.5)
    train(*first)
    mastercopy.save("one", *first)
    mastercopy.load("one", *ours)
    for part, saved in zip(theirs, first, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert ours[1].state_dict()["param_groups"] == theirs[1].state_dict()["param_groups"]
    train(*ours)
    train(*theirs)
    assert_same_tensors(ours[0].state_dict(), theirs[0].state_dict())


def test_groups_that_share_a_tensor_rate_get_their_own_back():
    def build():
        model = Tied()
        groups = [{"params": model.words.parameters()}, {"params": model.norm.parameters()}]
        return model, torch.optim.AdamW(groups, lr=torch.tensor(0.5))

    first, second = build(), build()
    first[1].param_groups[1] |= {"lr": torch.tensor(0.25), "best": float("nan")}
    mastercopy.save("one", *first)
    mastercopy.load("one", *second)
    assert repr(second[1].state_dict()) == repr(first[1].state_dict())


def test_groups_that_were_joined_keep_their_own_value(caplog):
    model, optimizer, _ = _scheduled(id)
    mastercopy.save("one", model, optimizer)
    joined = torch.optim.AdamW(model.parameters(), lr=0.1)
    mastercopy.load("one", model, joined)
    assert _rates(joined) == [0.1]
    assert "keep their own lr" in caplog.text


def _scheduled(make_scheduler, norm_rate=0.3):
    model = Tied()
    groups = [{"params": model.words.parameters()}, {"params": model.norm.parameters(), "lr": norm_rate}]
    optimizer = torch.optim.AdamW(groups, lr=0.1)
    return model, optimizer, make_scheduler(optimizer)


def _rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("saves_first", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        partial(lr_scheduler.ExponentialLR, gamma=0.8),
        partial(lr_scheduler.MultiStepLR, milestones=[2, 4]),
        partial(lr_scheduler.CosineAnnealingLR, T_max=9, eta_min=0.01),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
        partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.3], total_steps=9),
    ],
)
def test_a_schedule_goes_on_whether_it_steps_before_or_after_the_save(kind, saves_first):
    def step(model, optimizer, scheduler):
        train(model, optimizer)
        scheduler.step()

    first, second = _scheduled(kind), _scheduled(kind, norm_rate=0.7)
    for _ in range(3):
        step(*first)
    mastercopy.save("one", *first[:2], extra=first[2].state_dict())
    second[2].load_state_dict(mastercopy.load("one", *second[:2]))
    for job in (first, second):
        if saves_first:
            job[2].step()
        step(*job)
        step(*job)
    assert _rates(second[1]) == _rates(first[1])
    assert_same_tensors(first[0].state_dict(), second[0].state_dict())


def _muon_and_adam(seed, engine=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
    if engine == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    first = torch.optim.SGD(matrices, 0.1, momentum=0.9) if engine else torch.optim.Muon(matrices, lr=0.02 + seed)
    return model, [first, torch.optim.AdamW(rest, lr=0.01 + seed)]


def _two_steps(model, optimizers):
    for _ in range(2):
        model(torch.arange(24.0).view(4, 6).sin()).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return mastercopy.fp32_state_dict(model, optimizers)


def _resuming_a_list(engine):
    first, (model, optimizers) = _muon_and_adam(0, engine), _muon_and_adam(1, engine)
    _two_steps(*first)
    mastercopy.save("list", *first)
    mastercopy.load("list", model, optimizers[::-1])
    assert_same_tensors(_two_steps(model, optimizers), _two_steps(*first))


def test_a_list_of_optimizers_goes_on_with_the_same_bits():
    _resuming_a_list(None)


def test_optimizers_that_share_a_parameter_are_refused():
    model = Tied()
    with pytest.raises(CheckpointError, match="two optimizers of the list train the same parameter"):
        mastercopy.save("one", model, [adam_for(model), adam_for(model)])


class LayerWise(torch.optim.Optimizer):
    """Like NovoGrad, it keeps one number for each tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["norm"] = weight.detach().norm()


def _state_that_depends_on_the_engine():
    from transformers.optimization import Adafactor

    def under_zero(kind):
        model = layers()
        config = deepspeed_config(2) | {"zero_allow_untested_optimizer": True}
        return zero.import_deepspeed().initialize(model=model, optimizer=kind(model.parameters()), config=config)[:2]

    engine, optimizer = under_zero(Adafactor)
    engine.backward(engine(torch.ones(4, 6).bfloat16()).float().square().mean())
    engine.step()
    mastercopy.save("flat", engine, optimizer)
    mastercopy.load("flat", *under_zero(Adafactor))
    model = layers()
    with pytest.raises(CheckpointError, match=r"cannot be continued under this engine: Adafactor needs .*sq_col"):
        mastercopy.load("flat", model, Adafactor(model.parameters()))

    optimizer = LayerWise(model.parameters())
    optimizer.step()
    mastercopy.save("by-tensor", model, optimizer)
    with pytest.raises(CheckpointError, match="has a norm of its own"):
        mastercopy.load("by-tensor", *under_zero(LayerWise))


def test_a_list_under_fsdp_is_continued_and_state_that_needs_its_engine_is_refused():
    on_ranks(_under_fsdp_and_zero, 2)


def _under_fsdp_and_zero():
    _resuming_a_list("fsdp2")
    _state_that_depends_on_the_engine()


def test_a_first_gradient_before_its_step_is_no_lost_state():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = adam_for(model)
    model[0](torch.ones(2)).sum().backward()
    optimizer.step()
    model(torch.ones(2)).sum().backward()
    mastercopy.save("one", model, optimizer)
    assert manifest("one")["optimizer_scalars"].keys() == {"0.weight", "0.bias"}


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        (torch.optim.AdamW, torch.optim.SGD),
        (partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW),
        (torch.optim.AdamW, AdamWScheduleFree),
    ],
)
def test_state_that_does_not_fit_is_refused_before_anything_changes(saving, loading):
    model, other = Tied(), Tied(1)
    optimizer = saving(model.parameters(), lr=0.1)
    train(model, optimizer)
    mastercopy.save("one", model, optimizer)
    with pytest.raises(CheckpointError, match=r"does not fit this .* for words\.weight"):
        mastercopy.load("one", other, loading(other.parameters(), lr=0.1))
    assert_same_tensors(other.state_dict(), Tied(1).state_dict())


def _under_every_engine():
    first = Job("ddp").step()
    mastercopy.save("first", first.model, first.optimizer)
    for engine, settings in [(2, {"round_robin_gradients": True}), (3, {"sub_group_size": 20}), ("fsdp1", {})]:
        job = Job(engine, seed=1, **settings).step()
        mastercopy.load("first", job.model, job.optimizer)
        mastercopy.save("again", job.model, job.optimizer)
        assert_same_files("again", "first")


def _muon(stage, **settings):
    model = layers()
    config = deepspeed_config(stage, reduce_scatter=False, **settings) | {"zero_allow_untested_optimizer": True}
    config["gradient_clipping"] = 0.0  # stage 0 would clip the gradient, and the others Muon's update
    config["optimizer"] = {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}}
    return zero.import_deepspeed().initialize(model=model, model_parameters=model.parameters(), config=config)[:2]


def _muon_under_every_stage():
    torch.compiler.set_stance("force_eager")  # Muon would take long to compile
    inputs = torch.linspace(-1, 1, 24).view(4, 6).bfloat16()

    def step(engine, _):
        engine.backward(engine(inputs).float().square().mean())
        engine.step()

    plain = layers().bfloat16()
    plain(inputs).float().square().mean().backward()
    momenta = {f"{name}.momentum_buffer": 0.05 * p.grad.float() for name, p in plain.named_parameters() if p.dim() > 1}
    for stage, settings in [(2, {}), (1, {}), (3, {}), (3, {"save_muon_momentum_buffer_in_memory": True}), (0, {})]:
        job = _muon(stage, **settings)
        step(*job)
        mastercopy.save("muon" if stage == 2 else "own", *job)
        saved = load_file(f"{'muon' if stage == 2 else 'own'}/optimizer.safetensors")
        torch.testing.assert_close({name: saved[name] for name in momenta}, momenta, atol=1e-4, rtol=0.02)
        mastercopy.load("muon", *job)
        mastercopy.save("again", *job)
        assert_same_files("again", "muon")
        step(*job)


def _crossing_engines():
    _under_every_engine()
    _muon_under_every_stage()


def test_one_state_gives_the_same_files_under_every_engine():
    on_ranks(_crossing_engines, 3)
    assert manifest("muon")["optimizer"]["class_name"] == "MuonWithAuxAdam"


class WithExtraState(nn.Linear):
    count = 0

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        self.count = int(state)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars=False)


def test_entries_that_a_module_computes_go_back_through_it():
    model, other = WithExtraState(2, 2), WithExtraState(2, 2)
    model.count = 5
    optimizer, other_optimizer = adam_for(model), adam_for(other)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    mastercopy.save("one", model, optimizer)
    mastercopy.load("one", other, other_optimizer)
    assert_same_tensors(other.state_dict(), model.state_dict())
    assert_same_tensors(other_optimizer.state[other.weight], optimizer.state[model.weight])


@pytest.mark.long
def test_four_times_the_tensors_take_at_most_five_times_as_long():
    def seconds(count):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count // 2)))
        optimizer = adam_for(model)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        start = time.perf_counter()
        mastercopy.save("many", model, optimizer)
        middle = time.perf_counter()
        mastercopy.load("many", model, optimizer)
        return middle - start, time.perf_counter() - middle

    turns = torch.tensor([[seconds(5000), seconds(20000)] for _ in range(5)])
    few, many = turns.median(0).values.tolist()
    print(f"\nSeconds to save, load. 5,000 tensors: {few[0]:.2f}, {few[1]:.2f}. 20,000: {many[0]:.2f}, {many[1]:.2f}.")
    assert many[0] <= 5 * few[0]
    assert many[1] <= 5 * few[1]
