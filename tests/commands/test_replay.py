"""`mastercopy replay`: it finds where a run went wrong, and brings back what was pruned."""

import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mastercopy.live.wrappers import unwrap
from tests.gpu.support import RANKS, TP
from tests.support import spies
from tests.support.exact import run
from tests.support.launch import on_gpus
from tests.support.programs import finetune_flags, pretrain_flags

EXACT = "--deterministic --global-batch-size 7 --batch-size 2"
PRETRAIN = f"pretrain {pretrain_flags(f'{EXACT} --train-iters 6 --save-interval 2 --log-interval 4 --eval-interval 3')}"
CB = finetune_flags(f"{EXACT} --block-lm --cloze-eval --epochs 2 --save-interval 2 --validation-metric loss")


def files_in(*folders):
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _flip_a_bit_of_a_gradient(iteration):
    """The lowest bit of one value, in one microbatch of the last rank."""
    flipped = []

    def install(trainer):
        def flip(gradient):
            if trainer.progress.iteration + 1 != iteration or dist.get_rank() < dist.get_world_size() - 1 or flipped:
                return gradient
            flipped.append(iteration)
            gradient = gradient.clone()
            gradient.view(torch.int32)[3, 5] ^= 1
            return gradient

        unwrap(trainer.engine.model).get_parameter("transformer.layers.1.attention.dense.weight").register_hook(flip)

    spies.after("__init__", install)


def test_it_names_the_step_in_which_one_bit_of_one_ranks_gradient_flipped():
    run(PRETRAIN, ranks=2, prepare=partial(_flip_a_bit_of_a_gradient, 5)).succeeded()
    output = run("replay ck/glm/2 --to 4").succeeded().output
    assert "The digests of 2 step(s) are those in runs/glm/digests.jsonl" in output
    assert "The weights and moments are those of ck/glm/4, byte for byte" in output
    run("replay ck/glm/2 --to 6 --output again", ranks=3).refused("step 5 is the first that differs")
    assert not Path("again").exists()


def _flip_a_bit_of_a_moment():
    def flip(trainer):
        if trainer.progress.iteration == 4:
            next(iter(trainer.engine.optimizer.state.values()))["exp_avg_sq"].view(torch.int32)[3, 5] ^= 1

    spies.after("step", flip)


def test_it_finds_a_fault_that_only_the_checkpoint_shows():
    run(PRETRAIN, prepare=_flip_a_bit_of_a_moment).succeeded()
    run("replay ck/glm/2 --to 4").refused("step 4 differs from the run's checkpoint ck/glm/4, in optimizer.safetensors")


@pytest.mark.parametrize(
    ("line", "ranks", "replaying", "is_on_gpus"),
    [
        (f"{PRETRAIN} --fp16 --initial-loss-scale 4e6 --loss-scale-window 1", 2, 3, False),
        (f"finetune {CB} --lora-rank 2 --lora-dropout 0.1 --bf16 --fp32-layernorm --fsdp", 3, 2, False),
        (f"{PRETRAIN} {TP}", 2, 4, False),
        pytest.param(f"finetune {CB} --bf16", RANKS, 1, True, marks=pytest.mark.gpu),
    ],
    ids=["fp16", "LoRA under FSDP", "tensor parallel", "GPU"],
)
def test_a_pruned_checkpoint_comes_back_byte_for_byte_on_other_ranks(line, ranks, replaying, is_on_gpus):
    with on_gpus() if is_on_gpus else nullcontext():
        run(line, ranks=ranks).succeeded()
        pruned = contents("ck/glm/4")
        shutil.rmtree("ck/glm/4")
        before = files_in("ck", "runs")
        run("replay ck/glm/2 --to 4 --output back", "replay back --to 6", ranks=replaying).succeeded()
    assert contents("back") == pruned
    assert files_in("ck", "runs") == before


def test_it_replays_from_a_bucket_and_writes_to_it(store):
    run(f"{PRETRAIN} --save {store.url}/ck").succeeded()
    output = run(f"replay {store.url}/ck/glm/2 --to 4 -o {store.url}/back", ranks=2).succeeded().output
    assert "byte for byte" in output
    assert contents(store.download("back", "back")) == contents(store.download("ck/glm/4", "saved"))


def test_it_finds_its_own_log_and_takes_the_paths_of_what_has_moved():
    run(PRETRAIN, f"{PRETRAIN} --overwrite --train-iters 3").succeeded()
    Path("moved").mkdir()
    for name in ("runs", "corpus.txt"):
        Path(name).rename(Path("moved", name))
    line = "replay ck/glm/superseded-1/2 --train-data moved/corpus.txt"
    run(f"{line} --to 3").refused("nothing to compare", "--summary-dir")
    output = run(f"{line} --to 3 --summary-dir moved", f"{line} --to 5 --output unsaved").succeeded().output
    assert "those in moved/runs/glm/superseded-1/digests.jsonl" in output
    assert "3 step(s) were not compared" in output
    run("replay unsaved --to 6 --train-data moved/corpus.txt --output last").succeeded()
    assert contents("last") == contents("ck/glm/superseded-1/6")


def test_it_names_the_settings_that_the_run_changed_on_its_way():
    Path("other.txt").write_text(Path("corpus.txt").read_text()[::-1])
    first = f"{PRETRAIN} --train-data 3 corpus.txt 1 other.txt --exit-interval 3 --resume"
    run(first, f"{first} --train-data 1 corpus.txt 1 other.txt --lr 1e-3 --exit-interval 5").succeeded()
    run("replay ck/glm/4 --to 5").succeeded()
    run("replay ck/glm/2 --to 5").refused("is the first that differs", "--lr 0.01 -> 0.001")
    run(f"{PRETRAIN} --resume --deterministic=false --train-data 1 corpus.txt 1 other.txt --lr 1e-3").succeeded()
    run("replay ck/glm/4 --to 6").refused("step 6 differs", "(--deterministic True -> False)")


def _damage(path):
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 1
    Path(path).write_bytes(content)


def test_a_damaged_checkpoint_is_neither_called_equal_nor_mended_but_can_be_brought_back():
    run(PRETRAIN, f"{PRETRAIN} --load-pretrained ck/glm --lora-rank 2 --experiment-name lora").succeeded()
    whole = contents("ck/glm/4")
    _damage("ck/glm/4/model.safetensors")
    _damage("ck/lora/2/model-00001-of-00002.safetensors")
    before = files_in("ck")
    run("replay ck/glm/2 --to 4").refused("has since been damaged", "--output")
    assert "has since been damaged" in run("replay ck/glm/2 --to 4 --output back").succeeded().output
    assert contents("back") == whole
    run("replay ck/lora/2 --to 4").refused("model-00001-of-00002.safetensors")
    assert files_in("ck") == before


def test_what_cannot_be_replayed_is_refused():
    plain = PRETRAIN.replace("--deterministic", "--experiment-name plain")
    Path("other.txt").write_text(Path("corpus.txt").read_text()[::-1])
    blend = f"{PRETRAIN} --train-data 3 corpus.txt 1 other.txt --experiment-name blend"
    run(PRETRAIN, plain, blend, f"{PRETRAIN} --no-save-optim --experiment-name light").succeeded()
    for arguments, words in {
        "ck/plain/2 --to 4": "was not trained with --deterministic",
        "ck/light/2 --to 4": "holds no optimizer state",
        "ck/glm --to 4": "--to 4 is not after step 6",
        "ck/glm/2 --to 7": "the run ends at step 6",
        "ck/glm/2": "--to",
        "ck/glm/3 --to 4": "ck/glm/3",
        "'' --to 4": "CHECKPOINT is empty",
        "ck/glm/2 --to 4 --lr 1": "and no --lr",
        "ck/glm/2 ck/glm/4 --to 4": "and no ck/glm/4",
        "ck/glm/2 --to 4 --ouptut x": "--output?",
        "ck/glm/2 --to 5 -o ck/glm/9": "would hold step 5",
        "ck/glm/2 --to 5 -o corpus.txt/x": "cannot be written in",
        "ck/blend/2 --to 4 --train-data 1 corpus.txt 1 other.txt": "changed since the checkpoint was saved",
        "ck/glm/2 --to 4 --output ck/glm/4": "is not an empty folder",
        "ck/glm/2 --to 4 --train-data other.txt": "changed since the checkpoint was saved",
    }.items():
        run(f"replay {arguments}").refused(words)
