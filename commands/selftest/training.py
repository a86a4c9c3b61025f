"""Checks that `Trainer` trains, saves and resumes a small model in each precision and parallel layout."""

import filecmp
import json
import shlex
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import mastercopy
import mpu
from arguments import PRETRAIN, Settings, parse
from commands.selftest.check import PRECISIONS, Check, Finding, require, skip_reason
from data_utils.batching import Sample
from engines.microbatch import Division, Microbatch, global_batch_size, token_microbatch
from engines.optimizers import build_optimizer
from mastercopy.checkpoint.opening import open_native
from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in
from mastercopy.live.state import LiveState
from mastercopy.runs.record import Progress
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device
from model import GLMModel, ModelConfig
from model.spec import resolve_model_spec
from train_utils import draw_weights
from training.build import build_trainer
from training.job import Job
from training.process import init_distributed
from training.resume import decide_start

_CONFIG = ModelConfig(2, 128, 2, 128, 384, block_lm=True)
_STEPS, _HALFWAY = 4, 2
_MICROBATCHES = 2
_DISTINCT_SAMPLES = 8
_MOST_SAMPLES_ALONE = 32
_SEED = 1
_LR = 1e-4
_FLAGS = f"""--block-lm --tokenizer-type ByteTokenizer --num-layers {_CONFIG.num_layers}
--hidden-size {_CONFIG.hidden_size} --num-attention-heads {_CONFIG.num_attention_heads}
--max-position-embeddings {_CONFIG.max_position_embeddings} --train-data - --train-iters {_STEPS} --seed {_SEED}
--gradient-accumulation-steps {_MICROBATCHES} --lr {_LR} --lr-decay-style constant --warmup 0 --weight-decay 0
--log-interval 1 --hidden-dropout 0 --attention-dropout 0"""
_DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
_PRECISION_FLAGS = {"fp32": "", "fp16": "--fp16 --initial-loss-scale 1024", "bf16": "--bf16"}
_LAYOUTS = {
    "data parallel": "",
    "tensor parallel": "--model-parallel-size 2",
    "FSDP": "--fsdp",
    "FSDP in pairs": "--fsdp --fsdp-shard-size 2",
    **{f"ZeRO-{stage}": f"--zero-stage {stage}" for stage in range(4)},
    "ZeRO-2 with offload": "--zero-stage 2 --cpu-optimizer",
    "ZeRO-3 with offload": "--zero-stage 3 --cpu-optimizer",
}
# With DeepSpeed's defaults, so small a model would not be sharded, and gigabytes of buffers would be allocated.
_DEEPSPEED = {"zero_optimization": {"reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 1000}}
# The relative error allowed in the losses and Adam's first moments, against `_plain_loop`.
_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 6e-2}


def checks(folder: Path | None) -> Iterator[Check]:
    """Yield the training checks, which save in `folder`. None means that the ranks share no folder."""
    if folder is None:
        yield Check("training", "every layout", Finding, "there is no folder to save to")
        return
    usable = {name: flags for name, flags in _LAYOUTS.items() if not _why_not_under(flags)}
    for name, flags in _LAYOUTS.items():
        if name not in usable:
            yield Check("training", name, Finding, _why_not_under(flags))
            continue
        for precision in PRECISIONS:
            run = partial(_follows_and_resumes, folder / f"{name} {precision}", flags, precision)
            yield Check("training", f"{name}, {precision}", run, skip_reason(precision))
    for name in ("data parallel", "tensor parallel", "FSDP", "ZeRO-3"):
        if name in usable:
            run = partial(_resumes_as_finetuned, folder / f"{name} finetuned", usable[name])
            yield Check("training", f"{name}, fp16 source, frozen, dropout", run)
    yield Check("training", "Adam on shards, --deterministic", _adam_ignores_sharding)
    for name in ("data parallel", "FSDP", "FSDP in pairs"):
        for precision in PRECISIONS if name in usable else ():
            run = partial(_has_one_ranks_bits, folder / f"deterministic {precision}", usable[name], precision)
            yield Check("training", f"{name}, --deterministic, {precision}", run, skip_reason(precision))
    yield Check("training", "from each layout to the next", partial(_changes_layout, folder / "moved", usable))


def _why_not_under(flags: str) -> str | None:
    if "--model-parallel-size" in flags and ranks.world_size() % 2:
        return "it needs an even number of ranks"
    if "--fsdp-shard-size" in flags and (ranks.world_size() % 2 or ranks.world_size() < 4):
        return "it needs an even number of ranks, from 4"
    if "--zero-stage" in flags and not find_spec("deepspeed"):
        return "DeepSpeed is not installed"
    return None


def _sample(step: int, number: int) -> Sample:
    """Make a sample of random length: left to right in even steps, and with a bidirectional prefix in odd ones."""
    generator = np.random.default_rng([step, number % _DISTINCT_SAMPLES])
    sample = Sample.left_to_right(generator.integers(32, 127, generator.integers(60, 129)))
    return replace(sample, sep=40, scored=sample.scored[39:], targets=sample.targets[39:]) if step % 2 else sample


class _Job(Job):
    iterations = _STEPS
    data: dict[str, str] = {}

    def __init__(self, args: Settings) -> None:
        self._args = args

    def next_batch(self, progress: Progress) -> tuple[int, list[Microbatch]]:
        size = global_batch_size(self._args)
        shards = [range(size)[shard] for shard in Division.of_step(self._args, size).local_shards(size)]
        return size, [token_microbatch([_sample(progress.iteration, n) for n in shard]) for shard in shards]

    def save_is_due(self, progress: Progress) -> bool:
        return progress.iteration in (_HALFWAY, _STEPS)


def _global_batch_size() -> int:
    return 2 * _MICROBATCHES * ranks.world_size()


def _train(folder: Path, name: str, flags: str, *more: str | Path) -> list[dict[str, Any]]:
    """Run to the last step, with checkpoints in `folder / name`, and return the lines of the log."""
    places = ["--save", str(folder), "--summary-dir", str(folder), "--experiment-name", name]
    batch = f"--global-batch-size {_global_batch_size()} --batch-size {4 if '--model-parallel' in flags else 2}"
    args = parse(PRETRAIN, [*shlex.split(f"{_FLAGS} {batch} {flags}"), *places, *map(str, more)])
    args.deepspeed_extra.update(_DEEPSPEED)
    init_distributed(args)
    with decide_start(args) as start:
        job = _Job(start.args)
        spec = resolve_model_spec(start.args, start.sources, start.checkpoint)
        with build_trainer(spec, job, start) as trainer:
            while not job.is_finished(trainer.progress):  # `train` would swallow the selftest's stop signals
                trainer.step()
                if job.save_is_due(trainer.progress):
                    trainer.save()
            trainer.save()
    log = trainer.log.folder / "metrics.jsonl"
    return ranks.run_on_rank_0(lambda: list(map(json.loads, log.read_text().splitlines())) if log.exists() else [])


def _fresh_model() -> GLMModel:
    mpu.initialize_model_parallel(1)
    model = GLMModel(_CONFIG)
    draw_weights(LiveState(model), _SEED)
    return model


@cache
def _plain_loop() -> tuple[list[float], dict[str, Tensor]]:
    """Train a reference with plain Adam in fp32 on the CPU. Return its losses and Adam's first moments."""
    model = _fresh_model()
    losses = []
    adam = torch.optim.Adam(model.parameters(), _LR, foreach=False)
    repeats = Counter(number % _DISTINCT_SAMPLES for number in range(_global_batch_size()))
    for step in range(_STEPS):
        total, count = torch.zeros(()), 0
        for number, times in repeats.items():
            sample = _sample(step, number)
            (logits,) = model(torch.from_numpy(sample.tokens)[None], None, sample.sep)
            targets = torch.from_numpy(sample.targets)
            total += times * F.cross_entropy(logits[0, sample.scored], targets, reduction="sum")
            count += times * len(sample.targets)
        adam.zero_grad()
        (total / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        losses.append(total.item() / count)
    return losses, {name: adam.state[weight]["exp_avg"] for name, weight in model.named_parameters()}


def _follows_and_resumes(folder: Path, layout: str, precision: str) -> Finding:
    wanted_losses, wanted_moments = _plain_loop()
    log = _train_and_resume(folder, f"{layout} {_PRECISION_FLAGS[precision]}")
    saved = open_native(folder / "unbroken" / str(_STEPS))
    wanted = torch.cat([moment.flatten() for moment in wanted_moments.values()])
    found = torch.cat([saved.read_moment(name, "exp_avg").flatten() for name in wanted_moments])
    errors = {
        "loss": max(abs(line["loss"] / loss - 1) for line, loss in zip(log, wanted_losses, strict=True)),
        "gradient": float((found - wanted).norm() / wanted.norm()),
    }
    for name, error in errors.items():
        require(error <= _TOLERANCES[precision], f"its {name} is {error:.1e} off that of a plain loop on the CPU")
    for name in saved.tensors:
        require(not any(fits_in(saved.read(name), half) for half in HALF_DTYPES), f"{name} was saved rounded")
    speed = statistics.median(line["tokens_per_second"] for line in log[1:])
    return Finding(", ".join(f"{name} within {error:.0e}" for name, error in errors.items()), speed)


def _resumes_as_finetuned(folder: Path, layout: str) -> Finding:
    source = _fresh_model().half()
    mastercopy.save(folder / "source", source)
    flags = f"{layout} {_PRECISION_FLAGS['fp16']} {_DROPOUT}"
    flags += " --freeze-transformer --tune-prefix-layers 1 --checkpoint-activations"
    log = _train_and_resume(folder, flags, "--load-pretrained", folder / "source")
    saved = open_native(folder / "unbroken" / str(_STEPS))
    for name, weight in source.named_parameters():
        changed = not torch.equal(saved.read(name), weight.float())
        require(changed == (".layers.0." in name), f"{name} was {'changed' if changed else 'not trained'}")
    return Finding("resumed to the last bit", statistics.median(line["tokens_per_second"] for line in log[1:]))


def _train_and_resume(folder: Path, flags: str, *start: str | Path) -> list[dict[str, Any]]:
    """Train, resume from halfway with `--async-save`, and require equal checkpoints. Return the first run's log."""
    log = _train(folder, "unbroken", flags, *start)
    require(not any(line["skipped"] for line in log), "a step's gradients were not finite")
    _train(folder, "resumed", flags, "--async-save", "--load", folder / "unbroken" / str(_HALFWAY))
    _require_same(folder / "resumed", folder / "unbroken", "a resumed run differs from an unbroken one")
    return log


def _adam_ignores_sharding() -> Finding:
    """Step a tensor whole and in shards of 7 rows, whether or not a kernel's vectors divide its rows."""

    def trained(values: Tensor, size: int) -> Tensor:
        start, *grads = values
        shards = [each.clone().requires_grad_() for each in start.split(size)]
        adam = build_optimizer([{"params": shards}], Settings(program=PRETRAIN, deterministic=True, lr=0.1), False)
        for grad in grads:
            for shard, part in zip(shards, grad.split(size), strict=True):
                shard.grad = part.clone()
            adam.step()
        return torch.cat([*shards, *(adam.state[each]["exp_avg_sq"] for each in shards)])

    for columns in (1, 16, 20):
        values = torch.randn(4, 7 * 64, columns).to(current_device())
        require(torch.equal(trained(values, 7), trained(values, 7 * 64)), "its bits depend on how FSDP shards a tensor")
    return Finding()


def _has_one_ranks_bits(folder: Path, layout: str, precision: str) -> Finding:
    """Train on all ranks together, and require the checkpoint that each of them gets alone."""
    samples = min(_global_batch_size(), _MOST_SAMPLES_ALONE) + 1  # the ranks get unequal shares
    flags = f"{_PRECISION_FLAGS[precision]} {_DROPOUT} --deterministic --global-batch-size {samples}"
    together, alone = f"together {layout}", f"rank {ranks.rank()}"
    log = _train(folder, together, f"{flags} {layout}")
    with ranks.as_only_process():
        if not (folder / alone).exists():
            _train(folder, alone, flags)
        _require_same(folder / together, folder / alone, "alone, this rank trains to other bits than all together")
    speed = statistics.median(line["tokens_per_second"] for line in log[1:])
    if ranks.world_size() == 1:
        return Finding("the same bits in two runs; other numbers of ranks need two GPUs", speed)
    return Finding(f"the same bits on {ranks.world_size()} ranks as on each alone", speed)


def _changes_layout(folder: Path, layouts: dict[str, str]) -> Finding:
    flags = _PRECISION_FLAGS["fp16"]
    _train(folder, previous := "start", flags)
    for name, layout in layouts.items():
        _train(folder, name, f"{flags} {layout}", "--load", folder / previous / str(_STEPS))
        _require_same(folder / name, folder / "start", f"loading and saving under {name} changed the checkpoint")
        previous = name
    return Finding(f"the same bytes under {len(layouts)} layout(s)")


def _require_same(one: Path, other: Path, complaint: str) -> None:
    def have_same_files() -> bool:
        folders = one / str(_STEPS), other / str(_STEPS)
        names = sorted({path.name for folder in folders for path in folder.glob("*.safetensors")})
        same, _, _ = filecmp.cmpfiles(*folders, names, shallow=False)
        return bool(names) and same == names

    require(ranks.run_on_rank_0(have_same_files), complaint)
