"""fp32 products on oneDNN. They are forced on any x86 processor, so that every machine tests them."""

import random
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from commands.selftest import kernels
from ops import dispatch
from ops.cpu import onednn
from tests.gpu.support import SHAPE
from tests.support import spies, zoo
from tests.support.exact import assert_same_runs, run
from tests.support.programs import NO_DROPOUT, assert_same_files, logged, moments, pretrain_flags, relative_error

pytestmark = pytest.mark.skipif(
    not dispatch._HAS_ONEDNN or dispatch._CPU_FEATURES.get("amx_tile"), reason="oneDNN is absent, or rounds with AMX"
)


class _Products(TorchDispatchMode):
    """Counts the large products, by the library that they are sent to."""

    def __init__(self):
        super().__init__()
        self.counts = {"oneDNN": 0, "MKL": 0}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        sizes = [each.numel() for each in args if isinstance(each, torch.Tensor)]
        if name in ("mm", "addmm", "addmm_", "_linear_pointwise") and max(sizes) >= 1 << 14:
            is_onednn = name == "_linear_pointwise" or torch.backends.mkldnn.matmul.fp32_precision == "bf16"
            self.counts["oneDNN" if is_onednn else "MKL"] += 1
        return func(*args, **(kwargs or {}))


def _choose(is_on):
    dispatch._ONEDNN_TRAINS = is_on
    products = _Products()
    spies.after("__init__", lambda _: products.__enter__())
    return products.counts


def _onednn():
    return _choose(True)


def _mkl():
    return _choose(False)


def _forced():
    dispatch._ONEDNN_TRAINS = True


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(dispatch, "_ONEDNN_TRAINS", True)
    monkeypatch.setattr(dispatch.device, "has_gpu", lambda: False)
    dispatch._onednn_keeps_fp32.cache_clear()
    yield
    dispatch._onednn_keeps_fp32.cache_clear()
    dispatch._use_onednn = False


def test_its_kernels_agree_with_float64_and_leave_pytorchs_switch_alone(forced):
    before = torch.backends.mkldnn.matmul.fp32_precision
    dispatch.configure_kernels()
    names = ("linear", "layers run as one", "output loss", "tied embedding", "attention")
    checks = [check for check in kernels.checks() if check.name.startswith(names)]
    assert "linear, oneDNN" in [check.name for check in checks]
    for check in checks:
        assert float(check.run().detail.split()[1]) < 1e-5, check.name
    assert torch.backends.mkldnn.matmul.fp32_precision == before


@pytest.mark.parametrize("seed", range(30))
def test_its_operands_may_have_any_strides(seed):
    rng = random.Random(seed)

    def strided(*shape):
        spread = torch.randn([2 * size for size in shape])[(slice(None, None, 2),) * len(shape)]
        return rng.choice([spread, spread.contiguous(), spread.t().contiguous().t(), spread[:1].expand(shape)])

    rows, inputs, outputs = (rng.choice([1, 4, 33, 130]) for _ in range(3))
    operands = strided(rows, inputs), strided(outputs, inputs), strided(outputs)
    wanted = F.linear(*(each.double() for each in operands)).float()
    torch.testing.assert_close(onednn.linear(*operands), wanted, rtol=1e-4, atol=1e-4)


def test_recomputing_a_model_of_transformers_does_not_change_its_dropout():
    folder = zoo.save("gpt_neox", hidden_size=128, hidden_dropout=0.2, attention_dropout=0.2)
    line = f"pretrain {pretrain_flags('--train-iters 2 --eval-iters 0 --lr 1e-3', f'--load-pretrained {folder}')}"
    run(line, f"{line} --checkpoint-activations --experiment-name again", prepare=_forced).succeeded()
    assert logged("again", "loss") == pytest.approx(logged("glm", "loss"), rel=1e-5)


def test_it_is_not_used_where_it_rounds(forced, monkeypatch, caplog):
    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_transposed = func is torch.ops.aten.mm.default and not args[0].is_contiguous()
            return func(*(each.bfloat16().float() for each in args) if is_transposed else args, **(kwargs or {}))

    @contextmanager
    def rounding_one_arrangement():
        with Rounding():
            yield

    monkeypatch.setattr(onednn, "products", rounding_one_arrangement)
    dispatch.configure_kernels()
    assert not dispatch.uses_onednn()
    assert "oneDNN rounds fp32 products" in caplog.text


@pytest.mark.parametrize("model", ["gpt2", "llama with LoRA", "Transformers' modules"])
def test_a_run_sends_every_large_product_there_and_follows_mkl(model):
    shape = {"gpt2": SHAPE, "llama with LoRA": f"{SHAPE} --model-family llama --lora-rank 2"}.get(model)
    flags = f"--train-iters 3 --eval-iters 0 --lr 1e-3 --seq-length 20 {NO_DROPOUT if shape else ''}"
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 4}
    line = f"pretrain {pretrain_flags(flags, shape or '--load-pretrained ' + zoo.save('gemma', **sizes))}"
    (fast,) = run(line, prepare=_onednn).succeeded().values
    (usual,) = run(f"{line} --experiment-name mkl", prepare=_mkl).succeeded().values
    assert usual["oneDNN"] == fast["MKL"] == 0 < fast["oneDNN"]
    assert logged("glm", "loss") == pytest.approx(logged("mkl", "loss"), rel=1e-5)
    assert relative_error(moments("ck/glm/3"), moments("ck/mkl/3")) < 1e-4


def test_its_bits_repeat_after_a_resume_and_on_other_ranks():
    flags = "--train-iters 3 --save-interval 1 --seq-length 128 --global-batch-size 5 --batch-size 2"
    line = f"pretrain {pretrain_flags(flags, SHAPE)}"
    exact = f"{line} --deterministic --experiment-name"
    run(f"{line} --experiment-name whole", f"{exact} one", prepare=_forced).succeeded()
    run(f"{line} --load ck/whole/1", prepare=_forced).succeeded()
    run(f"{exact} two", f"{exact} sharded --fsdp", ranks=2, prepare=_forced).succeeded()
    assert_same_files("ck/glm/3", "ck/whole/3")
    assert_same_runs("two", "one")
    assert_same_runs("sharded", "one")
