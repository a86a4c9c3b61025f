import json
import math
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file
from torch import nn

import mastercopy
from fp16 import FP16_Module
from mastercopy import CheckpointError
from mastercopy.checkpoint import saving, tensorfile
from mastercopy.checkpoint.source import TensorInfo
from mastercopy.live import zero
from mastercopy.runs.folder import RunFolder
from mastercopy.runs.store import TRACKER
from mastercopy.storage import manifest
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_tensors, pretrain, same_bits, weights


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.frozen, self.norm, self.head = (
            nn.Embedding(11, 5),
            nn.Linear(5, 5),
            nn.LayerNorm(5),
            nn.Linear(5, 11),
        )
        self.head.weight = self.words.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("count", torch.tensor(seed))

    def forward(self, ids):
        return self.head(self.norm(self.frozen(self.words(ids)))).float().square().mean()


def adam_for(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(11)).backward()
    optimizer.step()


def test_a_saved_run_continues_exactly(monkeypatch):
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 250)
    model, other = Tied(), Tied(1)
    optimizer, other_optimizer = adam_for(model), adam_for(other)
    train(model, optimizer)
    mastercopy.save("one", model, optimizer, extra={"epoch": 3})
    assert mastercopy.load("one", other, other_optimizer) == {"epoch": 3}
    index = json.loads(Path("one/model.safetensors.index.json").read_text())["weight_map"]
    assert index["words.weight"] == "model-00001-of-00002.safetensors"
    assert load_file(f"one/{index['count']}")["count"].dtype == torch.int64
    train(model, optimizer)
    train(other, other_optimizer)
    assert_same_tensors(other.state_dict(), model.state_dict())


def _tied_under_deepspeed(stage, precision):
    model = Tied()
    wanted = {name: value.clone() for name, value in model.state_dict().items()}
    mastercopy.save("start", model)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000}}
    config |= {precision: {"enabled": True} | ({"loss_scale": 1} if precision == "fp16" else {})} if precision else {}
    engine, *_ = zero.import_deepspeed().initialize(model=model, optimizer=adam_for(model), config=config)
    mastercopy.load("start", engine)
    assert_same_tensors(mastercopy.fp32_state_dict(engine), wanted)
    engine.backward(engine(torch.arange(11, device=engine.device)))
    engine.step()
    mastercopy.save("end", engine, engine.optimizer)
    assert model.head.weight is model.words.weight


@pytest.mark.parametrize("precision", ["", "fp16", "bf16"])
@pytest.mark.parametrize("stage", range(4))
def test_tied_weights_stay_tied_under_deepspeed(stage, precision):
    on_ranks(_tied_under_deepspeed, 2, stage, precision)
    assert manifest.read(Path("end"))["ties"] == {"head.weight": "words.weight"}
    start, end = weights("start"), weights("end")
    assert {name for name in end if same_bits(start[name], end[name])} == {"frozen.weight", "frozen.bias", "count"}


def test_half_weights_without_masters_are_marked_as_widened(caplog):
    mastercopy.save("half", Tied().half())
    assert "words.weight" in manifest.read(Path("half"))["widened"]
    assert "only half-precision values" in caplog.text
    model = FP16_Module(Tied())
    mastercopy.save("exact", model)
    assert manifest.read(Path("exact"))["widened"] == []
    mastercopy.load("half", model)
    mastercopy.save("again", model)
    assert "words.weight" in manifest.read(Path("again"))["widened"]


def test_values_that_are_not_finite_are_never_published():
    model = Tied()
    mastercopy.save("one", model)
    model.norm.bias.data[2] = math.nan
    with pytest.raises(CheckpointError, match=r"norm\.bias holds NaN"):
        mastercopy.save("one", model)
    mastercopy.load("one", model)
    assert_same_tensors(model.state_dict(), Tied().state_dict())


def test_loading_is_strict():
    mastercopy.save("one", nn.ModuleDict({"a": nn.Linear(2, 3), "b": nn.Linear(2, 2, bias=False)}))
    with pytest.raises(
        CheckpointError, match=r"missing: c.weight; unexpected: b.weight; wrong shape: a.weight is \[3, 2\]"
    ):
        mastercopy.load("one", nn.ModuleDict({"a": nn.Linear(4, 3), "c": nn.Linear(2, 2, bias=False)}))


def test_other_peoples_files_are_left_alone():
    with pytest.raises(CheckpointError, match="holds other files"):
        mastercopy.save("cb", Tied())
    mastercopy.save("one", Tied())
    Path("one/notes.txt").write_text("mine")
    mastercopy.save("one", Tied(1))
    assert Path("one/notes.txt").read_text() == "mine"
    assert weights("one")["count"] == 1


def test_pruning_leaves_a_linked_checkpoint_alone():
    for path in ("elsewhere", "run/2", "run/3"):
        mastercopy.save(path, Tied())
    Path("run/1").symlink_to("../elsewhere")
    RunFolder(Path("run")).prune(1, "3")
    assert RunFolder(Path("run")).tags() == ["1", "3"]
    assert weights("run/1")["count"] == 0


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(JSON_VALUES, st.integers(0), st.integers(0, 7))
def test_a_manifest_gives_back_any_record_and_notices_any_flipped_bit(record, place, bit):
    content = {"files": {}, "ties": {}, "buffers": [], "frozen": [], "widened": [], "optimizer_scalars": {}}
    data = bytearray(manifest.encode(content | {"record": {"extra": record}}))
    Path(manifest.FILE_NAME).write_bytes(data)
    assert manifest.read(Path())["record"] == {"extra": record}
    data[place % len(data)] ^= 1 << bit
    Path(manifest.FILE_NAME).write_bytes(data)
    with pytest.raises(CheckpointError):
        manifest.read(Path())


def test_nothing_points_outside_its_folder():
    mastercopy.save("run/1", Tied())
    Path("run", TRACKER).write_text("../cb")
    with pytest.raises(CheckpointError, match="not a checkpoint in that folder"):
        mastercopy.load("run", Tied())
    content = manifest.read(Path("run/1"))
    content["files"]["../../corpus.txt"] = {}
    Path("run/1/manifest.json").write_bytes(manifest.encode(content))
    with pytest.raises(CheckpointError, match="not a file of its own folder"):
        mastercopy.load("run/1", Tied())


def test_every_flipped_bit_and_truncation_is_caught():
    from utils import open_source

    pretrain("--train-iters 1 --tokenizer-type BertWordPieceTokenizer --hidden-size 4").succeeded()
    files, rng = sorted(Path("ck/glm/1").iterdir()), random.Random(0)
    assert len(files) == 5
    for trial in range(100):
        path = files[trial % len(files)]
        whole = path.read_bytes()
        place = rng.randrange(len(whole))
        flipped = whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
        path.write_bytes(flipped if trial % 3 else whole[:place])
        with pytest.raises(CheckpointError, match=path.name):
            open_source("ck/glm")
        path.write_bytes(whole)
    assert open_source("ck/glm").record["iteration"] == 1


@given(
    st.dictionaries(
        st.text("ab.\u00e9", min_size=1),
        st.tuples(
            st.lists(st.integers(0, 3), max_size=3),
            st.sampled_from([torch.float32, torch.int64, torch.bool, torch.bfloat16]),
        ),
    )
)
def test_the_safetensors_library_reads_what_we_stream(described):
    tensors = {name: (torch.rand(shape) * 3).to(dtype) for name, (shape, dtype) in described.items()}
    infos = {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    (order,) = tensorfile.shard_files("model", infos, 1 << 20).values()
    data = tensorfile.header({name: infos[name] for name in order}) + b"".join(
        tensorfile.tensor_bytes(tensors[name]) for name in order
    )
    assert_same_tensors(load(data), tensors)
