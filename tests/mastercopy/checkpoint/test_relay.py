"""Moving tensors between the ranks that hold them and the ranks that write or read them."""

import errno
import os
import threading
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mastercopy
from mastercopy.checkpoint import relay, saving, scatter, shares
from mastercopy.checkpoint.split import Split
from mastercopy.checkpoint.streaming import StreamedCheckpoint
from mastercopy.live.state import LiveState
from mastercopy.storage.disk import ChecksummedFile
from tests.support import llamas
from tests.support.engines import Job
from tests.support.launch import launch, on_ranks
from tests.support.programs import (
    assert_same_tensors,
    manifest,
    pretrain,
    pretrain_flags,
    run_each,
    same_bits,
    weights,
)

TP = "--model-parallel-size 2"


@given(st.data())
def test_pieces_of_a_split_are_its_shards_and_their_join(data):
    dim, ranks, stride, most = (data.draw(st.integers(*bounds)) for bounds in ((0, 2), (1, 4), (1, 3), (1, 40)))
    shape = [data.draw(st.integers(1, 4)) for _ in range(3)]
    shape[dim] = data.draw(st.integers(1, 9)) if stride == 1 else shape[dim] * ranks * stride
    whole, split = torch.rand(shape), Split(dim, shape[dim], ranks, stride)
    shards = [split.shard(whole, rank) for rank in range(ranks)]
    for rank, shard in enumerate(shards):
        pieces = list(split.shard_in_pieces(whole, rank, most))
        assert max(map(len, pieces)) <= most
        assert torch.equal(torch.cat(pieces), shard.flatten())
    assert torch.equal(torch.cat(list(split.join_in_pieces(shards, most))), whole.flatten())


def _small_pieces_and_files():
    shares.PIECE_VALUES, saving.MAX_FILE_BYTES = 700, 30_000


def _relayed_and_gathered(layouts):
    _small_pieces_and_files()
    for way in ("relayed --async-save", "gathered"):
        names = [f"--experiment-name {number}-{way}" for number in range(len(layouts))]
        run_each("pretrain", [pretrain_flags(f"{each} {name}", "") for each, name in zip(layouts, names, strict=True)])
        LiveState.holding = lambda *_: None


def test_relayed_shares_give_the_files_of_gathered_tensors():
    """The model comes in bf16, so what is frozen or untrained is marked as widened."""
    llamas.save("llama2", "base", dtype=torch.bfloat16)
    start = "--load-pretrained base --train-iters 2 --eval-iters 0"
    layouts = [
        f"{start} --zero-stage 3 --bf16 --lora-rank 2",
        f"{start} --zero-stage 1 {TP} --fp16 --initial-loss-scale 8 --freeze-transformer --tune-prefix-layers 1",
        f"{start} --fsdp --fsdp-shard-size 2 --bf16 --lr 0",
    ]
    launch(_relayed_and_gathered, 4, layouts).succeeded()
    for number in range(len(layouts)):
        found, wanted = (manifest(f"ck/{number}-{way}/2") for way in ("relayed", "gathered"))
        assert len(wanted["files"]) > 6
        for name in filter(lambda name: ".safetensors" in name, wanted["files"]):
            assert found["files"][name] == wanted["files"][name], (number, name)
        assert set(found["widened"]) == set(wanted["widened"]) >= set(wanted["frozen"])
        assert found["widened"]


def _a_writer_fails():
    write = ChecksummedFile.write

    def patched(file, data):
        if dist.get_rank() == 2 and file._file.tell() > 300:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, data)

    return ChecksummedFile, "write", patched


def _fails_midway(owner, name):
    original, calls = getattr(owner, name), count()

    def patched(*args):
        if dist.get_rank() in (1, 2) and next(calls) == 2:
            raise OSError(errno.EIO, f"{name} broke")
        return original(*args)

    return owner, name, patched


def _a_receiver_has_no_memory():
    room_for = scatter._Scatter._room_for

    def patched(*args):
        if dist.get_rank() == 1 and threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOMEM, "no room")
        return room_for(*args)

    return scatter._Scatter, "_room_for", patched


def _errors_after_faults():
    """A script has no watchdog to end a rank that waits, and may go on after the error."""
    shares.PIECE_VALUES = 5
    errors = []
    for engine in ("fsdp2", "ddp"):
        job = Job(engine).step()
        save, load = (partial(each, engine, job.model, job.optimizer) for each in (mastercopy.save, mastercopy.load))
        for action, fault in [
            (save, _a_writer_fails()),
            (save, _fails_midway(relay.Relay, "_own_piece")),
            (load, _fails_midway(StreamedCheckpoint, "_fill")),
            (load, _fails_midway(mastercopy.live.checks.Written, "of")),
            (load, _a_receiver_has_no_memory()),
        ]:
            save()
            load()  # which orders the optimizer's state as the next load will
            before = job.snapshot()
            with mock.patch.object(*fault), pytest.raises(mastercopy.MastercopyError) as raised:
                action()
            errors.append(str(raised.value))
            load()
            for key, value in job.snapshot().items():
                assert same_bits(*(getattr(each, "_local_tensor", each) for each in (value, before[key])))
    return errors


def test_a_rank_that_fails_midway_leaves_no_other_waiting():
    by_rank = on_ranks(_errors_after_faults, 4)
    assert by_rank[1:] == by_rank[:-1]
    for error, cause in zip(
        by_rank[0], 2 * ["No space", "_own_piece broke", "_fill broke", "of broke", "no room"], strict=True
    ):
        assert cause in error


def _odd_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), nn.Linear(5, 3).half())
    for name, value in {
        "flags": torch.rand(11) > 0.5,
        "scalar": torch.randint(99, ()),
        "nothing": torch.empty(0, 3),
        "waves": torch.randn(3, 3, dtype=torch.complex64),
        "coarse": torch.randn(9).to(torch.float8_e4m3fn),
        "transposed": torch.randn(4, 5).T,
    }.items():
        model.register_buffer(name, value)
    return model


def _odd_tensors_loaded():
    shares.PIECE_VALUES = 4
    mastercopy.save("odd", _odd_model(0))
    with torch.inference_mode():
        model = _odd_model(1 + int(os.environ["RANK"]))
        mastercopy.load("odd", model)
    assert_same_tensors(model.state_dict(), _odd_model(0).state_dict())


def test_tensors_of_any_dtype_and_memory_layout_reach_every_replica():
    on_ranks(_odd_tensors_loaded, 5)
    assert weights("odd")["waves"].dtype == torch.complex64


def test_a_random_start_is_the_same_however_many_ranks_draw_it():
    pretrain("--train-iters 0 --experiment-name alone").succeeded()
    pretrain(f"--train-iters 0 {TP} --zero-stage 2 --bf16", 4, _small_pieces_and_files).succeeded()
    assert_same_tensors(weights("ck/glm/0"), weights("ck/alone/0"))
    assert len(list(Path("ck/glm/0").glob("model-*"))) > 1
