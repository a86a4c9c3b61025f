import errno
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mastercopy.checkpoint import relay, saving
from mastercopy.storage.disk import ChecksummedFile
from tests.support.programs import pretrain


def _small_pieces_and_files():
    relay._PIECE_VALUES, saving.MAX_FILE_BYTES = 100, 30_000


def _gathered_whole():
    from mastercopy.live.state import LiveState

    _small_pieces_and_files()
    LiveState.flat_slices = lambda *_: []


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.long), 3])
def test_relayed_partitions_give_the_files_of_gathered_tensors(stage):
    flags = f"--train-iters 3 --save-interval 1 --zero-stage {stage} --fp16 --initial-loss-scale 8"
    pretrain(f"{flags} --async-save --experiment-name relayed", 3, _small_pieces_and_files).succeeded()
    pretrain(f"{flags} --experiment-name gathered", 3, _gathered_whole).succeeded()
    files = list(Path("ck/gathered").glob("*/*-of-*.safetensors"))
    assert len(files) > 3 * 4
    for file in files:
        assert file.read_bytes() == Path("ck/relayed", *file.parts[2:]).read_bytes(), file


def _a_writer_fails():
    _small_pieces_and_files()
    write = ChecksummedFile.write

    def patched(file, data):
        if dist.get_rank() == 1 and file._file.tell() > 5000:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, data)

    ChecksummedFile.write = patched


def _a_sender_fails():
    _small_pieces_and_files()
    send, calls = dist.send, count()

    def patched(*args):
        if dist.get_rank() == 1 and next(calls) == 3:
            raise torch.OutOfMemoryError("out of memory")
        send(*args)

    dist.send = patched


def test_a_sender_that_fails_midway_leaves_no_writer_waiting():
    pretrain("--train-iters 1 --zero-stage 3", 2, _a_sender_fails).refused("rank 1 failed", "out of memory")
    assert not Path("ck/glm/1").exists()


def test_a_writer_that_fails_midway_leaves_no_sender_waiting():
    pretrain("--train-iters 1 --zero-stage 3", 3, _a_writer_fails).refused("No space left", "rank 1")
