"""The tests of single kernels and of the model, which take the `device` fixture, on the stand-in."""

import re

import pytest

from tests.gpu.support import on_standin
from tests.support.launch import HAS_REAL_GPU, ROOT


@pytest.mark.gpu
@pytest.mark.skipif(HAS_REAL_GPU, reason="they run in this process, on the real GPU")
def test_the_kernel_and_model_tests_pass_on_the_standin():
    folders = [ROOT / "tests" / name for name in ("fp16", "ops", "model")]
    plugins = "-p", "no:cacheprovider", "-p", "tests.gpu.missing_packages"
    # The other tests with the mark start ranks on the stand-in, and so run in this session already.
    done = on_standin("-m", "pytest", "-q", "-m", "gpu", "-k", "[gpu- or [gpu] or -gpu]", *plugins, *folders)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 40
