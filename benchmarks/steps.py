"""Benchmarks of whole training steps, from batching to the optimizer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

import torch

from arguments import FINETUNE, parse
from benchmarks import peers
from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.peers import Way
from benchmarks.subjects import POSITIONS, VOCABULARY, Setup, finetuning, pretraining
from data_utils.batching import Sample, pack
from kernels.dispatch import linear
from mastercopy.device import current_device, gpu_count
from mastercopy.run_record import Progress
from model import ModelConfig
from model.registry import family_of
from model.spec import resolve_model_spec
from tasks.choices.task import ChoiceTask
from tasks.registry import find_task
from tasks.task import TRAIN
from training.hardware import tune_for_cpu

LIMIT = "fp32 matrix products alone"
_SEQUENCES, _LENGTH, _WARM_UP = 4, 256, 2
_RTE_BATCH, _RTE_STEPS = 16, 3
_RTE_FLAGS = f"--batch-size {_RTE_BATCH} --seq-length {_LENGTH} --epochs 100"
_FP16 = "--fp16 --initial-loss-scale 1024"


def _products(setup: Setup) -> Iterator[Turn]:
    """Time the faster of PyTorch's matrix product and ours, at the shape of a layer's largest."""
    tune_for_cpu()
    rows = torch.randn(_SEQUENCES * _LENGTH, setup.width, device=current_device())
    weight = torch.randn(4 * setup.width, setup.width, device=current_device())
    repeats, products = 50, (torch.nn.functional.linear, linear)

    def repeatedly(product: Callable[..., object]) -> None:
        for _ in range(repeats):
            product(rows, weight)

    while True:
        seconds = min(timed(partial(repeatedly, product)) for product in products)
        yield Turn(seconds, 0, 2.0 * repeats * len(rows) * weight.numel())


def _our_pretraining(setup: Setup, flags: str = "") -> Iterator[Turn]:
    with pretraining(setup, f"--batch-size {_SEQUENCES} --seq-length {_LENGTH} {flags}") as trainer:
        for _ in range(_WARM_UP):
            work = trainer.step()
        while True:
            seconds = timed(trainer.step)
            if trainer.schedule.num_iters != trainer.progress.iteration:
                raise RuntimeError("a step overflowed and skipped the optimizer, which would flatter fp16")
            yield Turn(seconds, work.tokens, work.flops)


def _their_pretraining(setup: Setup, way: Way) -> Iterator[Turn]:
    ids = torch.randint(VOCABULARY - 1, (_SEQUENCES, _LENGTH))
    step = partial(peers.training_step(setup, "GPT2LMHeadModel", way), {"input_ids": ids, "labels": ids})
    config = ModelConfig(setup.layers, setup.width, setup.width // 64, POSITIONS, VOCABULARY, block_lm=False)
    flops = family_of(config).training_flops(config, pack([Sample.left_to_right(range(_LENGTH + 1))] * _SEQUENCES))
    for _ in range(_WARM_UP):
        step()
    while True:
        yield Turn(timed(step), ids.numel(), flops)


def pretrain(setup: Setup) -> Iterator[Comparison]:
    compiled = [
        Contender("Transformers, compiled", partial(_their_pretraining, setup, Way.COMPILED)),
        Contender("mastercopy --compile", partial(_our_pretraining, setup, "--compile")),
    ]
    contenders = [
        Contender("Transformers", partial(_their_pretraining, setup, Way.STOCK)),
        Contender("Transformers, fused GELU", partial(_their_pretraining, setup, Way.FUSED_GELU)),
        Contender("mastercopy", partial(_our_pretraining, setup)),
        *compiled * setup.compiled,
        Contender(LIMIT, partial(_products, setup)),
    ]
    yield Comparison(f"Pretraining, {_SEQUENCES} x {_LENGTH} tokens, fp32", "tokens", contenders, 7)


def precision(setup: Setup) -> Iterator[Comparison]:
    flags = {"fp32": "", "fp16": _FP16, "bf16": "--bf16"}
    contenders = [Contender(f"mastercopy, {name}", partial(_our_pretraining, setup, flags[name])) for name in flags]
    yield Comparison("Pretraining in half precision", "tokens", contenders, 7)


def deterministic(setup: Setup) -> Iterator[Comparison]:
    flags = {"mastercopy": "--bf16", "mastercopy --deterministic": "--bf16 --deterministic"}
    contenders = [Contender(name, partial(_our_pretraining, setup, flags[name])) for name in flags]
    yield Comparison("Pretraining to the last bit, bf16", "tokens", contenders, 7)


def ranks(setup: Setup) -> Iterator[Comparison]:
    names = {1: "mastercopy, one rank", 2: "mastercopy, two ranks"}
    contenders = [Contender(name, partial(_our_pretraining, setup), count, 1) for count, name in names.items()]
    if gpu_count() != 1:
        yield Comparison("Pretraining on ranks of one thread", "tokens", contenders, 5)


def _typical(sizes: Sequence[int]) -> dict[int, float]:
    """Pick batches at even quantiles of an epoch's sizes, largest first, each with the examples it stands for."""
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    chosen = [by_size[(2 * index + 1) * len(sizes) // (2 * _RTE_STEPS)] for index in reversed(range(_RTE_STEPS))]
    return {index: _RTE_BATCH * len(sizes) * sizes[index] / sum(sizes) for index in chosen}


def _a_step_a_turn(step: Callable[[int], float | None], sizes: Sequence[int]) -> Iterator[Turn]:
    """Time one step in each turn. `step` trains on a batch, and returns its FLOPs if it knows them."""
    examples = _typical(sizes)
    flops = {index: step(index) for index in examples}
    for index in cycle(examples):
        yield Turn(timed(partial(step, index)), examples[index], flops[index])


def _our_rte(setup: Setup) -> Iterator[Turn]:
    with finetuning(setup, "RTE", _RTE_FLAGS) as (trainer, job):
        starts = range(0, job.task.load(TRAIN) - _RTE_BATCH + 1, _RTE_BATCH)

        def step(index: int) -> float:
            trainer.progress.samples = starts[index]
            return trainer.step().flops

        yield from _a_step_a_turn(step, [len(job.next_batch(Progress(samples=n))[1][0].batch.tokens) for n in starts])


def _their_rte(setup: Setup, way: Way, grouped: bool) -> Iterator[Turn]:
    from transformers.trainer_pt_utils import get_length_grouped_indices

    args = parse(FINETUNE, [*setup.task_flags("RTE"), *_RTE_FLAGS.split()])
    task = find_task("RTE")(args, resolve_model_spec(args))
    assert isinstance(task, ChoiceTask)
    task.load(TRAIN)
    texts = [torch.from_numpy(task.encoding.sample(text).tokens) for (text,) in task.texts[TRAIN]]
    torch.manual_seed(0)
    order = get_length_grouped_indices(list(map(len, texts)), _RTE_BATCH) if grouped else torch.randperm(len(texts))
    starts = range(0, len(texts) - _RTE_BATCH + 1, _RTE_BATCH)
    batches = [peers.padded([texts[index] for index in order[start : start + _RTE_BATCH]]) for start in starts]
    step = peers.training_step(setup, "GPT2ForSequenceClassification", way)
    yield from _a_step_a_turn(lambda index: step(batches[index]), [batch["input_ids"].numel() for batch in batches])


def finetune(setup: Setup) -> Iterator[Comparison]:
    compiled = Contender("Transformers, grouped by length, compiled", partial(_their_rte, setup, Way.COMPILED, True))
    contenders = [
        Contender("Transformers, dynamic padding", partial(_their_rte, setup, Way.STOCK, False)),
        Contender("Transformers, grouped by length, fused GELU", partial(_their_rte, setup, Way.FUSED_GELU, True)),
        *[compiled] * setup.compiled,
        Contender("mastercopy", partial(_our_rte, setup)),
        Contender(LIMIT, partial(_products, setup)),
    ]
    yield Comparison(f"Finetuning on RTE, batch {_RTE_BATCH}, fp32", "examples", contenders, 3 * _RTE_STEPS)
