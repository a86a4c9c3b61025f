from pathlib import Path

import pytest

from mastercopy import relay, saving
from tests.support.programs import pretrain


def _small_pieces_and_files():
    relay._PIECE_VALUES, relay._PIECES_UNDER_WAY, saving.MAX_FILE_BYTES = 100, 2, 30_000


def _gathered_whole():
    from mastercopy.live.state import LiveState

    _small_pieces_and_files()
    LiveState.runs = lambda *_: []


@pytest.mark.parametrize("stage", [2, 3])
def test_relayed_partitions_give_the_files_of_gathered_tensors(stage):
    flags = f"--train-iters 3 --save-interval 1 --zero-stage {stage} --fp16 --initial-loss-scale 8"
    pretrain(f"{flags} --async-save --experiment-name relayed", 3, _small_pieces_and_files).succeeded()
    pretrain(f"{flags} --experiment-name gathered", 3, _gathered_whole).succeeded()
    files = list(Path("ck/gathered").glob("*/*-of-*.safetensors"))
    assert len(files) > 3 * 4
    for file in files:
        assert file.read_bytes() == Path("ck/relayed", *file.parts[2:]).read_bytes(), file
