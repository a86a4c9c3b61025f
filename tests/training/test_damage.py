"""A load hashes as it reads, so it finds damage late. No step is ever taken from damaged values."""

import io
import random
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

import generate_samples
import mastercopy
from mastercopy.checkpoint import saving, tensorfile
from mastercopy.errors import CheckpointError, DamagedCheckpoint
from mastercopy.live.state import LiveState
from mastercopy.runtime import ranks
from mastercopy.storage import stored_file
from tests.support.engines import Job
from tests.support.launch import launch, on_ranks
from tests.support.programs import assert_same_tensors, logged, manifest, pretrain, pretrain_flags, run_program
from training import build
from utils import open_source

RUN = "--train-iters 3 --save-interval 1 --eval-iters 0 --resume"


def _flip(path, place, bit=0):
    data = bytearray(path.read_bytes())
    data[place] ^= 1 << bit
    path.write_bytes(data)


def _resume_after_each_flip(layout, count):
    """Half of the flips are in a header, where they may rename a tensor. Return how many engines stayed alive."""
    saving.MAX_FILE_BYTES = 30_000
    rng, modules, alive, build_engine = random.Random(layout), [], [], build.build_engine

    def building(*args):
        alive.append(sum(module() is not None for module in modules))
        engine = build_engine(*args)
        modules.append(weakref.ref(next(engine.model.parameters())))
        return engine

    def damage(name):
        shutil.copytree("ck/whole", f"ck/{name}")
        path = rng.choice(sorted(Path(f"ck/{name}/3").glob("*.safetensors")))
        header = 8 + int.from_bytes(path.read_bytes()[:8], "little")
        _flip(path, rng.randrange(header if name % 2 else path.stat().st_size), rng.randrange(3))

    run_program("pretrain", pretrain_flags(f"{RUN} {layout} --experiment-name whole"))
    build.build_engine = building
    for name in range(count):
        if ranks.rank() == 0:
            damage(name)
        modules.clear()
        run_program("pretrain", pretrain_flags(f"{RUN} {layout} --experiment-name {name}"))
    return alive


@pytest.mark.parametrize(
    ("world", "layout", "count"),
    [
        (2, "--fsdp --bf16", 4),
        (2, "--zero-stage 3 --bf16", 2),
        *(
            pytest.param(world, layout, 40, marks=pytest.mark.long)
            for world, layout in [
                (1, ""),
                (3, ""),
                (3, "--fsdp"),
                (2, "--zero-stage 3"),
                (4, "--zero-stage 1 --model-parallel-size 2"),
            ]
        ),
    ],
)
def test_after_any_flipped_bit_a_resume_goes_back_and_ends_with_the_same_bytes(world, layout, count):
    outcome = launch(_resume_after_each_flip, world, layout, count).succeeded()
    assert outcome.output.count("resuming skips the checkpoint") == outcome.output.count("after iteration 2.") == count
    assert len(outcome.values[0]) > count, "some damage must show only in the load"
    assert not any(map(any, outcome.values)), "the first attempt's model must be freed"
    for name in range(count):
        assert manifest(f"ck/{name}/3")["files"] == manifest("ck/whole/3")["files"]
        assert Path(f"ck/{name}/damaged-1/3").is_dir()


@pytest.mark.parametrize("where", ["values", "name"])
def test_a_damaged_starting_model_is_refused_and_changes_nothing(where):
    pretrain("--train-iters 1").succeeded()
    shutil.copytree("ck/glm/1", "start")
    path = Path("start/model.safetensors")
    _flip(path, -5 if where == "values" else path.read_bytes().index(b"final_layernorm"))
    pretrain("--train-iters 2 --load-pretrained start --overwrite", 2).refused("start/model.safetensors is damaged")
    assert sorted(path.name for path in Path("ck/glm").glob("[!.]*/")) == ["1"]
    assert logged("glm", "iteration") == [1]
    flags = ["--load-pretrained", "start", "--prompt", "a [MASK]"]
    launch(generate_samples.main, 1, flags).refused("start/model.safetensors is damaged")


def _library_load_of_damage():
    job = Job("ddp").step()
    mastercopy.save("ck", job.model, job.optimizer)
    ranks.run_on_rank_0(lambda: _flip(Path("ck/optimizer.safetensors"), -5))
    before = job.step().snapshot()
    with pytest.raises(DamagedCheckpoint, match=r"optimizer\.safetensors is damaged"):
        mastercopy.load("ck", job.model, job.optimizer)
    assert_same_tensors(job.snapshot(), before)


def test_the_library_leaves_a_model_as_it_was_if_the_checkpoint_is_damaged():
    on_ranks(_library_load_of_damage, 2)


def _saved(place, value):
    model = torch.nn.Linear(300, 7)
    for parameter in model.parameters():
        parameter.data.fill_(value)
    mastercopy.save(place, model)
    return model


def test_a_folder_that_is_replaced_or_pruned_after_it_was_opened_still_loads_as_it_was():
    model = _saved("best", 1)
    source = open_source("best", verifies_first=False)
    _saved("best", 2)
    shutil.rmtree("best")
    mastercopy.live.loading.load_weights(LiveState(model), source)
    assert all(parameter.eq(1).all() for parameter in model.parameters())


def test_a_bucket_that_is_replaced_after_it_was_opened_never_loads_as_a_mixture(store, monkeypatch):
    monkeypatch.setattr(stored_file, "_REQUEST_BYTES", 1000)
    model = _saved(f"{store.url}/best", 1)
    source = open_source(f"{store.url}/best", verifies_first=False)
    _saved(f"{store.url}/best", 2)
    with pytest.raises(DamagedCheckpoint):
        mastercopy.live.loading.load_weights(LiveState(model), source)
    mastercopy.live.loading.load_weights(LiveState(model), open_source(f"{store.url}/best", verifies_first=False))
    assert all(parameter.eq(2).all() for parameter in model.parameters())


def test_a_header_is_read_as_safetensors_reads_it_or_is_refused():
    tensors = {"b": torch.rand(3, 2), "a": torch.ones(5, dtype=torch.bool), "none": torch.rand(0), "c": torch.tensor(7)}
    whole, rng = save(tensors, {"by": "the library"}), random.Random(0)
    length = 8 + int.from_bytes(whole[:8], "little")
    for trial in range(2000):
        data = bytearray(whole)
        if trial:
            data[rng.randrange(length)] = rng.choice([*b'0123456789-.,"[]{}', rng.randrange(256)])
        try:
            offset, listed = tensorfile.read_header(io.BytesIO(data).read, len(data), "file")
        except CheckpointError:
            assert trial
            continue
        with suppress(SafetensorError):  # the library also judges the metadata, which nothing here uses
            theirs = load(bytes(data))
            for name, info in tensorfile.infos(listed).items():
                assert (tuple(theirs[name].shape), theirs[name].dtype) == info
                assert tensorfile.tensor_bytes(theirs[name]) == data[offset : offset + info.nbytes]
                offset += info.nbytes
