"""Benchmarks of whole pretraining steps, from batching to the optimizer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.subjects import POSITIONS, VOCABULARY, Setup, pretraining
from data_utils.batching import Sample, pack
from mastercopy.runtime.device import current_device, gpu_count, has_gpu, pinned
from mastercopy.runtime.ranks import launched_size
from model import ModelConfig
from model.registry import family_of

LIMIT = "matrix products alone"
_WARM_UP = 3
_LOOPBACK_BYTES = Path("/sys/class/net/lo/statistics/tx_bytes")
_PRECISIONS = {"fp32": "", "fp16": "--fp16 --initial-loss-scale 1024", "bf16": "--bf16"}

Turns = Callable[..., Iterator[Turn]]


def _repeat(work: Callable[[], object], times: int) -> None:
    for _ in range(times):
        work()


def _products(setup: Setup) -> Iterator[Turn]:
    rows = torch.randn(setup.batch_size * setup.seq_length, setup.width).to(current_device(), setup.dtype)
    weight = torch.randn(4 * setup.width, setup.width).to(rows)
    repeats = 100
    products = partial(_repeat, partial(torch.nn.functional.linear, rows, weight), repeats)
    products()
    while True:
        yield Turn(timed(products), 0, 2.0 * repeats * len(rows) * weight.numel())


def matrix_rate(setup: Setup) -> Contender:
    """Return a contender that only repeats a layer's largest matmul: an upper bound on any trainer's FLOP rate."""
    return Contender(LIMIT, partial(_products, setup))


def _ours(setup: Setup, flags: str = "") -> Iterator[Turn]:
    sizes = f"--batch-size {setup.batch_size} --seq-length {setup.seq_length}"
    with pretraining(setup, f"{sizes} {setup.training_flags} {flags}") as trainer:
        for _ in range(_WARM_UP):
            work = trainer.step()
        while True:
            seconds = timed(partial(_repeat, trainer.step, setup.steps))
            if trainer.schedule.num_iters != trainer.progress.iteration:
                raise RuntimeError("a step overflowed and skipped the optimizer, which would flatter fp16")
            yield Turn(seconds, setup.steps * work.tokens, setup.steps * work.flops)


def _theirs(setup: Setup, compiled: bool) -> Iterator[Turn]:
    ids = pinned(torch.randint(VOCABULARY - 1, (setup.batch_size, setup.seq_length)))
    step = partial(peers.training_step(setup, "GPT2LMHeadModel", compiled), {"input_ids": ids, "labels": ids})
    config = ModelConfig(setup.layers, setup.width, setup.width // 64, POSITIONS, VOCABULARY, block_lm=False)
    batch = pack([Sample.left_to_right(range(setup.seq_length + 1))] * setup.batch_size)
    flops = family_of(config).training_flops(config, batch)
    _repeat(step, _WARM_UP)
    while True:
        yield Turn(timed(partial(_repeat, step, setup.steps)), setup.steps * ids.numel(), setup.steps * flops)


def _size(setup: Setup) -> str:
    return f"{setup.batch_size} x {setup.seq_length} tokens"


def beside_peer(setup: Setup, peer: str, theirs: Turns, ours: Turns) -> list[Contender]:
    """Build eager and compiled contenders for a baseline, `theirs(compiled)`, and for mastercopy, `ours(flags)`."""
    contenders = [Contender(peer, partial(theirs, False), is_baseline=True), Contender("mastercopy", partial(ours, ""))]
    if setup.compiled:
        contenders.append(Contender(f"{peer}, compiled", partial(theirs, True), is_baseline=True))
        contenders.append(Contender("mastercopy --compile", partial(ours, "--compile")))
    return contenders


def pretrain(setup: Setup) -> Iterator[Comparison]:
    contenders = beside_peer(setup, "Transformers", partial(_theirs, setup), partial(_ours, setup))
    yield Comparison(f"Pretraining, {_size(setup)}, {setup.precision}", "tokens", [*contenders, matrix_rate(setup)], 15)


def precision(setup: Setup) -> Iterator[Comparison]:
    plain = replace(setup, precision="fp32")
    contenders = [Contender(f"mastercopy, {name}", partial(_ours, plain, _PRECISIONS[name])) for name in _PRECISIONS]
    yield Comparison(f"Pretraining in half precision, {_size(setup)}", "tokens", contenders, 9)


def _with_bytes_sent(setup: Setup, flags: str) -> Iterator[Turn]:
    """Yield turns of one step's length, with the bytes that a rank sent. Only a CPU's collectives use the loopback."""

    def sent() -> int:
        return int(_LOOPBACK_BYTES.read_text()) if _LOOPBACK_BYTES.exists() and not has_gpu() else 0

    turns = _ours(setup, flags)
    next(turns)  # the start-up's traffic does not count
    while True:
        before = sent()
        turn = next(turns)
        per_rank = (sent() - before) / setup.steps / launched_size()
        note = f"a rank sends {per_rank / 2**20:,.0f} MiB" if per_rank else ""
        yield Turn(turn.seconds / setup.steps, note=note)


def deterministic(setup: Setup) -> Iterator[Comparison]:
    count = 1 if gpu_count() == 1 else 2
    for layout in ("", "--fsdp"):
        flags = {"ordinary": layout, "--deterministic": f"{layout} --deterministic"}
        contenders = [Contender(name, partial(_with_bytes_sent, setup, flags[name]), count, 1) for name in flags]
        title = f"A step under {'FSDP' if layout else 'DDP'}, {count} rank(s) of {_size(setup)}, {setup.precision}"
        yield Comparison(title, None, contenders, 11)


def ranks(setup: Setup) -> Iterator[Comparison]:
    names = {1: "mastercopy, one rank", 2: "mastercopy, two ranks"}
    contenders = [Contender(name, partial(_ours, setup), count, 1) for count, name in names.items()]
    if gpu_count() != 1:
        yield Comparison("Pretraining on ranks of one thread", "tokens", contenders, 6)
