"""A load restores all that an optimizer holds, in its own form, or refuses."""

import json
import logging
import time
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim import lr_scheduler

import mastercopy
from mastercopy import CheckpointError
from mastercopy.live import param_groups, zero
from tests.mastercopy.test_checkpoints import Tied, adam_for, train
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


def test_what_the_program_has_changed_stays_and_is_logged(caplog, capsys):
    model = Tied()
    optimizer = adam_for(model)
    train(model, optimizer)
    optimizer.param_groups[0]["betas"] = (0.5, 0.6)
    mastercopy.save("one", model, optimizer)
    groups = [{"params": model.words.parameters()}, {"params": model.norm.parameters(), "weight_decay": 0.0}]
    other = torch.optim.AdamW(groups, lr=0.5)
    with caplog.at_level(logging.WARNING, "mastercopy"):
        mastercopy.load("one", model, other)
    found = [(group["lr"], group["betas"], group["weight_decay"]) for group in other.param_groups]
    assert found == [(0.5, (0.5, 0.6), 0.01), (0.5, (0.5, 0.6), 0.0)]
    assert "another lr, weight_decay" in caplog.text
    assert not capsys.readouterr().out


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
@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        partial(lr_scheduler.StepLR, step_size=2),
        partial(lr_scheduler.CosineAnnealingLR, T_max=9, eta_min=0.01),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
        partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.3], total_steps=9),
    ],
)
def test_a_schedule_goes_on_whether_it_is_loaded_or_replayed(kind, replays):
    def step(model, optimizer, scheduler):
        train(model, optimizer)
        scheduler.step()

    first, second = _scheduled(kind), _scheduled(kind)
    for _ in range(3):
        step(*first)
    mastercopy.save("one", *first[:2])
    mastercopy.load("one", *second[:2])
    if replays:
        for _ in range(3):
            second[2].step()
    else:
        second[2].load_state_dict(first[2].state_dict())
    for _ in range(2):
        step(*first)
        step(*second)
    assert _rates(second[1]) == _rates(first[1])
    assert_same_tensors(first[0].state_dict(), second[0].state_dict())


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("norm_rate", "replayed", "wanted"), [(0.3, 0, [0.1, 0.3]), (0.3, 3, [0.0125, 0.0375]), (0.7, None, [0.025, 0.7])]
)
def test_a_schedule_that_the_program_starts_or_changes_is_its_own(norm_rate, replayed, wanted, caplog):
    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    first, second = _scheduled(halving), _scheduled(halving, norm_rate)
    for _ in range(2):
        train(*first[:2])
        first[2].step()
    mastercopy.save("one", *first[:2])
    mastercopy.load("one", *second[:2])
    if replayed is None:
        second[2].load_state_dict(first[2].state_dict())
    for _ in range(replayed or 0):
        second[2].step()
    train(*second[:2])
    assert _rates(second[1]) == wanted
    assert "another rate than was saved" in caplog.text


def test_a_rate_that_the_load_replaces_is_reported(caplog):
    # Without a scheduler, nothing tells whether the saved run began with another rate or came to it.
    mastercopy.save("by-hand", *_scheduled(id)[:2])
    model, optimizer, _ = _scheduled(id, norm_rate=0.7)
    mastercopy.load("by-hand", model, optimizer)
    assert (_rates(optimizer), "takes the saved lr" in caplog.text) == ([0.1, 0.3], True)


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
        (torch.optim.Adam, partial(torch.optim.Adam, amsgrad=True)),
        (partial(torch.optim.Adam, amsgrad=True), torch.optim.Adam),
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


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@given(_VALUES)
def test_a_groups_values_survive_json(value):
    stored = json.loads(json.dumps(param_groups.encode({"key": value})))
    assert repr(param_groups._decode(stored["key"], torch.device("cpu"))) == repr(value)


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
