"""A load gives back `extra` with its types and each rank's buffers, and loads all that `load_state_dict` does."""

import json
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization

import mastercopy
from mastercopy import CheckpointError
from mastercopy.checkpoint import values
from tests.support.engines import deepspeed_config
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_tensors, manifest

_KEYS = (
    st.text() | st.integers() | st.none() | st.tuples(st.booleans()) | st.sampled_from(["mastercopy_tagged", "dict"])
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner),
    max_leaves=8,
)


@given(_VALUES)
def test_values_survive_json(value):
    assert repr(values.unpack(json.loads(json.dumps(values.pack(value))))) == repr(value)


def test_extra_comes_back_with_its_types():
    model = nn.Linear(2, 2)
    extra = {
        "recent": deque([torch.half], maxlen=3),
        "counts": Counter({4: 1, 6: 2}),
        "ordered": OrderedDict(b={3}, a=frozenset("x")),
        "tensors": [torch.tensor(1 / 3, dtype=torch.bfloat16), torch.empty(0, 3), torch.tensor([[True]])],
        "numpy": [np.float32(0.1), np.float64(0.1), np.bool_(True), np.zeros((2, 0), np.int8)],
        "random": (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()),
    }
    mastercopy.save("one", model, extra=extra)
    assert repr(mastercopy.load("one", model)) == repr(extra)
    mastercopy.save("one", model, extra={"epoch": [1, 0.5]})
    assert manifest("one")["record"]["extra"] == {"epoch": [1, 0.5]}


@pytest.mark.parametrize(
    "value", [defaultdict(int), namedtuple("Point", "x")(1), Path(), nn.Parameter(torch.ones(1)), torch.zeros(1 << 23)]
)
def test_extra_that_would_change_is_refused(value):
    with pytest.raises(CheckpointError, match="`extra` would not come back as it was given"):
        mastercopy.save("one", nn.Linear(2, 2), extra=[value])
    assert not Path("one").exists()


class WithMemory(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.total = self.memory.sum().item()

    def __init__(self, start=0):
        super().__init__(2, 2)
        self.register_buffer("memory", torch.full((3,), float(start)))


def _saving_what_each_rank_has():
    from mastercopy.live.zero import import_deepspeed

    rank = dist.get_rank()
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(2)
    norm.running_mean += rank
    mastercopy.save("statistics", norm, extra={"position": rank})
    mastercopy.save("memory", WithMemory(rank + 1))
    norm, model = nn.BatchNorm1d(2), WithMemory()
    assert mastercopy.load("statistics", norm) == {"position": rank}
    assert norm.running_mean.tolist() == [rank] * 2
    optimizer = torch.optim.AdamW(model.parameters())
    engine = import_deepspeed().initialize(model=model, optimizer=optimizer, config=deepspeed_config(3))[0]
    mastercopy.load("memory", engine)
    assert (model.memory.tolist(), model.total) == ([rank + 1] * 3, 3 * (rank + 1))


def _loading_on_other_ranks():
    norm = nn.BatchNorm1d(2)
    norm.running_mean += 7
    with pytest.raises(CheckpointError, match=r"gave its own `extra`\. Load it on 2 ranks, or choose one"):
        mastercopy.load("statistics", norm)
    assert norm.running_mean.all()
    assert mastercopy.load("statistics", norm, extra_of_rank=1) == {"position": 1}
    assert not norm.running_mean.any()
    with pytest.raises(CheckpointError, match=r"each of the 2 ranks .* had its own memory, so it loads on 2 ranks"):
        mastercopy.load("memory", WithMemory())


def test_what_differs_among_the_ranks_comes_back_on_each_or_is_refused(caplog):
    on_ranks(_saving_what_each_rank_has, 2)
    on_ranks(_loading_on_other_ranks, 3)
    assert mastercopy.load("statistics", nn.BatchNorm1d(2)) == {"position": 0}
    with pytest.raises(CheckpointError, match="from 0 to 1"):
        mastercopy.load("statistics", nn.BatchNorm1d(2), extra_of_rank=2)
    model = WithMemory()
    mastercopy.load("memory", model)
    assert (model.memory.tolist(), "takes rank 0's" in caplog.text) == ([1, 1, 1], True)


def _for_quantisation():
    model = nn.Sequential(nn.Linear(4, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class Renamed(nn.Module):
    """It reads its older name for the weight, keeps a count in a dict, and caches what it derives from the weight."""

    def __init__(self, name="weight"):
        super().__init__()
        self.register_parameter(name, nn.Parameter(torch.randn(4)))
        self.bias = nn.Parameter(torch.randn(4))
        self.register_buffer("doubled", torch.zeros(4), persistent=False)
        self.seen = {}

    def forward(self, inputs):
        self.seen[len(inputs)] = ("rows", inputs.sum().item())

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state

    def _load_from_state_dict(self, entries, prefix, *rest):
        if f"{prefix}gamma" in entries:
            entries[f"{prefix}weight"] = entries.pop(f"{prefix}gamma")
        super()._load_from_state_dict(entries, prefix, *rest)
        self.doubled = 2 * self.bias.detach()


class Migrating(nn.Linear):
    """It clears itself before a load, and halves the weight of its first version. Its extra state changes its form."""

    def __init__(self, version):
        super().__init__(4, 2)
        self._version, self.seen = version, None
        self.dummy = nn.Parameter(torch.empty(0))

    def forward(self, inputs):
        self.seen = inputs.flatten().tolist()

    def get_extra_state(self):
        return self.seen and torch.tensor(self.seen)

    def set_extra_state(self, state):
        self.seen = state.tolist()

    def _load_from_state_dict(self, entries, prefix, metadata, *rest):
        self.reset_parameters()
        entries[f"{prefix}weight"] = entries[f"{prefix}weight"] / (2 if metadata["version"] == 1 else 1)
        super()._load_from_state_dict(entries, prefix, metadata, *rest)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        (_for_quantisation, _for_quantisation),
        (lambda: nn.LazyLinear(2), lambda: nn.LazyLinear(2)),
        (Renamed, Renamed),
        (lambda: Migrating(1), lambda: Migrating(2)),
        (lambda: Migrating(2), lambda: Migrating(2)),
        (lambda: Renamed("gamma"), Renamed),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 2)), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))),
    ],
)
def test_whatever_load_state_dict_loads_we_load(saving, loading):
    trained, ours, theirs = saving(), loading(), loading()
    trained(torch.randn(3, 4))
    theirs.load_state_dict(trained.state_dict())
    mastercopy.save("one", trained)
    mastercopy.load("one", ours)
    for listing in (nn.Module.named_parameters, nn.Module.named_buffers):
        assert_same_tensors(dict(listing(ours)), dict(listing(theirs)))
    assert getattr(ours, "seen", None) == getattr(theirs, "seen", None)


def test_a_model_with_load_hooks_that_does_not_fit_is_refused_unchanged():
    mastercopy.save("one", Renamed("beta"))
    model = Renamed()
    before = {name: value.clone() for name, value in model.named_parameters()}
    with pytest.raises(CheckpointError, match="missing: weight; unexpected: beta"):
        mastercopy.load("one", model)
    assert_same_tensors(dict(model.named_parameters()), before)
