"""The stand-in itself: each fault that it claims to catch is planted here, and what it counts is counted by hand."""

import ast
import json
import re
import shlex
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device, device_generator, peak_memory
from tests.gpu.support import on_standin
from tests.support.launch import ROOT, free_port, launch, on_gpus
from tests.support.programs import pretrain_flags

pytestmark = pytest.mark.gpu


def on_ranks_of_the_standin(function, count=1, *args):
    with on_gpus(real=False):
        return launch(function, count, *args)


def _fused_adam_with_its_step_on_the_host(gpu):
    weight = gpu.clone().requires_grad_()
    weight.grad, adam = gpu.clone(), torch.optim.Adam([weight], fused=True)
    adam.step()
    adam.state[weight]["step"] = torch.tensor(1.0)
    adam.step()


def _deterministic_running_sum(gpu):
    torch.use_deterministic_algorithms(True)
    try:
        gpu.cumsum(0)
    finally:
        torch.use_deterministic_algorithms(False)


def _varlen(gpu, dtype=torch.float16, size=8, index=torch.int32, longest=4):
    qkv, borders = gpu.new_ones(3, 4, 1, size, dtype=dtype), gpu.new_tensor([0, 4], dtype=index)
    return torch.ops.aten._flash_attention_forward(*qkv, borders, borders, longest, longest, 0.0, False, False)[0]


def _attend(gpu, mask):
    return F.scaled_dot_product_attention(*gpu.new_ones(3, 1, 1, 4, 8, dtype=torch.float16), mask)


FAULTS = {
    "a host operand": (lambda gpu: gpu + torch.ones(4, 4), "same device"),
    "a host weight": (lambda gpu: F.linear(gpu, torch.ones(4, 4)), "same device"),
    "host ids": (lambda gpu: F.embedding(torch.tensor([0]), gpu), "same device"),
    "a host part": (lambda gpu: torch.cat([gpu, torch.ones(1, 4)]), "same device"),
    "a host scalar changed in place": (lambda gpu: torch.zeros(()).add_(gpu.sum()), "same device"),
    "a device's index into the host": (lambda gpu: torch.ones(4)[gpu[0].long()], "device"),
    "host values put by index": (lambda gpu: gpu.index_put_((gpu[0].long(),), torch.ones(4, 4)), "same device"),
    "a fused step on the host": (_fused_adam_with_its_step_on_the_host, "same device"),
    "numpy": (lambda gpu: gpu.numpy(), "numpy"),
    "a product of two dtypes": (lambda gpu: gpu.half() @ gpu, "dtype"),
    "a norm of two dtypes": (lambda gpu: F.layer_norm(gpu.half(), [4], gpu[0], gpu[0]), "dtype"),
    "a mask on the host": (lambda gpu: _attend(gpu, torch.ones(4, 4, dtype=torch.bool)), "same device"),
    "a mask of another dtype": (lambda gpu: _attend(gpu, gpu), "dtype"),
    "FlashAttention in fp32": (lambda gpu: _varlen(gpu, dtype=torch.float32), "fp16"),
    "a head of 10": (lambda gpu: _varlen(gpu, size=10), "multiple of 8"),
    "borders in int64": (lambda gpu: _varlen(gpu, index=torch.int64), "int32"),
    "a wrong longest sequence": (lambda gpu: _varlen(gpu, longest=3), "longer"),
    "no deterministic kernel": (_deterministic_running_sum, "deterministic"),
    "a GPU that is not there": (lambda gpu: torch.cuda.set_device(8), "invalid device ordinal"),
    "a host tensor on NCCL": (lambda gpu: dist.all_reduce(torch.ones(2)), "cpu"),
    "a strided tensor on NCCL": (lambda gpu: dist.all_reduce(gpu[:, 0]), "contiguous"),
    "a device's tensor sent by gloo": (lambda gpu: dist.send(gpu, 1 - ranks.rank(), ranks.group("main")), "gloo"),
}


def _complaints():
    dist.init_process_group("nccl")
    complaints = {}
    for name, (fault, _) in FAULTS.items():
        try:
            fault(torch.ones(4, 4, device=current_device()))
        except (RuntimeError, TypeError, ValueError) as error:
            complaints[name] = str(error)
    return complaints


def test_each_planted_fault_is_caught():
    complaints = on_ranks_of_the_standin(_complaints, 2).succeeded().values[0]
    assert {name: words in complaints.get(name, "") for name, (_, words) in FAULTS.items()} == dict.fromkeys(
        FAULTS, True
    )


def _what_cuda_allows():
    gpu = torch.arange(4.0, device=current_device())
    named = [
        torch.ones(1).cuda(),
        torch.ones(1).to("cuda"),
        torch.ones(1, device="cuda"),
        torch.tensor(1, device="cuda"),
    ]
    assert {tensor.device for tensor in named} == {gpu.device} != {torch.device("cpu")}
    assert (gpu * torch.tensor(2.0))[torch.tensor([1, 3])].tolist() == [2, 6]
    assert _varlen(gpu).shape == (4, 1, 8)

    # In half, a sum of ones stops growing at 2,048.
    ones = gpu.new_ones(1, 4096, dtype=torch.float16)
    assert (ones @ ones.T).item() == 4096
    assert (100 * ones @ ones.T).isinf().item()
    table = gpu.new_ones(1, 1, dtype=torch.float16, requires_grad=True)
    F.embedding(ones.long() - 1, table).sum().backward()
    assert table.grad.item() == 4096

    with torch.autocast(gpu.device.type, torch.bfloat16):
        assert F.linear(gpu[None], gpu[None]).dtype == torch.bfloat16
        assert ones.softmax(1).dtype == torch.float32

    host, state = torch.get_rng_state(), device_generator().get_state()
    drawn = F.dropout(ones)
    assert torch.equal(torch.get_rng_state(), host)
    assert not torch.equal(F.dropout(ones), drawn)
    device_generator().set_state(state)
    assert torch.equal(F.dropout(ones), drawn)

    torch.cuda.reset_peak_memory_stats()
    before = peak_memory()
    for _ in range(3):
        gpu.new_zeros(1000)
    assert peak_memory() - before == 4000


def test_what_cuda_allows_works_with_its_precision_generator_and_memory():
    on_ranks_of_the_standin(_what_cuda_allows).succeeded()


def _read_behind_a_collective():
    dist.init_process_group("nccl")
    gpu, channel = torch.ones(2, device=current_device()), ranks.group(ranks.MAIN)
    if ranks.rank() == 0:
        dist.recv(torch.empty(2), 1, channel)
    else:
        threading.Timer(0.5, lambda: dist.send(gpu.cpu(), 0, channel)).start()
    dist.all_reduce(gpu)


def test_a_read_behind_a_collective_that_waits_for_it_is_a_deadlock(monkeypatch):
    monkeypatch.setenv("STANDIN_PATIENCE", "1")
    outcome = on_ranks_of_the_standin(_read_behind_a_collective, 2)
    assert outcome.statuses[1] == 3
    assert "DEADLOCK: gpu/test_standin.py" in outcome.outputs[1]


def _many_small_collectives():
    dist.init_process_group("nccl")
    whole = torch.empty(2, device=current_device())
    for number in range(3000):
        dist.all_gather(list(whole.split(1)), whole.new_full([1], number))
    return whole.tolist()


def test_gloos_threads_free_their_tensors_while_the_next_collective_starts():
    """ZeRO-3 makes such a burst. A stand-in that keeps the GIL as it enters gloo hangs on it."""
    assert on_ranks_of_the_standin(_many_small_collectives, 2).succeeded().values == [[2999, 2999]] * 2


def _seconds_for_products():
    def seconds(dtype):
        matrix = torch.ones(512, 512, dtype=dtype, device=current_device())
        started = time.process_time()
        for _ in range(5):
            matrix.T @ matrix
        return time.process_time() - started

    return [min(seconds(dtype) for _ in range(3)) for dtype in (torch.float32, torch.float16, torch.bfloat16)]


def test_half_products_are_about_as_fast_as_fp32():
    single, *halves = on_ranks_of_the_standin(_seconds_for_products).succeeded().values[0]
    assert max(halves) < 3 * single


COUNTED = """
import torch, torch.distributed as dist
from mastercopy.runtime import device

dist.init_process_group("nccl")
hosts = dist.new_group(backend="gloo")
x = torch.empty(4, device=device.current_device())
x.copy_(torch.ones(4), non_blocking=True)                # a launch
torch._foreach_mul_([x[:2], x[2:]], 2)                   # a launch; views are none
dist.all_reduce(x)                                       # a launch
assert x.sum().item() == 16                              # a launch and a wait
x.cpu()                                                  # a launch and a wait
device.synchronize()                                     # a wait
for _ in range(1 + dist.get_rank()):
    x.neg_()                                             # on rank 0, a launch
dist.all_reduce(torch.ones(1), group=hosts)              # a host round
dist.barrier(hosts)                                      # a host round
dist.destroy_process_group()
"""


def test_under_torchrun_rank_0_writes_the_counts():
    Path("counted.py").write_text(COUNTED)
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    done = on_standin("counted.py", launcher=torchrun.split(), STANDIN_COUNTS="counts.json")
    assert done.returncode == 0, done.stderr
    counts = json.loads(Path("counts.json").read_text())
    assert [counts[name] for name in ("launches", "waits", "host_rounds")] == [6, 3, 2]
    assert any("counted.py:11" in place for place in counts["details"]["waits"])


def test_a_shell_script_passes_the_standin_on_to_its_programs():
    flags = pretrain_flags("--train-iters 1 --fp16")
    Path("job.sh").write_text(f'"$PYTHON" {shlex.quote(str(ROOT / "pretrain_gpt2.py"))} {flags} && exit 7')
    done = on_standin("job.sh", STANDIN_COUNTS="counts.json")
    assert done.returncode == 7, done.stderr
    assert json.loads(Path("counts.json").read_text())["launches"] > 100
    assert "does not exist" in on_standin("job.sh", STANDIN_COUNTS="nowhere/counts.json").stderr
    assert "neither" in on_standin("no-such-program").stderr


def test_only_one_module_of_the_product_names_cuda_and_none_names_the_standin():
    public_names = {"get_cuda_rng_tracker", "model_parallel_cuda_manual_seed", "fused_layer_norm_cuda"}
    sources = [path for path in (*ROOT.glob("*.py"), *ROOT.glob("[!.]*/**/*.py")) if ROOT / "tests" not in path.parents]
    assert len(sources) > 100
    naming = set()
    for path in (path for path in sources if "site-packages" not in path.parts):
        assert not re.search(r"\bstandin\b|STANDIN", path.read_text()), path
        for node in ast.walk(ast.parse(path.read_text())):
            word = getattr(node, "attr", None) or getattr(node, "module", None) or getattr(node, "value", None)
            is_name = isinstance(word, str) and " " not in word and word not in public_names
            if is_name and ("cuda" in word.lower() or ast.unparse(node) == "torch.accelerator"):
                naming.add(str(path.relative_to(ROOT)))
    assert naming == {"mastercopy/runtime/device.py"}
