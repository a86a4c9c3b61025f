import gc
import os
import random
import sys
from contextlib import closing, nullcontext, suppress

import pytest
import torch

from mastercopy.runtime.device import current_device, has_gpu
from tests.support import fork_servers, s3
from tests.support.launch import QUICK_START, ROOT
from tests.support.programs import write_lines

with suppress(ModuleNotFoundError):  # `make test-gpu` does without
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
    settings.load_profile("quick")

# Ranks outnumber the cores. A gloo thread that preempts the holder of its lock would spin for a whole time slice.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Some containers forbid bytecode files, and thousands of processes would each compile what they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

os.environ["PYTHONPATH"] += f"{os.pathsep}{QUICK_START}"

# Page faults take a fifth of a small rank's time, and DeepSpeed's buckets alone cause 20,000 without huge pages.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

# Some containers turn TF32 on, and the tests hold fp32 to its own precision.
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
torch.set_float32_matmul_precision("highest")

# No test may reach a real store, or look for real credentials.
for variable in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "MASTERCOPY_STAGING"))]:
    del os.environ[variable]
os.environ |= s3.ENVIRONMENT

WORDS = "the a river boat night field water rose slept was were tied gone brown village church by in to and".split()  # noqa: SIM905


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(2, 5))) + "."


def write_data(folder):
    rng = random.Random(0)
    documents = [" ".join(sentence(rng) for _ in range(rng.randint(1, 6))) for _ in range(80)]
    (folder / "corpus.txt").write_text("\n".join(documents) + "\n")
    labels = {"entailment": "so", "contradiction": "not", "neutral": "maybe"}
    for split, count in (("train", 21), ("val", 10)):
        chosen = enumerate(rng.choices(list(labels), k=count))
        rows = [
            {"premise": f"{labels[x]} {sentence(rng)}", "hypothesis": sentence(rng), "label": x, "idx": i}
            for i, x in chosen
        ]
        write_lines(folder / "cb" / f"{split}.jsonl", rows)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tokenised corpora go to a scratch folder, while downloaded models stay where they are."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    """Each test runs in its own folder, which holds corpus.txt and a small CB."""
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("the recorded outputs and public data sets in ../shared are absent")
    return folder


@pytest.fixture(scope="session")
def moto_port():
    import moto.server  # noqa: F401  (its absence would otherwise show only as a server that does not answer)

    with s3.moto() as port:
        yield port


@pytest.fixture
def store(request, monkeypatch, tmp_path):
    """An empty bucket on 127.0.0.1: moto's, or SeaweedFS's for a test that is parametrized so."""
    is_moto = getattr(request, "param", "moto") == "moto"
    with nullcontext(request.getfixturevalue("moto_port")) if is_moto else s3.seaweedfs(tmp_path / "weed") as port:
        monkeypatch.setenv("MASTERCOPY_STAGING_DIR", "disk")  # each node's working folder has one
        with closing(s3.Store(port, monkeypatch)) as opened:
            yield opened


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        fork_servers.use_the_controllers()
    elif getattr(config.option, "numprocesses", None):
        fork_servers.start_for_workers()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests live to the end, so Python's collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on the CPU, and on the GPU if there is one.

    Where there is none, `tests/gpu/test_kernels.py` runs pytest again on the stand-in.
    """
    if "device" in metafunc.fixturenames:
        gpus = [pytest.param(current_device(), id="gpu", marks=pytest.mark.gpu)] if has_gpu() else []
        metafunc.parametrize("device", [pytest.param(torch.device("cpu"), id="cpu"), *gpus])
