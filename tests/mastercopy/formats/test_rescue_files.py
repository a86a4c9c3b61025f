"""Foreign pickles, formats that are only named, and every dtype of safetensors."""

import argparse
import collections
import enum
import functools
import os
import pickle
import random
import resource
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import mastercopy
from mastercopy.errors import CheckpointError, Unsupported
from mastercopy.formats.imports.opening import open_any
from mastercopy.formats.imports.pickles import read_pickle, read_plain_pickle
from mastercopy.formats.imports.unpickling import Placeholder
from tests.support.launch import launch
from tests.support.programs import assert_same_tensors, tool, weights


class Colour(enum.Enum):
    RED = 1


class Settings(dict):
    class Nested(list):
        pass


class Command:
    def __reduce__(self):
        return os.system, ("mkdir was-run",)


FOREIGN = {
    "namespace": argparse.Namespace(lr=0.1),
    "path": Path("out"),
    "enum": Colour.RED,
    "dict": Settings(a=1),
    "nested": Settings.Nested([1, 2]),
    "defaults": collections.defaultdict(list, a=[1]),
    "array": np.arange(3),
    "partial": functools.partial(os.mkdir, "was-run"),
    "module": torch.nn.Linear(2, 2),
    "command": Command(),
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_foreign_objects_become_placeholders_and_tensors_are_read(zipped, protocol):
    whole = torch.randn(4, 6)
    noted = torch.ones(2)
    noted.note = Command()
    tensors = {"whole": whole, "view": whole[1:, ::2].T, "empty": torch.empty(0, 3), "noted": noted}
    tensors |= {"parameter": torch.nn.Parameter(whole.bfloat16()), "small": whole.to(torch.float8_e5m2)}
    plain = {"set": {1, 2}, "rate": np.float64(0.5), "step": np.int32(3), "counts": collections.Counter("aab")}
    content = {"tensors": tensors, "plain": plain, "foreign": FOREIGN}
    torch.save(content, "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    found = read_pickle(Path("a.pt"))
    assert_same_tensors(found["tensors"], tensors)
    assert found["plain"] == plain
    assert all(isinstance(found["foreign"][name], Placeholder) for name in FOREIGN)
    assert not Path("was-run").exists()


def test_a_module_that_a_pickle_names_is_not_imported(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("planted.py").write_text("thing = print")
    Path("a.pkl").write_bytes(pickle.GLOBAL + b"planted\nthing\n" + pickle.EMPTY_TUPLE + pickle.REDUCE + pickle.STOP)
    assert repr(read_plain_pickle(Path("a.pkl"))) == "<planted.thing>"
    assert "planted" not in sys.modules


def _read_damaged_lengths():
    """Give each instruction that takes a length or an index one of a gibibyte, in a file of a few bytes."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for code in range(256):
        Path("a.pkl").write_bytes(pickle.NONE + bytes([code]) + (1 << 30).to_bytes(8, "little"))
        with suppress(CheckpointError):
            read_plain_pickle(Path("a.pkl"))
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 << 10, hex(code)


def test_a_damaged_length_takes_no_memory():
    launch(_read_damaged_lengths, 1).succeeded()
    Path("a.pkl").write_bytes(pickle.dumps([bytearray(b"abc")] * 2, protocol=5))
    assert read_plain_pickle(Path("a.pkl")) == [b"abc"] * 2


def test_a_tensor_that_is_not_read_is_not_passed_over():
    torch.save({"dense": torch.ones(2), "sparse": torch.eye(2).to_sparse()}, "pytorch_model.bin")
    with pytest.raises(Unsupported, match="holds sparse as"):
        open_any("pytorch_model.bin")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_off_file_is_refused(zipped):
    torch.save({"w": torch.ones(100)}, "a.pt", _use_new_zipfile_serialization=zipped)
    for length in range(Path("a.pt").stat().st_size - 1, -1, -37):
        os.truncate("a.pt", length)
        with pytest.raises(CheckpointError, match="damaged"):
            read_pickle(Path("a.pt"))


@pytest.mark.parametrize(
    ("files", "given", "name"),
    [
        ("latest_checkpointed_iteration.txt iter_0000010/mp_rank_00/model_optim_rng.pt", "", "Megatron-LM checkpoint"),
        ("release/mp_rank_00/model_optim_rng.pt", "", "Megatron-LM checkpoint"),
        ("mp_rank_00_001/model_optim_rng.pt", "", "Megatron-LM checkpoint"),
        ("latest_checkpointed_iteration.txt iter_0000010/common.pt", "", "Megatron-LM distributed"),
        (".metadata __0_0.distcp common.pt metadata.json", "", "Megatron-LM distributed"),
        ("config.json model.gguf", "", "GGUF"),
        ("model.gguf", "model.gguf", "GGUF"),
        ("10/_CHECKPOINT_METADATA 10/state/manifest.ocdbt", "", "Orbax"),
        ("config.json flax_model.msgpack", "", "Flax"),
        ("model.ckpt.index model.ckpt.data-00000-of-00001", "", "TensorFlow"),
        ("config.json tf_model.h5", "", "TensorFlow"),
        ("model.nemo", "model.nemo", "NeMo"),
        ("context/io.json weights/common.pt", "", "NeMo"),
        ("epoch=1.ckpt", "epoch=1.ckpt", "Lightning"),
        ("layer_01-model_00-model_states.pt", "", "pipeline"),
        ("__0.metadata __0_0.distcp", "", "without common metadata"),
    ],
)
def test_a_format_that_is_not_read_is_named(files, given, name):
    for file in files.split():
        Path("theirs", file).parent.mkdir(parents=True, exist_ok=True)
        Path("theirs", file).write_text("10")
    with pytest.raises(Unsupported, match=name):
        open_any(str(Path("theirs", given)))


def _is_held(dtype):
    try:
        safetensors.torch.save({"a": torch.zeros(16, dtype=torch.uint8).view(dtype)})
    except (KeyError, ValueError, safetensors.SafetensorError):
        return False
    return True


def module_with(tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def random_bits(dtype, shape):
    count = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(2 if dtype == torch.bool else 64, (count,), dtype=torch.uint8).view(dtype).view(shape)


@pytest.mark.parametrize("seed", range(5))
def test_every_dtype_of_safetensors_survives_every_tool(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype) and "q" not in str(value)}
    dtypes = sorted(filter(_is_held, dtypes), key=str)
    assert len(dtypes) >= 20
    shapes = {dtype: rng.choice([(1,), (3,), (2, 5), (3, 1, 2)]) for dtype in dtypes}
    tensors, others = ({f"t{n}": random_bits(*each) for n, each in enumerate(shapes.items())} for _ in range(2))
    widened = {name: t.float() if t.dtype in (torch.float16, torch.bfloat16) else t for name, t in tensors.items()}

    mastercopy.save("saved", module_with(tensors))
    mastercopy.save("others", module_with(others))
    assert_same_tensors(weights("saved"), widened)
    loaded = module_with(others)
    mastercopy.load("saved", loaded)
    assert_same_tensors(loaded.state_dict(), tensors)

    safetensors.torch.save_file(tensors, "theirs.safetensors")
    tool("import", "theirs.safetensors", "imported")
    tool("export", "imported", "exported", "--format", "safetensors")
    assert_same_tensors(weights("exported"), widened)
    assert tool("inspect", "exported")["not_finite"] == []
    assert tool("diff", "saved", "exported")["identical"] == len(tensors)
    assert len(tool("diff", "saved", "others")["changed"]) > len(tensors) / 2


def test_complex_values_are_compared_and_checked_in_both_parts():
    for name, imaginary in (("a", 1.0), ("b", 4.0), ("c", torch.nan)):
        safetensors.torch.save_file(
            {"z": torch.complex(torch.ones(1), torch.tensor([imaginary]))}, f"{name}.safetensors"
        )
    assert tool("diff", "a.safetensors", "b.safetensors")["changed"]["z"]["max_abs"] == 3
    assert tool("inspect", "c.safetensors")["not_finite"] == ["z"]
