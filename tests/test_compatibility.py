"""The two promises: programs keep working, and stored data keeps opening."""

import pytest

from tests.support import script_of_2021
from tests.support.launch import ROOT, launch
from tests.support.programs import NO_DROPOUT, assert_same_tensors, logged, run_program, weights


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (2, ""), (2, "--model-parallel-size 2"), (2, "--zero-stage 3")])
def test_a_2021_style_script_trains_saves_and_reloads(ranks, flags):
    outcome = launch(script_of_2021.main, ranks, ["--fp16", *flags.split()]).succeeded()
    losses, unbroken, resumed = outcome.values[0]
    assert losses[-1] < losses[0] / 2
    assert resumed == unbroken
    assert_same_tensors(weights("ck/mine/release"), weights("ck/mine/20"))
    assert "('ck/mine', 'release', True, True)" in outcome.output


def test_a_format_1_checkpoint_opens_and_resumes():
    fixture = ROOT / "tests/fixtures/format-1"
    flags = f"--load '{fixture}/2' --train-data '{fixture}/corpus.txt' --split 1,0,0 --train-iters 4 --lr 1e-2 --fp16"
    launch(run_program, 1, "pretrain", f"{flags} --log-interval 1 {NO_DROPOUT}").succeeded()
    assert logged("glm", "loss") == pytest.approx([5.572488, 5.540480], abs=1e-3)  # of the run that saved it
    assert logged("glm", "loss_scale") == [64, 64]
