"""The loss curve is an interface: a change that only moves code must reproduce it.

The stored losses come from one processor, so the test allows for another's rounding. To compare two commits
to the last bit, run this on one machine in a checkout of each, and diff the output:

    python -m tests.training.test_recorded_losses
"""

import json
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest
import torch

from tests.conftest import write_data
from tests.support.launch import ROOT, on_gpus
from tests.support.programs import SHAPE, finetune, logged, manifest, pretrain, write_lines

FP16 = "--fp16 --initial-loss-scale 1024"
# Three uneven microbatches on each of two ranks.
STEPS = "--train-iters 6 --global-batch-size 11 --batch-size 2 --split-by documents"
EPOCHS = "--epochs 2 --global-batch-size 9 --batch-size 2"


def bert_head(flags):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
    model = transformers.AutoModel.from_config(transformers.BertConfig(**sizes))
    for parameter in model.parameters():  # Transformers may change the order in which it draws them
        parameter.data.copy_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)) / 4)
    model.save_pretrained("bert")
    return finetune(f"--pretrained-bert --tokenizer-model-type bert {EPOCHS} {flags}", 2, shape="")


def copa(flags):
    row = {"premise": "The boat was gone.", "choice1": "It rose.", "choice2": "We slept.", "question": "cause"}
    for split in ("train", "val"):
        write_lines(f"copa/{split}.jsonl", [row | {"idx": i, "label": i % 2} for i in range(12)])
    return finetune(f"--task COPA --data-dir copa --pattern-id 0 {EPOCHS} {flags}", 2)


def seq2seq(flags):
    Path("pairs").mkdir()
    for split in ("train", "val"):
        Path(f"pairs/{split}.source").write_text("the river rose\na boat\nin the night\n" * 4)
        Path(f"pairs/{split}.target").write_text("water\ngone\nthey slept\n" * 4)
    return finetune(f"--task customization --data-dir pairs --select-topk {EPOCHS} {flags}", shape=SHAPE)


def on_the_standin(flags):
    with on_gpus(real=False):
        return pretrain(f"{STEPS} {flags}", 2)


QUICK_RUNS = {
    "GLM pretraining": lambda: pretrain(STEPS, 2),
    "a cloze task": lambda: finetune(f"{EPOCHS} {FP16}", 2),
    "a BERT head": lambda: bert_head(""),
    "ZeRO-3": lambda: pretrain(f"{STEPS} {FP16} --zero-stage 3", 2),
}
RUNS = QUICK_RUNS | {
    "GPT-2, tensor parallel": lambda: pretrain(f"{STEPS} {FP16} --model-parallel-size 2", 2, shape=SHAPE),
    "recomputed and scaled": lambda: pretrain(f"{STEPS} {FP16} --checkpoint-activations --attention-scale 3"),
    "overflows": lambda: pretrain(f"{STEPS} --fp16 --initial-loss-scale 4e6 --zero-stage 1", 2),
    "ZeRO-2 with fp32 layers": lambda: pretrain(f"{STEPS} {FP16} --zero-stage 2 --fp32-layernorm", 2),
    "a GLM head": lambda: finetune(f"{EPOCHS} --pool-token start", shape=f"--block-lm {SHAPE}"),
    "a GPT-2 head": lambda: finetune(f"{EPOCHS} --freeze-transformer --tune-prefix-layers 1", shape=SHAPE),
    "a BERT head under ZeRO-3": lambda: bert_head(f"{FP16} --zero-stage 3"),
    "choices that share a context": lambda: copa("--loss-func mix"),
    "seq2seq": lambda: seq2seq("--label-smoothing 0.1"),
    "padded attention on the GPU path": lambda: on_the_standin(FP16),
}
STORED = ROOT / "tests/fixtures/losses.json"


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK_RUNS else pytest.mark.long) for n in RUNS])
def test_a_run_gives_its_stored_losses(name):
    RUNS[name]().succeeded()
    assert logged("glm", "loss") == pytest.approx(json.loads(STORED.read_text())[name], rel=5e-3)


def _exact_results(run):
    """Every loss and validation, and the last checkpoint's manifest with the checksum of each file."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(sys.stderr):
        write_data(Path(folder))
        run().succeeded()
        last = Path("ck/glm", Path("ck/glm/latest_checkpointed_iteration.txt").read_text())
        saved = manifest(last)
        del saved["xxh3_128"], saved["record"]["run"]  # a run's name is random
        validation = Path("runs/glm/validation.jsonl").read_text()
        return {"losses": logged("glm", "loss"), "validation": validation, "manifest": saved}


if __name__ == "__main__":
    print(json.dumps({name: _exact_results(run) for name, run in RUNS.items()}, indent=1, sort_keys=True))
