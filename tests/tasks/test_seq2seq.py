"""Seq2seq, blank filling and language-model evaluation, on small models."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mpu
from arguments import FINETUNE, parse
from tasks.language_modelling import detokenised
from tasks.registry import find_task
from tasks.seq2seq.pairs import XSUM_SPLITS
from tasks.seq2seq.rouge import Rouge
from tasks.seq2seq.task import as_lines
from tests.data_utils.test_corpus import bytes_tokenizer
from tests.support.launch import launch, on_ranks
from tests.support.models import pretrained, spec_of
from tests.support.programs import NO_DROPOUT, QUICK, SHAPE, manifest, pretrain, run_program, tool, write_lines

PAIRS = {"qqq qq": "boat", "zz zzzz": "the river", "kkkk": "night"}
LENGTHS = "--src-seq-length 24 --tgt-seq-length 12"


def write(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def finetune(flags, ranks=1):
    return launch(run_program, ranks, "finetune", f"{QUICK} {flags}")


def result(name="glm"):
    return json.loads(Path("runs", name, "test_results.json").read_text())


def task_of(name, flags):
    args = parse(FINETUNE, f"--task {name} --block-lm --data-dir data {flags}".split())
    return find_task(name)(args, spec_of(args, bytes_tokenizer()))


@pytest.fixture
def _pairs():
    for split, copies in (("train", 4), ("val", 1)):
        write(f"data/{split}.source", [*PAIRS] * copies)
        write(f"data/{split}.target", [*PAIRS.values()] * copies)


@pytest.mark.usefixtures("_pairs")
@pytest.mark.parametrize(
    "flags",
    [
        "--block-lm --task customization",
        pytest.param("--task cnn_dm", marks=pytest.mark.long),
        pytest.param("--block-lm --task gigaword --attend-padding", marks=pytest.mark.long),
    ],
)
def test_a_model_learns_to_write_its_targets_and_does_so_under_every_layout(flags):
    flags += f" --data-dir data {LENGTHS} --select-topk --num-beams 2 --eval-batch-size 1"
    training = "--epochs 150 --eval-epoch 150 --save-epoch 150 --batch-size 12 --label-smoothing 0.05 --lr 2e-2"
    finetune(f"{SHAPE} {flags} {training} {NO_DROPOUT}").succeeded()
    assert (
        Path("runs/glm/dev.jsonl.hyps").read_text()
        == Path("runs/glm/dev.jsonl.refs").read_text()
        == Path("data/val.target").read_text()
    )
    assert result()["rouge-1"] == result()["rouge-l"] == 1
    assert manifest("ck/glm/best")["record"]["attend_padding"] == ("padding" in flags)
    write("data/test.source", PAIRS)
    flags = f"{flags.replace('--attend-padding', '')} --load-pretrained ck/glm --epochs 1 --lr 0"
    for name, layout in (("split", "--model-parallel-size 2"), ("zero", "--zero-stage 3")):
        finetune(
            f"{flags} {layout} --experiment-name {name}",
            2,
        ).succeeded()
        assert Path(f"runs/{name}/test.jsonl.hyps").read_text() == Path("data/val.target").read_text()
        assert result(name) == {"type": "test", "split": "test"}


@pytest.mark.parametrize(
    ("name", "flags", "wanted"),
    [
        ("cnn_dm", "", "[CLS][MASK] Content: a ( b ) c's<|startofpiece|> x[SEP]y"),
        ("cnn_dm_original", "--src-seq-length 15 --tgt-seq-length 3", "[CLS][MASK] Content: a -<|startofpiece|> x"),
        ("customization", "--src-seq-length 7", "[CLS]c 's[MASK]<|endoftext|><|startofpiece|> x<S_SEP>y"),
        (
            "gigaword",
            "--src-seq-length 24 --attend-padding",
            "[CLS][MASK] Content: a ( b ) c's<|endoftext|><|startofpiece|> x[SEP]y",
        ),
        ("xsum", "", "[CLS][MASK] Content: Two lines.<|startofpiece|> Short."),
    ],
)
def test_each_tasks_layout(name, flags, wanted):
    write("data/train.source", ["a -LRB- b -rrb- c 's"])
    write("data/train.target", ["x<S_SEP>y"])
    write_lines(f"data/{XSUM_SPLITS}", [{"train": ["7"]}])
    write(
        "data/7.summary",
        ["[SN]URL[SN]", "x", "[SN]FIRST-SENTENCE[SN]", "Short.", "", "[SN]RESTBODY[SN]", "Two", "lines."],
    )
    task = task_of(name, flags)
    task.load("train")
    sample, tokens = task.sample(0), task.sample(0).tokens.tolist()
    assert task.tokenizer.decode(tokens) == wanted
    assert (sample.sep, sample.positions[-1]) == (
        tokens.index(task.tokenizer["sop"]),
        tokens.index(task.tokenizer["MASK"]),
    )
    assert (sample.targets[-1] == task.tokenizer["eop"]) == ("--tgt" not in flags)


@pytest.mark.usefixtures("_pairs")
def test_bad_pairs_and_lengths_are_refused():
    flags = f"{SHAPE} --task customization --data-dir data --epochs 1"
    finetune(f"{flags} --src-seq-length 60 --tgt-seq-length 10").refused("do not fit", "64 positions")
    write("data/train.target", ["one", "two"])
    finetune(flags, 2).refused("train.source has 12 lines", "train.target has 2")
    write("data/train.target", ["one", "", "two"])
    finetune(flags).refused("train.target, line 2 is empty")


@pytest.mark.usefixtures("_pairs")
def test_a_2021_checkpoint_is_scored_with_its_padding_and_its_plain_quotes():
    pretrain("--train-iters 1").succeeded()
    tool("export", "ck/glm", "old", "--format", "glm")
    for name, flags, wanted in (
        ("scored", "--load-pretrained old --epochs 0", (True, True)),
        ("tuned", "--load-pretrained old --epochs 1", (False, True)),
        ("heir", "--load-pretrained ck/tuned --epochs 0", (False, True)),
        ("ours", "--load-pretrained ck/glm --epochs 0", (False, False)),
    ):
        finetune(f"{SHAPE} {flags} --task cnn_dm_original --data-dir data --experiment-name {name}").succeeded()
        config = json.loads(Path("runs", name, "config.json").read_text())
        assert (config["attend_padding"], config["fold_quotes"]) == wanted


def _smoothed():
    mpu.initialize_model_parallel(dist.get_world_size())
    torch.manual_seed(0)
    words, targets = mpu.VocabParallelEmbedding(7, 4), torch.randint(7, (5,))
    hidden = torch.randn(5, 4, requires_grad=True)
    ours = words.cross_entropy(hidden, targets, 0.2)
    wanted = F.cross_entropy(words.logits(hidden), targets, label_smoothing=0.2, reduction="none")
    torch.testing.assert_close(
        *((loss, torch.autograd.grad(loss.sum(), (hidden, words.weight))) for loss in (ours, wanted))
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_label_smoothing_is_pytorchs(ranks):
    assert on_ranks(_smoothed, ranks) == [None] * ranks


def test_rouge_is_stemmed_and_keeps_short_sentences():
    scores = Rouge()(["Boats rose. It slept."], ["It slept. Boat sank."])
    assert scores == pytest.approx({"rouge-1": 0.75, "rouge-2": 1 / 3, "rouge-l": 0.75})
    assert Rouge()(["\u0434\u0430 \u6cb3\u6c34 up"], ["\u0414\u0430 \u6cb3 up now"])["rouge-1"] == 0.75


def test_a_file_of_texts_changes_only_their_line_breaks():
    assert as_lines([" a\u3000b  c", "d\r\ne\u2028f\n"], [1, 3]) == "a\u3000b  c\n\nd e f\n"


def test_blank_filling():
    for name in ("train", "valid", "test"):
        write(f"data/{name}.txt", ["aa bb cc dd"] * 8)
    write("data/blank/test.maskratio0.25.blank", ["aa <blank> cc dd", "<blank> bb cc dd", "aa bb"])
    task = task_of("blank", "--blank-maskratio 0.5")
    task.load("train")
    drawn = {
        task.tokenizer.decode(task.sample(0, epoch).tokens.tolist()).replace("<|startofpiece|>", "|")
        for epoch in range(60)
    }
    assert len(drawn) == 6
    assert {" aa [MASK] dd| bb cc", " [MASK] bb [MASK] dd| aa| cc"} < drawn
    flags = f"{SHAPE} --block-lm --task blank --data-dir data --blank-maskratio 0.25 {LENGTHS} {NO_DROPOUT}"
    finetune(f"{flags} --epochs 300 --save-epoch 300 --batch-size 8").succeeded()
    assert Path("runs/glm/test.jsonl.hyps").read_text().splitlines() == ["aa bb cc dd", "aa bb cc dd", "aa bb"]


@pytest.mark.parametrize("reading", ["", "--unidirectional"])
def test_a_glms_perplexity_scores_each_token_once_under_every_layout(reading):
    pretrain("--train-iters 20").succeeded()
    lines = ["the river rose in the night.", "a boat.", "x"]
    write("documents.txt", lines)
    model, tokenizer, total = pretrained("ck/glm"), bytes_tokenizer(), 0.0
    for text in map(tokenizer.encode, lines):
        for place in range(1, len(text)):  # each token on its own, in the window that first reaches it
            end = min(len(text), 10 + 4 * math.ceil(max(0, place - 9) / 4))
            start, first_new = max(0, end - 10), 1 if place < 10 else 10 + (place - 10) // 4 * 4
            known = start + 1 if reading else first_new
            part_a, part_b = (
                [tokenizer["ENC"], *text[start:known], tokenizer["MASK"]],
                [tokenizer["sop"], *text[known:place]],
            )
            positions = [
                [*range(len(part_a)), *[len(part_a) - 1] * len(part_b)],
                [*[0] * len(part_a), *range(1, len(part_b) + 1)],
            ]
            total -= (
                model(torch.tensor([part_a + part_b]), torch.tensor([positions]), len(part_a))[0][0, -1]
                .log_softmax(0)[text[place]]
                .item()
            )
    flags = "--task language_model --valid-data documents.txt --load-pretrained ck/glm"
    flags += f" --seq-length 11 --overlapping-eval 4 {reading}"
    for number, (ranks, layout) in enumerate([(1, ""), (3, "--zero-stage 3"), (2, "--model-parallel-size 2")]):
        outcome = finetune(f"{flags} --eval-batch-size 2 {layout} --experiment-name {number}", ranks).succeeded()
        assert "Protocol: each line is one text" in outcome.output
        assert result(str(number))["avg loss"] == pytest.approx(total / 33, rel=1e-5)
        assert result(str(number))["adjusted ppl"] == pytest.approx(math.exp(min(20, total / 6)), rel=1e-3)


def test_a_glm_sees_lambada_as_one_blank():
    write_lines("passages.jsonl", [{"text": "a long way home"}])
    task = task_of("lambda", "--valid-data passages.jsonl --seq-length 16")
    task.load("dev")
    (sample,) = task._samples
    assert task.tokenizer.decode(sample.tokens.tolist()) == "[CLS]ong way[MASK]<|endoftext|><|startofpiece|> hom"
    assert task.tokenizer.decode(sample.targets.tolist()) == " home"


def test_wikitext_is_detokenised():
    assert detokenised(' = = A = = \n It \'s 1 @,@ 000 ( " so @-@ so " ) . \n') == ' == A ==\nIt\'s 1,000 ("so-so").\n'
