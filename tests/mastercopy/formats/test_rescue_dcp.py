"""`torch.distributed.checkpoint` folders. The reference is PyTorch's own gathering of the live state."""

import json
import os
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import mastercopy
from mastercopy.errors import CheckpointError, DamagedCheckpoint
from mastercopy.formats.imports.opening import open_any
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_tensors, manifest, moments, tool, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Model(torch.nn.Module):
    """A model with a tied head, in which some ranks get no row of `small`."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words = torch.nn.Embedding(11, 5)
        self.frozen = torch.nn.Linear(5, 5).requires_grad_(False)
        self.small = torch.nn.Linear(5, 1)
        self.head = torch.nn.Linear(5, 11)
        self.head.weight = self.words.weight
        self.register_buffer("count", torch.tensor(seed))

    def forward(self, ids):
        hidden = self.frozen(self.words(ids))
        return (self.head(hidden) * self.small(hidden)).square().mean()


def adam_for(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def trained(model, optimizer=None):
    optimizer = optimizer or adam_for(model)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(11)).backward()
        optimizer.step()
    return model, optimizer


def _save_layouts(engine, model, optimizer):
    state, optimizer_state = get_state_dict(model, optimizer)
    _, flat = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    layouts = {
        "nested": {"model": state, "optimizer": optimizer_state, "step": 2, "path": Path("foreign")},
        "app": {"app": {"model": state, "optim": optimizer_state}},
        "titan": {**state, "optimizer": flat, "train_state": {"step": torch.tensor(2)}},
        "trainer/pytorch_model_fsdp_0": {"model": state},
        "trainer/optimizer_0": {"optimizer": optimizer_state},
    }
    for layout, content in layouts.items():
        dcp.save(content, checkpoint_id=f"{engine}-{layout}")
    whole = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        torch.save(whole, f"{engine}.pt")
        Path(f"{engine}-trainer/trainer_state.json").write_text('{"global_step": 2}')
        Path(f"{engine}-trainer/config.json").write_text("{}")


def _save_all(folder):
    os.chdir(folder)
    _save_layouts("plain", *trained(Model()))
    _save_layouts("fsdp2", *trained(fully_shard(Model(), mesh=init_device_mesh("cpu", (4,)))))
    wrapped = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"), use_orig_params=True)
    _save_layouts("fsdp1", *trained(wrapped))
    mesh = init_device_mesh("cpu", (2, 2))
    placements = {"blocks": [Shard(0), Shard(1)], "replicas": [Replicate(), Shard(2)], "twice": [Shard(0), Shard(0)]}
    whole = torch.arange(105.0).view(3, 5, 7)
    dcp.save({name: distribute_tensor(whole, mesh, how) for name, how in placements.items()}, checkpoint_id="grid")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    on_ranks(_save_all, 4, folder)
    return folder


@pytest.mark.parametrize("layout", ["nested", "app", "titan", "trainer"])
@pytest.mark.parametrize("engine", ["plain", "fsdp1", "fsdp2"])
def test_an_import_has_the_gathered_state_and_loads(saved, engine, layout):
    folder = saved / f"{engine}-{layout}"
    assert tool("import", folder, "rescued")["unread_state"] == []
    state, optimizer_state = torch.load(saved / f"{engine}.pt")
    assert_same_tensors(weights("rescued"), {name: value for name, value in state.items() if name != "head.weight"})
    wanted = {f"{name}.{key}": each[key] for name, each in optimizer_state["state"].items() for key in each}
    assert_same_tensors(moments("rescued"), {name: value for name, value in wanted.items() if "step" not in name})
    assert manifest("rescued")["optimizer_scalars"]["words.weight"] == {"step": 2}
    assert [group["lr"] for group in manifest("rescued")["optimizer"]["groups"]] == [0.01]
    assert tool("inspect", folder)["step"] == (None if layout == "app" else 2)
    assert tool("verify", folder)["whole"]
    model = Model(1)
    mastercopy.load("rescued", model, adam_for(model))
    assert_same_tensors(model.state_dict(), state)


def test_chunks_are_joined_along_any_dimensions(saved):
    tool("export", saved / "grid", "whole", "--format", "safetensors")
    whole = torch.arange(105.0).view(3, 5, 7)
    assert_same_tensors(weights("whole"), dict.fromkeys(("blocks", "replicas", "twice"), whole))


def test_what_is_not_imported_is_named():
    model, optimizer = trained(Model().bfloat16())
    dcp.save(
        {"model": model.state_dict(), "ema": {"w": torch.ones(2)}, "optim": optimizer.state_dict()}, checkpoint_id="a"
    )
    result = tool("import", "a", "rescued")
    assert {"ema.w", "optim.state.0.exp_avg"} <= set(result["unread_state"])
    assert ("words.weight" in result["widened"], result["has_optimizer"]) == (True, False)
    dcp.save({"left": {"w": torch.ones(2)}, "right": {"w": torch.zeros(2)}}, checkpoint_id="b")
    assert list(open_any("b").tensors) == ["left.w", "right.w"]


def _states(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_an_import_continues_with_all_that_its_groups_held(kind):
    def build(seed):
        model = Model(seed)
        optimizer = kind([{"params": [p for p in model.parameters() if p.requires_grad], "layer_id": 3}], lr=0.01)
        cycles = kind is torch.optim.AdamW
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 9, cycle_momentum=cycles)

    first, second = build(0), build(1)
    trained(*first[:2])
    first[2].step()
    other = torch.nn.Linear(2, 2)
    others = {"ema": {"w": torch.ones(2)}, "critic_optimizer": _states(other, adam_for(other))["optimizer"]}
    dcp.save(_states(*first[:2]) | others, checkpoint_id="a")
    assert tool("import", "a", "rescued")["unread_state"] == ["critic_optimizer", "ema.w"]
    mastercopy.load("rescued", *second[:2])
    second[2].load_state_dict(first[2].state_dict())
    assert_same_tensors(trained(*second[:2])[0].state_dict(), trained(*first[:2])[0].state_dict())


def test_a_critics_optimizer_is_never_taken_for_the_models():
    model, optimizer = trained(Model())
    ours, critic = _states(model, optimizer), _states(*trained(Model(1)))
    beside = {"critic": critic["model"], "critic_optimizer": critic["optimizer"]}
    layouts = {
        "beside": (ours | beside, None),
        "inside": (ours | {"critic": critic}, None),
        "unclear": (ours | {"another": critic["optimizer"]}, "without an optimizer"),
        "only": ({"model": ours["model"], "critic": critic}, "without an optimizer"),
        "numbered": (ours | beside | {"optimizer": optimizer.state_dict()}, "without an optimizer"),
        "half": (ours | {"second": optimizer.state_dict()}, "lacks second.state"),
    }
    for layout, (content, refusal) in layouts.items():
        dcp.save(content, checkpoint_id=layout)
        assert tool("import", layout, f"from-{layout}")["unread_state"]
        other = Model(2)
        loaded = adam_for(other)
        with pytest.raises(CheckpointError, match=refusal) if refusal else nullcontext():
            mastercopy.load(f"from-{layout}", other, loaded)
            assert_same_tensors(loaded.state[other.small.weight], optimizer.state[model.small.weight])


def test_numbered_state_is_read_where_the_optimizer_knows_the_names():
    model = Model()
    _, optimizer = trained(model, torch.optim.AdamW(model.named_parameters()))
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id="named")
    found = open_any("named").read_moment("small.weight", "exp_avg")
    assert torch.equal(found, optimizer.state[model.small.weight]["exp_avg"])


def _drop_chunk(metadata):
    metadata.state_dict_metadata["blocks"].chunks.pop()


def _widen_chunk(metadata):
    min(metadata.state_dict_metadata["blocks"].chunks, key=lambda chunk: chunk.offsets).sizes = torch.Size([3, 3, 7])


def _point_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../corpus.txt"


def _compress(metadata):
    next(iter(metadata.storage_data.values())).transform_descriptors = ["stream.zstd/1"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_drop_chunk, "chunks of blocks"),
        (_widen_chunk, "chunks of blocks"),
        (_point_outside, "corpus.txt', which is not a file of its own folder"),
        (_compress, "stream.zstd"),
    ],
)
def test_metadata_that_makes_no_whole_tensor_is_refused(saved, change, message):
    shutil.copytree(saved / "grid", "copy")
    metadata = dcp.FileSystemReader("copy").read_metadata()
    change(metadata)
    Path("copy/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match=message):
        open_any("copy")


@pytest.mark.parametrize("name", ["__2_0.distcp", ".metadata"])
def test_a_missing_or_cut_off_file_is_named(saved, name):
    shutil.copytree(saved / "grid", "copy")
    os.truncate(f"copy/{name}", 200)
    with pytest.raises(CheckpointError, match=f"{name} is (cut off|damaged)"):
        open_any("copy")
    Path("copy", name).unlink()
    with pytest.raises(DamagedCheckpoint, match=f"{name} is missing"):
        open_any("copy")


def test_a_flipped_bit_is_noticed():
    values = torch.arange(8.0)
    dcp.save({"w": values}, checkpoint_id="a")
    file = Path("a/__0_0.distcp")
    file.write_bytes(file.read_bytes().replace(values.numpy().tobytes(), (values + 1).numpy().tobytes()))
    assert "__0_0.distcp is damaged" in json.dumps(tool("inspect", "a"))
