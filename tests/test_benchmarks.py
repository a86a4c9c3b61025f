import subprocess
import sys

import pytest

from tests.support.launch import ROOT


@pytest.mark.long
def test_the_benchmarks_run_on_a_small_model(shared, tmp_path):
    flags = ["--layers", "1", "--width", "128", "--turns", "1", "--no-compile", "--plot", tmp_path / "speed.png"]
    command = [sys.executable, "-m", "benchmarks", *flags, "--superglue", shared / "data/superglue"]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.count("| Range |") == 20
    assert (tmp_path / "speed.png").stat().st_size
