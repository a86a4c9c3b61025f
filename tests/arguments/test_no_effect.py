"""Every flag changes what a run does, or gets a notice, or is refused. A flag that gets a notice changes nothing.

The judge is a pair of real runs, with the flag and without. It does not ask the declarations.
"""

import io
import re
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

import pytest

import commands
from arguments import parse
from arguments.settings import FLAGS, flag_name
from mastercopy import MastercopyError
from tests.conftest import WORDS, write_data
from tests.support import chats, megatron
from tests.support.launch import on_ranks
from tests.support.outcomes import outcomes
from tests.support.programs import SHAPE, json_lines, pretrain, write_lines
from tests.support.reviews import save_encoder

# A value for each flag, far enough from the default to show in a run of a few steps.
_CHANGES = """
--task RTE --data-dir ../other --cloze-eval --pattern-id 2 --multi-token --loss-func hinge --pool-token pad
--truncation glm --wsc-negative --few-superglue --src-seq-length 20 --label-smoothing 0.3 --attend-padding
--chat-template ../other.jinja --chat-date 2001-02-03 --chat --system-prompt river
--label-key kind --columns a b c --class-weights balanced
--trust-head --blank-maskratio 0.5 --overlapping-eval 7 --unidirectional
--train-data ../other.txt --data-path ../other.txt --ignore-vocabulary --text-key other --data-encoding cp1252
--fold-quotes --split-by documents --document-end token --split 1,1,1 --shuffle --cache-dir cache --sample-one-document
--model-family llama --block-lm --num-layers 3 --hidden-size 24 --num-attention-heads 1 --max-position-embeddings 80
--position-init copy --rope-scaling linear --num-key-value-heads 1 --intermediate-size 12 --layernorm-epsilon 0.1
--rope-theta 5 --no-tie-embeddings --attention-bias --mlp-bias --pretrained-bert --tokenizer-type ChineseSPTokenizer
--tokenizer-model-type ../letters --tokenizer-path ../absent.model --task-mask --fix-command-token --vocab-size 300
--make-vocab-size-divisible-by 50 --add-tokens riv
--bert-prob 0.01 --gap-sentence-prob 0.49 --gap-sentence-ratio 0.9 --gpt-infill-prob 0.01 --gpt-min-ratio 0.01
--avg-block-length 9 --block-mask-prob 0.9 --short-seq-prob 0.9 --single-span-prob 0.9 --non-sentence-start 0.9
--no-shuffle-block --no-block-position
--train-iters 1 --epochs 3 --seq-length 40 --global-batch-size 3 --batch-size 1 --gradient-accumulation-steps 2
--lr 0.5 --warmup 0.4 --lr-decay-style cosine --lr-decay-ratio 0.7 --lr-decay-fraction 0.9 --lr-decay-iters 50
--weight-decay 0.5 --clip-grad 0.001 --optimizer muon --adam-beta1 0.5 --adam-beta2 0.5 --adam-eps 0.1
--hidden-dropout 0.5 --attention-dropout 0.5 --output-dropout 0.5 --freeze-transformer --tune-prefix-layers 2
--head-lr-scale 3 --lora-rank 3 --lora-alpha 50 --lora-dropout 0.5 --lora-modules dense --planned-iters 40
--continuous-prompt --num-prompt-tokens 6 --prefix-prompt 2 --prompt-func mlp --prompt-init
--valid-data ../other/val.jsonl --test-data ../other/test.jsonl --eval-batch-size 1 --eval-interval 1 --eval-iters 2
--eval-epoch 2 --no-validation --validation-metric f1-macro --early-stopping 1 --eval-valid
--seed 7 --deterministic --reference-kernels --experiment-name other --summary-dir logs --log-interval 2
--report-to wandb
--load-pretrained ../ck/other --save elsewhere --resume --load ../ck/other --finetune --overwrite --save-interval 1
--save-epoch 2 --exit-interval 1 --keep-last 1 --async-save --no-save-optim --no-save-rng --no-load-optim
--no-load-rng --no-load-lr-scheduler --no-save --resume-if-same --save-minutes 1e-9
--fp16 --bf16 --fp32-modules *mlp* --fp32-layernorm --fp32-embedding --fp32-allreduce --tf32 --attention-scale 3
--loss-scale 2 --initial-loss-scale 4 --loss-scale-window 1 --min-scale 1e9 --on-overflow skip --hysteresis 1
--checkpoint-activations --checkpoint-num-layers 2 --compile --no-apex
--model-parallel-size 2 --zero-stage 1 --deepspeed --deepspeed_config ../ds.json --cpu-optimizer
--fsdp --fsdp-shard-size 2
--distributed-backend gloo --local_rank 0 --timeout-minutes 5
--prompt field --input-file ../other.txt --tgt-seq-length 3 --out-seq-length 9 --min-tgt-length 6 --num-beams 3
--length-penalty 5 --no-repeat-ngram-size 1 --select-topk --temperature 50 --top-k 2 --top-p 0.01
"""
CHANGES = {change.split()[0]: change.strip() for change in re.split(r"\s(?=--)", _CHANGES.strip())}

_CORPUS = "--train-data ../corpus.txt --seq-length 48 --split 8,1,1 --eval-iters 1 --batch-size 2"
_STEPS = "--save ck --log-interval 1 --lr 1e-2"
_PRETRAIN = f"pretrain {_CORPUS} {_STEPS} --train-iters 4 --save-interval 2"
_NEW_GLM = f"{_PRETRAIN} {SHAPE} --block-lm"
_FINETUNE = f"finetune {_STEPS} --epochs 2 --batch-size 2"
_CB = "--task CB --data-dir ../cb --seq-length 64"
_TABLE = "--task classify --train-data ../table.jsonl"
_CLOZE = f"{_FINETUNE} {_CB} --load-pretrained ../ck/glm --cloze-eval --pattern-id 1"
_SEQ2SEQ = f"{_FINETUNE} --task customization --data-dir ../cb --tgt-seq-length 6"
_ZERO_SHOT = "finetune --valid-data ../rows.jsonl"
_GENERATE = "generate --tgt-seq-length 6"

# Each of these meets every flag.
RUNS = {
    "a new GLM": _NEW_GLM,
    "a new GPT-2": f"{_PRETRAIN} {SHAPE}",
    "a new Llama": f"{_PRETRAIN} {SHAPE} --model-family llama",
    "cloze": _CLOZE,
    "a classifier head": f"{_FINETUNE} {_CB} --load-pretrained ../ck/glm",
    "a BERT": f"{_FINETUNE} {_CB} --seq-length 20 --pretrained-bert --tokenizer-model-type ../tiny-bert",
    "COPA": f"{_FINETUNE} --task COPA --data-dir ../copa --seq-length 64 --load-pretrained ../ck/glm --cloze-eval",
    "WSC": f"{_FINETUNE} --task WSC --data-dir ../wsc --seq-length 64 --load-pretrained ../ck/glm --cloze-eval",
    "seq2seq": f"{_SEQ2SEQ} --load-pretrained ../ck/glm --select-topk",
    "chat": f"{_FINETUNE} --task chat --train-data ../chats.jsonl --load-pretrained ../chat-model --seq-length 64",
    "a table": f"{_FINETUNE} {_TABLE} --load-pretrained ../ck/glm --global-batch-size 2",
    "no epochs": f"{_CLOZE} --epochs 0",
    "perplexity": f"{_ZERO_SHOT} --task wikitext --load-pretrained ../ck/gpt2",
    "LAMBADA": f"{_ZERO_SHOT} --task lambada --load-pretrained ../ck/glm",
    "generate": f"{_GENERATE} --load-pretrained ../ck/gpt2 --prompt river",
    "predict labels": "predict ../ck/cb ../cb/val.jsonl",
    "predict texts": "predict ../ck/seq2seq ../rows.jsonl",
}

_SCALE = "--loss-scale --initial-loss-scale --loss-scale-window --min-scale --on-overflow --hysteresis"
_SPANS = "--gap-sentence-ratio --gpt-infill-prob --gpt-min-ratio --avg-block-length --no-shuffle-block"
_HELD_OUT = "--eval-interval --eval-iters --eval-batch-size --split --shuffle"
_LOADING = "--no-load-optim --no-load-rng --no-load-lr-scheduler --finetune --overwrite"
_DECODING = "--length-penalty --min-tgt-length --temperature --top-k --top-p --select-topk --seed"

# Each of these meets the flags that its own values bear on.
VARIANTS = {
    "fp16": (f"{_NEW_GLM} --fp16", "--fp32-modules --fp32-layernorm --fp32-embedding --fp32-allreduce"),
    "a dynamic scale": (f"{_NEW_GLM} --fp16 --initial-loss-scale 8", "--loss-scale --loss-scale-window --min-scale"),
    "overflows": (
        f"{_NEW_GLM} --fp16 --initial-loss-scale 1e6 --on-overflow skip",
        "--initial-loss-scale --hysteresis",
    ),
    "retries": (f"{_NEW_GLM} --fp16 --initial-loss-scale 1e6", "--on-overflow --hysteresis"),
    "a fixed loss scale": (f"{_NEW_GLM} --fp16 --loss-scale 8", _SCALE),
    "fp16 without epochs": (f"{RUNS['no epochs']} --fp16 --eval-batch-size 3", f"{_SCALE} --batch-size"),
    "a constant rate": (f"{_NEW_GLM} --lr-decay-style constant --warmup 0", "--lr-decay-ratio --lr-decay-iters"),
    "no iterations": (f"{_NEW_GLM} --train-iters 0", "--lr --hidden-dropout --eval-interval --save-interval --seed"),
    "a long schedule": (f"{_NEW_GLM} --lr-decay-iters 30", "--planned-iters"),
    "wsd": (f"{_NEW_GLM} --lr-decay-style wsd", "--lr-decay-fraction"),
    "short spans": (f"{_NEW_GLM} --bert-prob 1", _SPANS),
    "sentences": (f"{_NEW_GLM} --bert-prob 0 --gap-sentence-prob 1 --gap-sentence-ratio 0.6", _SPANS),
    "long spans": (f"{_NEW_GLM} --bert-prob 0 --sample-one-document", _SPANS),
    "single spans": (f"{_NEW_GLM} --single-span-prob 1", f"{_SPANS} --bert-prob --gap-sentence-prob --short-seq-prob"),
    "nothing held out": (f"{_NEW_GLM} --split 1", _HELD_OUT),
    "no held-out batches": (f"{_NEW_GLM} --eval-iters 0", _HELD_OUT),
    "held-out files": (f"{_NEW_GLM} --valid-data ../other.txt --test-data ../other.txt", _HELD_OUT),
    "rows": (f"{_NEW_GLM} --train-data ../rows.jsonl --split 1", "--text-key"),
    "an indexed corpus": (f"{_PRETRAIN} {SHAPE} --train-data ../ids", "--text-key --cache-dir"),
    "task masks": (f"{_NEW_GLM} --task-mask", "--fix-command-token"),
    "recomputation": (f"{_NEW_GLM} --checkpoint-activations", "--checkpoint-num-layers"),
    "a used folder": (f"{_NEW_GLM} && {_NEW_GLM}", "--resume --overwrite --resume-if-same"),
    "curly quotes": (f"{_NEW_GLM} --train-data ../curly.txt", "--fold-quotes"),
    "end tokens": (f"{_PRETRAIN} {SHAPE} --train-data ../curly.txt --sample-one-document", "--document-end --split-by"),
    "an old encoding": (f"{_NEW_GLM} --train-data ../cp1252.txt --data-encoding cp1251", "--data-encoding"),
    "a continued run": (f"{_PRETRAIN} --load ../ck/glm", _LOADING),
    "only the weights": (f"{_PRETRAIN} --load ../ck/glm --finetune", _LOADING),
    "more positions": (f"{_CLOZE} --max-position-embeddings 70", "--position-init"),
    "LoRA": (f"{_CLOZE} --lora-rank 2", "--lora-alpha --lora-dropout --lora-modules --freeze-transformer"),
    "frozen layers": (f"{RUNS['a classifier head']} --freeze-transformer", "--tune-prefix-layers"),
    "a prompt": (f"{_CLOZE} --continuous-prompt --prefix-prompt 1", "--num-prompt-tokens --prompt-func --prompt-init"),
    "no validation": (f"{_CLOZE} --no-validation", "--eval-epoch --validation-metric --early-stopping --valid-data"),
    "no test": (f"{_CLOZE} --eval-valid", "--test-data"),
    "no progress": (f"{_CLOZE} --lr 0 --epochs 3", "--early-stopping"),
    "an early stop": (f"{_CLOZE} --lr 0 --epochs 3 --early-stopping 1", "--validation-metric"),
    "cloze left to right": (f"{_CLOZE} --load-pretrained ../ck/gpt2", "--multi-token"),
    "label words of one token": (
        f"{_FINETUNE} {_CB} {SHAPE} --block-lm --cloze-eval "
        "--tokenizer-type BertWordPieceTokenizer --tokenizer-model-type ../words",
        "--multi-token --tokenizer-model-type --length-penalty",
    ),
    "a head on one field": (f"{RUNS['a classifier head']} --task ../one-field.json", "--truncation"),
    "blanks": (
        f"{_FINETUNE} --task blank --data-dir ../blank --load-pretrained ../ck/glm --tgt-seq-length 12",
        "--blank-maskratio --eval-epoch --num-beams",
    ),
    "sampled targets": (f"{_SEQ2SEQ} --load-pretrained ../ck/glm --temperature 1", _DECODING),
    "sampling": (f"{RUNS['generate']} --top-k 50", _DECODING),
    "beams": (f"{_GENERATE} --load-pretrained ../ck/terse --prompt a --num-beams 2 --select-topk", _DECODING),
    "fewer positions": (f"{_GENERATE} --load-pretrained ../ck/terse --prompt a", "--max-position-embeddings"),
    "a dated template": (f"{RUNS['chat']} --chat-template ../other.jinja", "--chat-date"),
    "a regression": (f"{RUNS['a table']} --task regress --label-key size", "--class-weights"),
    "iterations": (f"{_CLOZE} --train-iters 4", "--epochs --eval-epoch --save-epoch --eval-interval --save-interval"),
    "a dialogue": (
        f"{_GENERATE} --load-pretrained ../chat-model --prompt a --chat",
        "--system-prompt --out-seq-length",
    ),
    "a file of prompts": (f"{_GENERATE} --load-pretrained ../ck/glm --input-file ../other.txt", "--batch-size"),
}
SCENARIOS = {name: (command, " ".join(CHANGES)) for name, command in RUNS.items()} | VARIANTS

# Flags that may pass in silence, each with the reason, and a scenario in which it must change the run.
EXEMPT = {
    "--block-lm": ("a checkpoint may record the same", "a new GPT-2"),
    "--model-family": ("a checkpoint may record the same", "a new GPT-2"),
    "--cloze-eval": ("a checkpoint may record the same", "a classifier head"),
    "--multi-token": ("label words of several tokens are scored so anyway", "label words of one token"),
    "--eval-valid": ("a task without a test split ends so anyway", "cloze"),
    "--select-topk": ("nothing samples unless it is asked to", "sampling"),
    "--seed": ("a run may draw nothing at random", "sampling"),
    "--resume": ("the folder may hold no checkpoint yet", "a used folder"),
    "--overwrite": ("the folder may be new", "a used folder"),
    "--resume-if-same": ("the folder may hold no checkpoint yet", "a used folder"),
    "--sample-one-document": ("a GLM's few samples may each hold one document anyway", "a new GPT-2"),
    "--fold-quotes": ("the texts may have no curly quote", "curly quotes"),
    "--document-end": ("no document may hold an end token", "end tokens"),
    "--split-by": ("both may cut at the same documents", "end tokens"),
    "--early-stopping": ("the scores may keep rising", "no progress"),
    "--validation-metric": ("two metrics may pick the same epoch", "an early stop"),
    "--min-tgt-length": ("the texts may be long enough anyway", "beams"),
    "--data-encoding": ("ASCII reads the same in most encodings", "an old encoding"),
    "--distributed-backend": ("CPUs use gloo anyway, and nccl gets a notice there", None),
    "--local_rank": ("launchers pass it, and not users", None),
}


_COPA_FIELDS = {"choice1": "It rose.", "choice2": "No.", "question": "cause"}
_WSC_FIELDS = {"span1_text": "river", "span2_text": "It", "span2_index": 0, "candidates": [{"text": "boat"}]}


def _train(command_lines):
    for command in command_lines:
        commands.main(command.split())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with the data and the checkpoints that the commands name."""
    folder = tmp_path_factory.mktemp("inputs")
    write_data(folder)
    with chdir(folder):
        rows = [
            row | {"premise": f"{row['premise']} {row['hypothesis']} {row['premise']}"}
            for row in json_lines("cb/train.jsonl")
        ]
        rows = [row | {"text": row["premise"], "source": row["premise"], "other": row["hypothesis"]} for row in rows]
        for name, first in (("cb", 0), ("other", 8)):
            for number, split in enumerate(("train", "val", "test", "dev32")):
                own = rows[first + 2 * number :][:4]
                write_lines(f"{name}/{split}.jsonl", own)
                for side, field in (("source", "premise"), ("target", "hypothesis")):
                    Path(name, f"{split}.{side}").write_text("".join(f"{row[field]}\n" for row in own))
        for name, fields in (("copa", _COPA_FIELDS), ("wsc", _WSC_FIELDS)):
            for number, split in enumerate(("train", "val", "test", "dev32")):
                own = [row | fields | {"label": index % 2} for index, row in enumerate(rows[2 * number :][:6])]
                write_lines(f"{name}/{split}.jsonl", [row | {"text": f"It is {row['text']}"} for row in own])
        save_encoder("bert")
        chats.save_chat_model()
        write_lines("chats.jsonl", [{"messages": messages} for messages in chats.conversations()])
        Path("other.jinja").write_text("{{ strftime_now('%Y') }}" + chats.TEMPLATE)
        write_lines("rows.jsonl", rows[:4])
        kinds = [{"label": str(n % 3 == 0), "kind": str(n % 2), "size": n % 5} for n in range(len(rows))]
        write_lines("table.jsonl", [row | more for row, more in zip(rows, kinds, strict=True)][:12])
        Path("other.txt").write_text("".join(f"{row['hypothesis']}\n" for row in rows))
        Path("blank").mkdir()
        for split in ("train", "valid"):
            Path("blank", f"{split}.txt").write_text("a b c d e f g h i j k\n" * 2)
        Path("terse.txt").write_text("a\n" * 500)
        Path("cp1252.txt").write_text("Le café est près du pré.\n" * 20, "cp1252")
        Path("curly.txt").write_text(
            "".join("\u201ca\u201d<|endoftext|>" * (30 - n) + "\n" for n in range(20)), "utf-8"
        )
        Path("ds.json").write_text('{"gradient_clipping": 0.01}')
        labels = {row["label"]: row["label"] for row in rows}
        write_lines("one-field.json", [{"pattern": "{premise} [MASK]", "labels": labels}])
        megatron.write_bytes_of("ids", "corpus.txt")
        for name, words in (("words", [*WORDS, "yes", "no", "maybe"]), ("letters", "abc")):
            Path(name).mkdir()
            Path(name, "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
        sources = {
            "glm": f"{_NEW_GLM} --train-iters 2",
            "other": f"{_NEW_GLM} --train-iters 2 --seed 1",
            "gpt2": RUNS["a new GPT-2"],
            "terse": f"{_PRETRAIN} {SHAPE} --train-data terse.txt --lr 0.1 --max-position-embeddings 90",
            "cb": _CLOZE,
            "seq2seq": RUNS["seq2seq"],
        }
        on_ranks(_train, 1, [f"{each} --experiment-name {name}".replace("../", "") for name, each in sources.items()])
    return folder


def _is_noticed(flag, notices):
    subjects = [re.split(" ha(?:s|ve) no effect ", notice)[0] for notice in notices if " no effect " in notice]
    return any(flag in re.findall(r"--[\w-]+", subject) for subject in subjects)


def _is_dropped(program, flag):
    """Whether parsing alone gives the flag a notice. Such flags share one run, which checks them all the same."""
    with redirect_stdout(io.StringIO()) as printed, suppress(MastercopyError):
        parse(program, CHANGES[flag].split())
    return _is_noticed(flag, printed.getvalue().splitlines())


def _faults(scenario, flags):
    command, _ = SCENARIOS[scenario]
    flags = [flag for flag in flags if f" {CHANGES[flag]} " not in f"{command} "]
    dropped = [flag for flag in flags if flag != "--overwrite" and _is_dropped(command.split()[0], flag)]
    groups = [[flag] for flag in flags if flag not in dropped] + [dropped]
    changed = [" ".join([command, *map(CHANGES.get, group)]) for group in groups]
    # The first run imports libraries, some of which draw random numbers.
    _, (_, error, usual), *results, (_, _, again) = outcomes([command, command, *changed, command])
    assert error is None or scenario == "a used folder", error
    assert again == usual, "the outcome varies by itself, so that every flag would seem to have an effect"
    for group, (notices, error, effects) in zip(groups, results, strict=True):
        changes = [kind for kind in usual if effects[kind] != usual[kind]]
        for flag in group:
            is_noticed = _is_noticed(flag, notices)
            may_be_silent = flag in EXEMPT and EXEMPT[flag][1] != scenario
            if error and group is dropped:
                yield f"{flag} gets a notice, and then {error}"
            elif is_noticed and changes and not error:
                yield f"{flag} gets a notice, but changes the {' and '.join(changes)}"
            elif not (is_noticed or changes or may_be_silent):
                yield f"{flag} has no effect, and no notice"


def test_every_flag_has_a_value_to_try():
    assert CHANGES.keys() == set(map(flag_name, FLAGS))
    for flag, (_, scenario) in EXEMPT.items():
        assert scenario is None or flag in SCENARIOS[scenario][1].split()


_QUICK = ("a constant rate", "short spans")


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=() if name in _QUICK else pytest.mark.long) for name in SCENARIOS]
)
def test_a_flag_gets_a_notice_if_and_only_if_it_changes_nothing(scenario, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    faults = list(_faults(scenario, SCENARIOS[scenario][1].split()))
    assert not faults, "\n".join(faults)


def test_the_sum_over_ranks_gets_no_notice_where_there_are_two():
    assert "no effect" not in pretrain("--train-iters 1 --bf16 --fp32-allreduce", 2).succeeded().output


def test_fsdp_always_sums_in_fp32_and_says_so():
    output = pretrain("--train-iters 1 --bf16 --fp32-allreduce --fsdp").succeeded().output
    assert "--fp32-allreduce has no effect with --fsdp" in output
