"""The two promises: programs keep working, and stored data keeps opening."""

import pytest

from tests.support import script_of_2021
from tests.support.launch import launch
from tests.support.programs import assert_same_tensors, weights


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (2, ""), (2, "--model-parallel-size 2"), (2, "--zero-stage 3")])
def test_a_2021_style_script_trains_saves_and_reloads(ranks, flags):
    outcome = launch(script_of_2021.main, ranks, ["--fp16", *flags.split()]).succeeded()
    losses, unbroken, resumed = outcome.values[0]
    assert losses[-1] < losses[0] / 2
    assert resumed == unbroken
    assert_same_tensors(weights("ck/mine/release"), weights("ck/mine/20"))
    assert "('ck/mine', 'release', True, True)" in outcome.output
