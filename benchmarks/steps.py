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
from ops.cpu import onednn

LIMIT = "matrix products alone"
_WARM_UP = 6  # by then the heap has stopped growing
_FEWEST_TURNS, _MOST_TURNS = 8, 60
_TURNS_AS_INSTALLED = 6  # these are slow, and their gap is wide
_LOOPBACK_BYTES = Path("/sys/class/net/lo/statistics/tx_bytes")
_PRECISIONS = {"fp32": "", "fp16": "--fp16 --initial-loss-scale 1024", "bf16": "--bf16"}

Turns = Callable[..., Iterator[Turn]]


def _repeat(work: Callable[[], object], times: int) -> None:
    for _ in range(times):
        work()


def _products(setup: Setup) -> Iterator[Turn]:
    rows = torch.randn(setup.batch_size * setup.seq_length, setup.width).to(current_device(), setup.dtype)
    weight = torch.randn(4 * setup.width, setup.width).to(rows)
    repeats = 100 if has_gpu() else 20
    products = partial(_repeat, partial(torch.nn.functional.linear, rows, weight), repeats)
    libraries = [products]
    if not has_gpu() and onednn.keeps_fp32():
        libraries.append(onednn.products()(products))
    for each in libraries:
        each()
    while True:
        yield Turn(min(map(timed, libraries)), 0, 2.0 * repeats * len(rows) * weight.numel())


def matrix_rate(setup: Setup) -> Contender:
    """Return a contender that only repeats a layer's largest matmul, in the faster library. No trainer can beat it."""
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


def _with_our_products(turns: Turns) -> Iterator[Turn]:
    peers.use_our_products()
    yield from turns()


def beside_peer(setup: Setup, comparison: Comparison, peer: str, theirs: Turns, ours: Turns) -> Iterator[Comparison]:
    """Fill in a comparison's contenders: `theirs(compiled)` and `ours(flags)`, each eager and compiled.

    The peer gets our allocator and product library. On a CPU, a second comparison has it as it is installed.
    """
    kinds = {peer: False} | ({f"{peer}, compiled": True} if setup.compiled else {})
    tuned = [Contender(name, partial(_with_our_products, partial(theirs, kinds[name]))) for name in kinds]
    plain = Contender("mastercopy", partial(ours, ""))
    compiled = [Contender("mastercopy --compile", partial(ours, "--compile"))] if setup.compiles_ours else []
    baselines = [replace(each, is_baseline=True) for each in tuned]
    contenders = [*baselines, plain, *compiled, matrix_rate(setup)]
    yield replace(comparison, contenders=contenders, turns=_FEWEST_TURNS, most_turns=_MOST_TURNS)
    if not has_gpu():
        installed = [Contender(name, partial(theirs, kinds[name]), is_baseline=True, is_tuned=False) for name in kinds]
        title = f"{comparison.title}, the peer as installed"
        yield replace(comparison, title=title, contenders=[*installed, plain], turns=_TURNS_AS_INSTALLED)


def pretrain(setup: Setup) -> Iterator[Comparison]:
    comparison = Comparison(f"Pretraining, {_size(setup)}, {setup.precision}", "tokens", ())
    return beside_peer(setup, comparison, "Transformers", partial(_theirs, setup), partial(_ours, setup))


def precision(setup: Setup) -> Iterator[Comparison]:
    plain = replace(setup, precision="fp32")
    contenders = [Contender(f"mastercopy, {name}", partial(_ours, plain, _PRECISIONS[name])) for name in _PRECISIONS]
    yield Comparison(
        f"Pretraining in half precision, {_size(setup)}", "tokens", contenders, _FEWEST_TURNS, 1, _MOST_TURNS
    )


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
