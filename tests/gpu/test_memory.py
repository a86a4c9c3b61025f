"""On a GPU, a rank keeps no fp32 copy of the model on the host that nothing reads."""

import gc
import shlex
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import generate_samples
from arguments import parse
from model.spec import resolve_model_spec
from pretrain_gpt2 import initialize_distributed
from tasks.generation.decoder import Decoder
from tests.gpu.support import FP16, needs
from tests.support import spies
from tests.support.launch import launch, on_gpus
from tests.support.programs import SHAPE, finetune, pretrain
from train_utils import build_engine

pytestmark = pytest.mark.gpu

# Of the word table, the position tables and two layers.
PARAMETERS = 20 * (263 + 2 * 65) + 2 * 12 * 20 * 20


def _fp32_values():
    """How many fp32 values are alive on the host, and on the device."""
    gc.unfreeze()  # or the objects from before the loop would not be listed
    storages = {
        (tensor.is_cpu, tensor.untyped_storage().data_ptr()): tensor.untyped_storage().nbytes() // 4
        for tensor in gc.get_objects()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype == torch.float32
    }
    return [sum(size for (is_cpu, _), size in storages.items() if is_cpu == host) for host in (True, False)]


def _after_each_step():
    seen = []
    spies.after("step", lambda _: seen.append(_fp32_values()))
    return seen


@pytest.mark.parametrize("layout", ["", *(f"--zero-stage {stage}" for stage in range(3))])
def test_training_keeps_nothing_on_the_host(layout):
    needs(*["deepspeed"] * bool(layout))
    with on_gpus():
        (seen,) = pretrain(f"--train-iters 1 {FP16} {layout}", 1, _after_each_step).succeeded().values
    ((on_host, on_device),) = seen
    assert on_host < PARAMETERS / 20
    assert 3 * PARAMETERS < on_device < 3.5 * PARAMETERS, "a master and two moments"


class _HostAllocations(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.values += result.numel() if isinstance(result, torch.Tensor) and result.is_cpu else 0
        return result


def _host_values_while_building(flags):
    args = parse("", shlex.split(flags))
    initialize_distributed(args)
    with _HostAllocations() as allocated:
        build_engine(args, resolve_model_spec(args, needs_tokenizer=False))
    return allocated.values


def test_nor_does_the_model_pass_through_the_host_as_it_is_built():
    with on_gpus():
        (values,) = launch(_host_values_while_building, 1, f"{SHAPE} {FP16} --fp32-layernorm").succeeded().values
    assert values < PARAMETERS / 20


def _while_writing():
    seen, write = [], Decoder.generate
    Decoder.generate = lambda *args: seen.append(_fp32_values()) or write(*args)
    return seen


def _generate(flags):
    seen = _while_writing()
    generate_samples.main(flags.split())
    return seen


@pytest.mark.parametrize("layout", ["--fp16", "--bf16 --zero-stage 2", "--fp16 --zero-stage 3", "--bf16 --fsdp"])
def test_generation_in_half_precision_keeps_no_fp32_copy_anywhere(layout):
    needs(*["deepspeed"] * ("zero" in layout))
    pretrain("--train-iters 0").succeeded()
    with on_gpus():
        outcome = launch(_generate, 1, f"--load-pretrained ck/glm --prompt a[MASK] --tgt-seq-length 2 {layout}")
    assert sum(outcome.succeeded().values[0][0]) < PARAMETERS / 20


@pytest.mark.parametrize("start", ["--load-pretrained ck/trained", "--resume --experiment-name trained"])
def test_nor_does_the_evaluation_of_a_seq2seq_task(start):
    needs("rouge_score")
    Path("pairs").mkdir()
    for name in ("train.source", "train.target", "val.source", "val.target"):
        Path("pairs", name).write_text("the river\n")
    task = "--task customization --data-dir pairs --src-seq-length 24 --tgt-seq-length 2"
    finetune(f"{task} --epochs 1 --experiment-name trained", shape=f"--block-lm {SHAPE}").succeeded()
    with on_gpus():
        outcome = finetune(f"{task} --epochs 0 {start} --fp16", 1, _while_writing, shape="")
    assert sum(outcome.succeeded().values[0][0]) < PARAMETERS / 20
