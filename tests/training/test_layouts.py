"""One checkpoint for every engine, precision and number of ranks."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from data_utils.batching import ids
from ops import dispatch, widened
from tests.conftest import write_data
from tests.support import spies
from tests.support.launch import launch
from tests.support.models import pretrained
from tests.support.programs import (
    NO_DROPOUT,
    SHAPE,
    assert_same_files,
    assert_same_tensors,
    finetune,
    logged,
    manifest,
    moments,
    pretrain,
    pretrain_flags,
    relative_error,
    run_each,
    same_bits,
    weights,
)

ENGINES = ["", *(f"--zero-stage {stage}" for stage in range(4))]
PRECISIONS = ["", "--fp16 --initial-loss-scale 256", "--bf16"]
FP16, TP = PRECISIONS[1], "--model-parallel-size 2"
HSDP = "--fsdp --fsdp-shard-size 2"
FP32_PARTS = f"{FP16} --fp32-modules layers.0.mlp --fp32-embedding --checkpoint-activations"
LAYOUTS = [
    (1, FP16),
    (1, "--bf16"),
    *((2, f"{engine} {precision}") for engine in ENGINES for precision in PRECISIONS),
    *(
        (2, f"--zero-stage {stage} --cpu-optimizer {precision}")
        for stage, precision in ((1, ""), (2, FP16), (3, "--bf16"), (3, FP16))
    ),
    *(
        (4, f"{TP} {engine} {precision}")
        for engine, precision in zip(ENGINES, ["", FP16, "--bf16", FP16, ""], strict=True)
    ),
    (4, f"{TP} {FP16} --fp32-allreduce"),
    (4, f"{TP} --zero-stage 2 --cpu-optimizer"),
    *((2, f"{engine} {FP32_PARTS}") for engine in ENGINES),
    (3, f"--fsdp {FP16} --checkpoint-activations"),
    (4, f"{HSDP} --bf16"),
]
MORE_LAYOUTS = [
    (1, f"--fsdp {FP16}"),
    *((2, f"--fsdp {precision}") for precision in (*PRECISIONS, FP32_PARTS)),
    (2, "--fsdp --fsdp-shard-size 1"),
    (4, f"{HSDP} --checkpoint-activations"),
]
# Relative error of the gradient norm and of Adam's moments, against fp32 without any engine.
TOLERANCES = {"--fp16": 5e-3, "--bf16": 4e-2, "": 1e-4}


def each(layouts, long=()):
    cases = [
        pytest.param(n, flags, id=f"{n}:{' '.join(flags.split())}", marks=[pytest.mark.long] * ((n, flags) in long))
        for n, flags in (*layouts, *long)
    ]
    return pytest.mark.parametrize(("ranks", "layout"), cases)


def batch_of_12(ranks, layout):
    """With two passes a step wherever that divides, and three under HSDP, whose last pass differs."""
    per_copy = 12 // (ranks // 2 if TP in layout else ranks)
    passes = 2 if per_copy % 2 == 0 else 3 if HSDP in layout else 1
    return f"{layout} --batch-size {per_copy // passes} --gradient-accumulation-steps {passes}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A trained checkpoint, whose biases and moments are not zero."""
    folder, before = tmp_path_factory.mktemp("base"), Path.cwd()
    write_data(folder)
    os.chdir(folder)
    pretrain("--train-iters 4").succeeded()
    os.chdir(before)
    return folder / "ck/glm/4"


def three_steps(base, clip):
    return (
        f"--load-pretrained {base} --train-iters 3 --lr 1e-4 --lr-decay-style constant --clip-grad {clip} {NO_DROPOUT}"
    )


@pytest.fixture(scope="module")
def plain_runs(base):
    """For each clipping, the norms and moments of a bare PyTorch loop over padded samples."""
    os.chdir(base.parents[2])
    (steps,) = (
        pretrain(f"{three_steps(base, 0)} --batch-size 12 --experiment-name samples", prepare=_batches)
        .succeeded()
        .values
    )
    results = {}
    for clip in (0, 0.05):
        model, norms = pretrained(base), []
        named = dict(model.named_parameters())
        groups = [
            {"params": [p for p in named.values() if p.dim() == dim], "weight_decay": decay}
            for dim, decay in ((2, 0.01), (1, 0))
        ]
        adam = torch.optim.AdamW(groups, lr=1e-4)
        for samples in steps:
            adam.zero_grad()
            logits = [
                model(tokens[None], positions[None], sep)[0][0, scored] for tokens, positions, sep, scored, _ in samples
            ]
            F.cross_entropy(torch.cat(logits), torch.cat([sample[-1] for sample in samples])).backward()
            norms.append(float(torch.nn.utils.clip_grad_norm_(named.values(), clip or 1e9)))
            adam.step()
        results[clip] = (
            norms,
            {f"{name}.{key}": adam.state[p][key] for name, p in named.items() for key in ("exp_avg", "exp_avg_sq")},
        )
    assert min(results[0.05][0]) > 0.05, "the clipping must bite"
    return results


def _batches():
    from training import pretraining

    steps, original = [], pretraining.token_microbatch

    def noting(samples):
        def tensor(values):
            return torch.from_numpy(ids(values).copy())

        steps.append(
            [
                (tensor(s.tokens), tensor([s.positions, s.block_positions]), s.sep, tensor(s.scored), tensor(s.targets))
                for s in samples
            ]
        )
        del steps[3:]
        return original(samples)

    pretraining.token_microbatch = noting
    return steps


@each(LAYOUTS, long=MORE_LAYOUTS)
@pytest.mark.parametrize("clip", [pytest.param(0, marks=pytest.mark.long), 0.05])
def test_the_file_holds_the_live_masters_of_a_correct_run(base, plain_runs, ranks, layout, clip):
    outcome = pretrain(f"{three_steps(base, clip)} {batch_of_12(ranks, layout)}", ranks, spies.live_masters).succeeded()
    saved, size = weights("ck/glm/3"), 2 if TP in layout else 1
    for first in range(0, ranks, size):
        assert_same_tensors(saved, spies.join_shards(outcome.values[first : first + size], 263))
    assert manifest("ck/glm/3")["widened"] == []
    values = torch.cat([tensor.flatten() for tensor in saved.values()])
    assert all((values.to(half).float() != values).float().mean() > 0.9 for half in (torch.float16, torch.bfloat16))

    tolerance = next(value for flag, value in TOLERANCES.items() if flag in layout)
    norms, wanted = plain_runs[clip]
    assert logged("glm", "grad_norm") == pytest.approx(norms, rel=tolerance)
    for key in ("exp_avg", "exp_avg_sq"):
        found, plain = (
            {name: v for name, v in each.items() if name.endswith(key)} for each in (moments("ck/glm/3"), wanted)
        )
        assert relative_error(found, plain) < tolerance
    assert "".join(outcome.outputs[1:]) == "", "only rank 0 talks"


ODD_LAYOUTS = [
    (3, FP16),
    (3, "--zero-stage 1"),
    (3, "--zero-stage 2 --bf16"),
    (3, f"--zero-stage 3 {FP16}"),
    (1, "--zero-stage 3"),
    (2, TP),
    (4, "--zero-stage 3 --bf16"),
]


def assert_saved_again(folder, base):
    assert_same_files(folder, base)
    assert manifest(folder)["optimizer_scalars"] == manifest(base)["optimizer_scalars"]


@each(ODD_LAYOUTS)
def test_a_state_loaded_and_saved_again_is_byte_identical(base, ranks, layout):
    pretrain(f"--load {base} --train-iters 4 {layout}", ranks).succeeded()
    assert_saved_again("ck/glm/4", base)


@each(LAYOUTS, long=MORE_LAYOUTS)
def test_a_state_that_is_saved_again_and_frozen_weights_keep_the_bits_they_were_loaded_with(base, ranks, layout):
    again = f"--load {base} --train-iters 4 --experiment-name again"
    frozen = f"--load-pretrained {base} --train-iters 2 --freeze-transformer --tune-prefix-layers 1"
    launch(run_each, ranks, "pretrain", [pretrain_flags(f"{flags} {layout}") for flags in (again, frozen)]).succeeded()
    assert_saved_again("ck/again/4", base)
    before, after = weights(base), weights("ck/glm/2")
    assert {name for name in before if not same_bits(before[name], after[name])} == {
        n for n in before if ".layers.0." in n
    }
    assert all(".layers.0." in name for name in moments("ck/glm/2"))
    assert manifest("ck/glm/2")["widened"] == []


@each(
    [
        (1, FP16),
        *((2, f"{engine} {FP16}") for engine in ENGINES),
        (4, f"{TP} --zero-stage 3 --bf16"),
        (2, "--zero-stage 2 --cpu-optimizer --bf16"),
    ],
    long=[(3, f"--fsdp {FP16}")],
)
def test_longer_positions_at_rate_zero_keep_every_loaded_bit(base, ranks, layout):
    grow = f"--load-pretrained {base} --max-position-embeddings 101 --seq-length 100"
    pretrain(f"{grow} --train-iters 2 --lr 0 {layout}", ranks, shape="").succeeded()
    pretrain(f"{grow} --train-iters 0 --experiment-name fp32", shape="").succeeded()
    before, after = weights(base), weights("ck/glm/2")
    assert logged("glm", "skipped") == [0, 0]
    assert {len(after[name]) for name in after if "position" in name} == {102}
    assert_same_tensors({name: after[name][: len(tensor)] for name, tensor in before.items()}, before)
    assert_same_tensors(after, weights("ck/fp32/0"))


RESUMED = [
    (1, FP16),
    (3, FP16),
    (3, ""),
    *((2, f"{engine} {FP16}") for engine in ENGINES),
    (3, "--zero-stage 2"),
    (2, f"--zero-stage 2 --cpu-optimizer {FP16}"),
    (3, f"--fsdp {FP16}"),
]
MORE_RESUMED = [
    (4, f"{HSDP} {FP16} --checkpoint-activations"),
    (2, "--fsdp --bf16 --async-save"),
    (4, f"{TP} --zero-stage 1 {FP16} --checkpoint-activations"),
    (3, "--zero-stage 3 --bf16"),
    (2, f"--zero-stage 3 --cpu-optimizer {FP16}"),
]


@each(RESUMED, long=MORE_RESUMED)
def test_resuming_is_bit_exact_with_dropout_and_across_overflows(ranks, layout):
    flags = f"{layout} --train-iters 6 --warmup 0.3 --gradient-accumulation-steps 2 --batch-size 2"
    flags += " --loss-scale-window 2 --min-scale 128 --log-interval 2"  # each halving down to there is one more try
    overflow = partial(spies.poison, "transformer.layers.1.mlp.dense_h_to_4h.weight", {2, 3}, ranks - 1)
    pretrain(f"{flags} --experiment-name whole", ranks, overflow).succeeded()
    for _ in range(2):
        pretrain(f"{flags} --resume --exit-interval 3", ranks, overflow).succeeded()
    assert_same_files("ck/glm/6", "ck/whole/6")
    assert logged("glm", "skipped") == [1, 1, 0]
    for field in ("iteration", "loss", "lr", "grad_norm", "loss_scale"):
        assert logged("glm", field) == logged("whole", field)


def test_a_run_handed_from_layout_to_layout_follows_an_unbroken_one():
    flags = f"--train-iters 10 --gap-sentence-prob 0.2 --bert-prob 0.4 {NO_DROPOUT}"
    (whole,) = pretrain(f"{flags} --batch-size 12 --experiment-name whole", 1, spies.samples_seen).succeeded().values
    seen = {}
    for ranks, layout in ((2, "--zero-stage 2"), (2, "--fsdp"), (3, "--zero-stage 3"), (2, TP), (1, "")):
        outcome = pretrain(
            f"{flags} --resume --exit-interval 2 {batch_of_12(ranks, layout)}", ranks, spies.samples_seen
        ).succeeded()
        for of_rank in outcome.values[:: 2 if layout == TP else 1]:
            for iteration, samples in of_rank.items():
                seen.setdefault(iteration, []).extend(samples)
    assert seen == whole
    assert logged("glm", "loss") == pytest.approx(logged("whole", "loss"), abs=1e-4)


@pytest.mark.parametrize(
    "run", [partial(pretrain, shape=SHAPE), pretrain, finetune], ids=["left to right", "GLM", "finetuning"]
)
def test_one_global_batch_gives_one_run_however_it_is_divided(run):
    # The last batch of an epoch has 5 of the 21 examples, and so leaves some passes short.
    flags = f"--train-iters 6 --epochs 2 --lr 1e-3 {NO_DROPOUT}"
    divisions = {
        "one": (1, "--batch-size 8"),
        "two": (2, "--batch-size 4"),
        "four": (2, "--batch-size 2 --gradient-accumulation-steps 2"),
    }
    for name, (ranks, batch) in divisions.items():
        run(f"{flags} {batch} --experiment-name {name}", ranks).succeeded()
        assert logged(name, "loss") == pytest.approx(logged("one", "loss"), rel=1e-5)
        assert relative_error(moments(f"ck/{name}/6"), moments("ck/one/6")) < 1e-4


@pytest.mark.parametrize("engine", ["", "--zero-stage 2", "--zero-stage 3", "--fsdp"])
def test_a_rank_left_without_samples_changes_nothing(engine):
    flags = f"--epochs 1 --lr 1e-3 {NO_DROPOUT}"  # 21 examples: the second step has one
    finetune(f"{flags} --batch-size 20 --experiment-name one").succeeded()
    finetune(f"{flags} --batch-size 5 --gradient-accumulation-steps 2 {engine}", 2).succeeded()
    assert relative_error(moments("ck/glm/2"), moments("ck/one/2")) < 1e-4


def _product_dtypes():
    seen, forward = [], widened.Linear.forward
    dispatch._is_plain_product = lambda *_: False
    widened.Linear.forward = lambda ctx, rows, weight, *more: (
        seen.append((str(rows.dtype), len(weight))) or forward(ctx, rows, weight, *more)
    )
    return seen


@pytest.mark.parametrize("engine", [*ENGINES, "--fsdp"])
def test_only_the_named_layers_compute_in_fp32(engine):
    (seen,) = (
        pretrain(f"--train-iters 1 {FP16} --fp32-modules layers.1.mlp {engine}", 1, _product_dtypes).succeeded().values
    )
    assert [dtype for dtype, _ in seen[:9]] == ["torch.float16"] * 6 + ["torch.float32"] * 2 + ["torch.float16"]


class _LiveBytes(TorchDispatchMode):
    """The most memory that tensors of a weight's size have taken at once, beyond the rank's own partitions."""

    def __init__(self, shapes):
        super().__init__()
        self.sizes, self.live, self.peaks = {rows * columns for rows, columns in shapes}, {}, [0]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        from torch.multiprocessing.reductions import StorageWeakRef

        result = func(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and result.untyped_storage().nbytes() // result.element_size() in self.sizes
        ):
            storage = result.untyped_storage()
            self.live[StorageWeakRef(storage)] = storage.nbytes() // result.element_size()
            self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
            self.peaks[0] = max(self.peaks[0], sum(self.live.values()))
        return result


def _whole_weights_held():
    mode = _LiveBytes([(3 * 96, 96), (96, 96), (4 * 96, 96)])
    mode.__enter__()
    return mode.peaks


@pytest.mark.long
def test_under_zero_3_no_rank_holds_the_whole_model():
    config = {
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_live_parameters": 0,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 1000,
        }
    }
    Path("zero3.json").write_text(json.dumps(config))
    flags = (
        f"--num-layers 12 --hidden-size 96 {FP16} --train-iters 2 --exit-interval 1 --resume --checkpoint-activations"
    )
    whole = 12 * 12 * 96 * 96
    assert pretrain(f"{flags} --experiment-name native", 1, _whole_weights_held).succeeded().values[0][0] >= whole
    for _ in ("build, train and save", "load, train and save"):
        outcome = pretrain(f"{flags} --deepspeed --deepspeed_config zero3.json", 5, _whole_weights_held).succeeded()
        assert max(peak for (peak,) in outcome.values) < whole / 3
