"""Each kind of task on the GPU path, beside the same job on the CPU."""

import json
from pathlib import Path

import pytest

import generate_samples
from ops.varlen_attention import VarlenAttention
from tests.gpu.support import FP16, RANKS, SHAPE, TP, needs, placed, tolerance
from tests.support import script_of_2021
from tests.support.launch import HAS_REAL_GPU, launch, on_gpus
from tests.support.programs import (
    NO_DROPOUT,
    QUICK,
    assert_same_tensors,
    logged,
    pretrain,
    run_program,
    write_lines,
)
from tests.support.reviews import predictions
from tests.support.tables import tickets

pytestmark = pytest.mark.gpu

CB = "--task CB --data-dir cb"
COPA = "--task COPA --data-dir copa --cloze-eval"
SEQ2SEQ = "--task customization --data-dir pairs --src-seq-length 24 --tgt-seq-length 8 --label-smoothing 0.1"
TABLE = "--train-data table.jsonl --text-key message --output-dropout 0 --task"
# The task, the layout, and whether attention goes unpadded.
CASES = {
    "cloze, GLM": (f"--block-lm {CB} --cloze-eval --pattern-id 1", f"--zero-stage 2 {FP16}", True),
    "cloze, GPT-2": (f"{CB} --cloze-eval --pattern-id 4 --checkpoint-activations", FP16, True),
    "cloze with a shared context": (f"--block-lm {COPA}", f"{TP} --bf16", True),
    "head": (f"--block-lm {CB} --output-dropout 0", "--zero-stage 3 --bf16", True),
    "head, some layers in fp32": (f"{CB} --output-dropout 0", f"{FP16} --fp32-layernorm --fp32-modules layers.0", True),
    "classify": (f"{TABLE} classify --label-key queue --class-weights balanced", "--zero-stage 2 --bf16", True),
    "multilabel": (f"{TABLE} multilabel --label-key tags --class-weights balanced", FP16, True),
    "regress": (f"--block-lm {TABLE} regress --label-key price", f"{TP} --bf16", True),
    "seq2seq": (f"--block-lm {SEQ2SEQ} --num-beams 2 --select-topk --no-repeat-ngram-size 2", "--zero-stage 1", False),
    "seq2seq, sampled": (f"{SEQ2SEQ} --top-p 0.9 --no-validation", f"{FP16} --deterministic", True),
}


def write_tasks():
    words = ["river", "boat and", "night", "the village church", "a field"]
    rows = [
        {"premise": f"The {one} rose.", "choice1": f"It was {other}.", "choice2": "No.", "question": "cause"}
        for one, other in zip(words, words[::-1], strict=True)
    ]
    write_lines("table.jsonl", tickets(24))
    Path("pairs").mkdir(exist_ok=True)
    for split in ("train", "val"):
        write_lines(f"copa/{split}.jsonl", [row | {"label": n % 2, "idx": n} for n, row in enumerate(rows * 2)])
        Path(f"pairs/{split}.source").write_text("".join(f"{word} {word}\n" for word in words * 2))
        Path(f"pairs/{split}.target").write_text("".join(f"{word[:5]}\n" for word in words * 2))


def _unpadded_calls():
    calls, attend = [], VarlenAttention.attend
    VarlenAttention.attend = lambda backend, query, *args: calls.append(len(query)) or attend(backend, query, *args)
    return calls


def assert_follows_the_cpu(task, layout, shape=SHAPE):
    ranks, placement = placed(layout)
    flags = f"{shape} {QUICK} {task} --epochs 1 --lr 1e-4 --seq-length 128 {NO_DROPOUT}"
    launch(run_program, 1, "finetune", f"{flags} --experiment-name cpu").succeeded()
    with on_gpus():
        outcome = launch(run_program, ranks, "finetune", f"{flags} {placement}", _unpadded_calls).succeeded()
    assert logged("glm", "loss") == pytest.approx(logged("cpu", "loss"), rel=2 * tolerance(layout))
    found, wanted = (json.loads(Path("runs", name, "test_results.json").read_text()) for name in ("glm", "cpu"))
    assert found == wanted if tolerance(layout) == tolerance("") else found.keys() == wanted.keys()
    return outcome.values[0]


@pytest.mark.parametrize("case", CASES)
def test_finetuning_follows_the_cpu(case):
    task, layout, unpadded = CASES[case]
    if "seq2seq" in case:
        needs("rouge_score")
    write_tasks()
    calls = assert_follows_the_cpu(task, layout)
    assert bool(calls) == unpadded


def save_encoder():
    import transformers

    letters = "abcdefghijklmnopqrstuvwxyz."
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    shape = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(pieces), **shape)).save_pretrained("encoder")
    transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)}).save_pretrained("encoder")


@pytest.mark.parametrize("layout", [f"{FP16} --checkpoint-activations", "--zero-stage 3 --bf16"])
def test_a_bert_follows_the_cpu(layout):
    needs("transformers")
    save_encoder()
    encoder = "--pretrained-bert --tokenizer-model-type encoder --output-dropout 0"
    assert assert_follows_the_cpu(CB, layout, encoder), "its attention should be unpadded"


@pytest.mark.parametrize("layout", [FP16, "--zero-stage 3"])
def test_evaluating_a_language_model_gives_the_cpus_perplexity(layout):
    pretrain("--train-iters 3", shape=SHAPE).succeeded()
    Path("text.txt").write_text(Path("corpus.txt").read_text()[:300])
    flags = "--task language_model --valid-data text.txt --epochs 0 --load-pretrained ck/glm --seq-length 48"
    ranks, placement = placed(layout)
    launch(run_program, 1, "finetune", f"{flags} --experiment-name cpu").succeeded()
    with on_gpus():
        launch(run_program, ranks, "finetune", f"{flags} {placement} --experiment-name gpu").succeeded()
    found, wanted = (json.loads(Path("runs", name, "test_results.json").read_text()) for name in ("gpu", "cpu"))
    assert found["ppl"] == pytest.approx(wanted["ppl"], rel=tolerance(layout))


def _generate(flags):
    generate_samples.main(flags.split())


@pytest.mark.parametrize(
    ("kind", "strategy", "layout"),
    [
        ("", "", FP16),
        ("", "--top-k 5 --top-p 0.9 --temperature 0.8 --deterministic", TP),
        ("--block-lm", "--num-beams 3 --no-repeat-ngram-size 3 --min-tgt-length 4", "--zero-stage 3"),
        ("", "--num-beams 2", "--zero-stage 2 --bf16"),
    ],
)
def test_generation_writes_what_the_cpu_writes(kind, strategy, layout):
    Path("corpus.txt").write_text("the river rose. a boat was tied.\n" * 40)
    pretrain("--train-iters 80 --lr 2e-3 --eval-iters 0", shape=f"{kind} {SHAPE}").succeeded()
    ending = " [MASK] tied." if kind else ""
    Path("prompts.txt").write_text("".join(f"{text}{ending}\n" for text in ("the riv", "a boat wa", "the river rose.")))
    flags = f"--load-pretrained ck/glm --input-file prompts.txt --tgt-seq-length 6 {strategy}"
    ranks, placement = placed(layout)
    wanted = launch(_generate, 1, flags).succeeded().outputs[0]
    with on_gpus():
        found = launch(_generate, ranks, f"{flags} {placement}").succeeded().outputs[0]
    texts = [[line for line in output.splitlines() if line.startswith("{")] for output in (found, wanted)]
    assert len(texts[0]) == 3
    assert texts[0] == texts[1]


@pytest.mark.parametrize("layout", ["--fp16", "--zero-stage 2 --fp16"])
def test_a_script_with_a_loop_of_its_own_follows_the_cpu(layout):
    ranks, layout = placed(layout)
    flags = [*layout.split(), *NO_DROPOUT.split(), "--deterministic"]
    with on_gpus():
        losses, unbroken, resumed = launch(script_of_2021.main, ranks, flags).succeeded().values[0]
    assert resumed == unbroken
    Path("ck").rename("ck-of-gpus")
    assert losses[:5] == pytest.approx(launch(script_of_2021.main, 1, flags).succeeded().values[0][0][:5], rel=1e-2)


def _transformers_run(output, stage, precision, resume=None):
    from tests.support import hf

    trainer = hf.trainer_for(hf.bert, output, stage, precision, full_determinism=True)
    trainer.train(resume)
    trainer.save_model()
    masters = hf.masters_of(trainer) if stage else {name: p.cpu() for name, p in trainer.model.named_parameters()}
    return hf.losses_of(trainer), masters, next(trainer.model.parameters()).device.type


@pytest.mark.parametrize(
    ("stage", "precision"), [(None, "fp16"), pytest.param(2, "bf16", marks=pytest.mark.long), (3, "fp16")]
)
def test_the_transformers_trainer_follows_the_cpu_and_resumes(stage, precision):
    needs("transformers", "accelerate", *["deepspeed"] * bool(stage))
    if not (stage or HAS_REAL_GPU):  # before 1.16, its autocast takes only the devices that it knows
        pytest.importorskip("accelerate", minversion="1.16")
    from tests.support import hf

    hf.save_bert()
    wanted, _, _ = launch(_transformers_run, RANKS, "cpu", None, "fp32").succeeded().values[0]
    with on_gpus():
        losses, masters, device = launch(_transformers_run, RANKS, "gpu", stage, precision).succeeded().values[0]
        launch(_transformers_run, RANKS, "resumed", stage, precision, "gpu/checkpoint-2").succeeded()
    assert device != "cpu"
    assert losses == pytest.approx(wanted, rel=tolerance(f"--{precision}"))
    for folder in ("gpu", "resumed"):
        assert_same_tensors(dict(hf.bert(folder).named_parameters()), masters)


@pytest.mark.parametrize(
    ("task", "data", "layout"),
    [
        (f"--block-lm {CB} --cloze-eval --pattern-id 1", "cb/val.jsonl", FP16),
        (COPA, "copa/val.jsonl", TP),
        (f"{SEQ2SEQ} --select-topk", "pairs/val.source", "--zero-stage 3"),
    ],
)
def test_predict_gives_the_cpus_rows(task, data, layout):
    if "pairs" in data:
        needs("rouge_score")
    write_tasks()
    launch(run_program, 1, "finetune", f"{SHAPE} {QUICK} {task} --epochs 1 --seq-length 128").succeeded()
    wanted = predictions(f"ck/glm {data}")
    ranks, placement = placed(layout)
    with on_gpus():
        found = predictions(f"ck/glm {data} --batch-size 2 {placement}", ranks)
    assert found == [pytest.approx(row, abs=10 * tolerance(layout)) for row in wanted]
