"""`export --format hf` of every model, used by a process that has only torch and Transformers."""

import ast
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import commands
from arguments import get_args
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import find_vocabulary
from pretrain_gpt2 import initialize_distributed
from tests.conftest import WORDS
from tests.support import colleague, llamas, zoo
from tests.support.launch import HIDDEN_GPUS, ROOT, launch
from tests.support.programs import NO_DROPOUT, SHAPE, json_lines, pretrain, run_program, tool, write_lines
from tests.support.reviews import GLM, ODD_REVIEWS, TASK, predictions, reviews, save_encoder, train, write_task
from train_utils import get_model
from utils import save_checkpoint

ROBERTAS = "--tokenizer-type GPT2BPETokenizer --tokenizer-model-type roberta"
PROMPT = "--cloze-eval --continuous-prompt --num-prompt-tokens 2 --prefix-prompt 1"
MODELS = {
    "glm": {
        "cloze": f"{GLM} --cloze-eval",
        "cloze-tokens": f"{GLM} --cloze-eval --multi-token --length-penalty 0.5 --truncation glm {ROBERTAS}",
        "cloze-words": f"{GLM} --cloze-eval --tokenizer-type BertWordPieceTokenizer",
        "cloze-prompt": f"{GLM} {PROMPT}",
        "head": f"{GLM} {ROBERTAS}",
        "head-start": f"{GLM} --pool-token start",
        "head-pad-lora": f"{GLM} --pool-token pad --lora-rank 2",
    },
    "left to right": {
        "cloze": f"{SHAPE} --cloze-eval --tokenizer-type GPT2BPETokenizer --fp16",
        "head": f"{SHAPE} --tokenizer-type GPT2BPETokenizer",
        "head-lora": f"{SHAPE} --lora-rank 2",
        "cloze-llama": "--load-pretrained llama2 --cloze-eval",
        "cloze-llama-prompt-lora": f"--load-pretrained llama2 {PROMPT} --lora-rank 2",
        "head-llama": "--load-pretrained llama2",
        "head-qwen-lora": "--load-pretrained qwen2 --lora-rank 2",
    },
    "encoders": {
        "head-bert": "--load-pretrained tiny-bert",
        "head-roberta": "--load-pretrained tiny-roberta",
        "head-bert-lora": "--load-pretrained tiny-bert --lora-rank 2",
    },
    "more encoders": {
        "head-DistilBert": "--load-pretrained distilbert",
        "head-XLMRoberta-lora": "--load-pretrained xlm-roberta --lora-rank 2 --fold-quotes",
        "head-ModernBert": "--load-pretrained modernbert --seq-length 55",
    },
    "Transformers' modules": {
        "cloze-gemma": "--load-pretrained gemma3_text --cloze-eval",
        "head-moe-lora": "--load-pretrained qwen3_moe --lora-rank 2",
    },
}
OF_THE_ZOO = {
    "more encoders": ("distilbert", "xlm-roberta", "modernbert"),
    "Transformers' modules": ("gemma3_text", "qwen3_moe"),
}


@pytest.fixture(scope="module")
def ask():
    with colleague.started(os.environ | HIDDEN_GPUS) as asking:
        yield asking


def export(name, *flags):
    folder = "-".join(["out", name, *(flag.strip("-") for flag in flags)])
    tool("export", f"ck/{name}", folder, "--format", "hf", *flags)
    return folder


def assert_agree(runs, wanted, name):
    """Each run has, for each row, the labels from the best on."""
    for run in runs:
        assert [ranked[0]["label"] for ranked in run] == [str(row["prediction"]) for row in wanted], name
        for ranked, row in zip(run, wanted, strict=True):
            assert ranked[0]["score"] == pytest.approx(row["probability"], abs=1e-4), (name, row)
            of_labels = {
                key.removeprefix("probability_"): p for key, p in row.items() if key.startswith("probability_")
            }
            if of_labels:
                assert {each["label"]: each["score"] for each in ranked} == pytest.approx(of_labels, abs=1e-4), name


@pytest.mark.parametrize("group", MODELS)
def test_the_export_gives_predicts_labels_and_probabilities(ask, group):
    write_task()
    is_encoder = "encoders" in group
    for kind in {"encoders": ("bert", "roberta"), "left to right": ("llama2", "qwen2")}.get(group, ()):
        (save_encoder if is_encoder else llamas.save)(kind)
    for kind in OF_THE_ZOO.get(group, ()):
        zoo.save(kind, is_encoder)
    rows = reviews(6, seed=2) + [
        {"title": "Odd", "review": text} for text in [*ODD_REVIEWS, "<pad> <|endoftext|> <mask>"]
    ]
    rows.append({"title": "the boat " * 50, "review": "a field " * 40})
    write_lines("new.jsonl", rows)
    pairs = [{"text": row["title"], "text_pair": row["review"]} for row in rows]
    whole = [number for number, row in enumerate(rows) if row["review"].strip()]
    whole = whole if is_encoder else whole[:-1]  # only their pipeline shortens two long texts as in training
    texts = [[rows[number][column] for number in whole] for column in ("title", "review")]
    jobs, wanted, others = {}, {}, {}
    for name, flags in MODELS[group].items():
        train(name, flags)
        predicted = predictions(f"ck/{name} new.jsonl")
        probabilities = [row["probability_pos"] for row in predicted]
        assert max(probabilities) - min(probabilities) > 1e-3, name
        for folder in [export(name), *([export(name, "--adapter")] if "lora" in name else [])]:
            jobs[folder] = "by_pipeline", folder, pairs, "text-classification", not is_encoder
            wanted[folder] = predicted
            jobs[f"card {folder}"] = "run_card", folder
        folder = f"out-{name}"
        if not is_encoder:
            jobs[f"by name {name}"] = "by_pipeline", folder, rows
            wanted[f"by name {name}"] = predicted
        if name.startswith("head"):
            jobs[f"model {name}"] = "by_model", folder, *texts, not is_encoder
            wanted[f"model {name}"] = [predicted[number] for number in whole]
        # Without the folder's code, Transformers must not put a random head on it.
        jobs[f"untrusted {name}"] = "pipeline_without_trust", folder
        stock = name[5].upper() + name.split("-")[1][1:] if is_encoder else None
        others[f"untrusted {name}"] = stock and f"{stock}ForSequenceClassification"
    if group == "left to right":
        jobs["plain"] = "class_without_trust", "out-cloze", "AutoModelForCausalLM"
        others["plain"] = "GPT2LMHeadModel"
    answers = ask(jobs)
    for key, predicted in wanted.items():
        assert_agree(answers[key], predicted, key)
    assert {key: answers[key] for key in others} == others
    for key in (key for key in jobs if key.startswith("card")):
        assert {each["label"] for each in ast.literal_eval(answers[key])} == {"pos", "neg", "=mixed"}, key


@pytest.mark.long
def test_a_task_of_one_text_takes_raw_text_and_cuts_it_alike(ask):
    write_task()
    Path("task.json").write_text(json.dumps(TASK | {"pattern": "{review} It was [MASK]."}))
    texts = [row["review"] for row in reviews(3)] + ODD_REVIEWS
    write_lines("new.jsonl", [{"review": text} for text in texts])
    models = {"bert": "--load-pretrained tiny-bert", "roberta": "--load-pretrained tiny-roberta"}
    jobs, wanted = {}, {}
    for name, flags in (models | {"glm": GLM, "gpt2": SHAPE}).items():
        if name in models:
            save_encoder(name)
        train(name, f"{flags} --epochs 1")
        predicted = predictions(f"ck/{name} new.jsonl")
        jobs[name] = "by_pipeline", export(name), texts, "text-classification", name not in models
        jobs[f"model {name}"] = "by_model", f"out-{name}", list(filter(str.strip, texts)), None, name not in models
        wanted |= {name: predicted, f"model {name}": [row for row in predicted if row["review"].strip()]}
    for key, runs in ask(jobs).items():
        assert_agree(runs, wanted[key], key)


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        "openai-community/gpt2 --block-lm --cloze-eval --pattern-id 1",
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base --lora-rank 8",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/xlm-roberta-base",
        "HuggingFaceTB/SmolLM2-135M --cloze-eval --pattern-id 4 --lora-rank 8",
    ],
)
def test_real_models_agree_with_their_exports_on_cb(ask, shared, flags):
    rows = json_lines(shared / "data/superglue/CB/val.jsonl")[:16]
    write_lines("cb/train.jsonl", rows[:8])
    write_lines("cb/val.jsonl", rows)
    run = "--task CB --data-dir cb --seq-length 128 --epochs 1 --lr 1e-5 --no-validation --no-save-optim --save ck"
    launch(run_program, 1, "finetune", f"--load-pretrained {flags} {run}").succeeded()
    wanted = predictions("ck/glm cb/val.jsonl")
    pairs = [{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows]
    runs = ask({"": ("by_pipeline", export("glm"), pairs, "text-classification", "bert" not in flags)})[""]
    assert_agree(runs, wanted, flags)
    gaps = [
        abs(ranked[0]["score"] - row["probability"]) for run in runs for ranked, row in zip(run, wanted, strict=True)
    ]
    print(f"\n{flags}: within {max(gaps):.1e}")
    for folder in ("ck", "out-glm"):
        shutil.rmtree(folder)


def test_a_robertas_export_can_be_trained_further():
    write_task()
    save_encoder("roberta")
    train("first", "--load-pretrained tiny-roberta")
    train("second", f"--load-pretrained {export('first')}")
    first, second = (launch(_ids_in, 1, name).values for name in ("first", "second"))
    assert first == second == [[0, 102, 50264, 2]]


def test_an_export_that_is_trained_further_loses_its_task():
    write_task()
    train("first", f"--load-pretrained {llamas.save('llama2')} --cloze-eval --epochs 1")
    pretrain(f"--load-pretrained {export('first')} --train-iters 1", shape="").succeeded()
    configs = [json.loads(Path(folder, "config.json").read_text()) for folder in ("out-first", export("glm"))]
    assert configs[0].keys() - configs[1].keys() == {"custom_pipelines", "mastercopy_task"}


def _ids_in(name):
    from model.export.folder import recorded_tokenizer
    from utils import open_source

    return recorded_tokenizer(open_source(f"ck/{name}")).encode("<s>a <mask></s>")


WSC = {
    "text": "The boat\u2019s mast fell as it, too, rose.",
    "span1_text": "mast",
    "span2_text": "it",
    "span2_index": 4,
}
ROWS = {
    "COPA": [
        {"premise": "It rained.", "question": kind, "choice1": "We got wet.", "choice2": second, "label": label}
        for kind, second, label in (("cause", "We sang!", 0), ("effect", "\u201cA boat\u201d rose.", 1))
    ],
    "MultiRC": [{"paragraph": "It rained. ", "question": "What?", "answer": a, "label": n} for n, a in enumerate("ab")],
    "ReCoRD": [
        {
            "passage": "Ann met Bo.\n@highlight\nCy",
            "query": "So @placeholder left.",
            "entities": names,
            "answers": ["Bo"],
        }
        for names in (["Bo", "Ann"], ["Cy", "Ann", "Bo"])
    ],
    "WSC": [WSC | {"span1_text": text, "label": True, "candidates": [{"text": "boat"}]} for text in ("mast", "a")],
    "WiC": [{"word": "rose", "sentence1": "It rose.", "sentence2": f"A {w}.", "label": True} for w in ("rose", "tie")],
}
LONG = "--max-position-embeddings 160 --seq-length 160"


def test_superglues_rows_are_read_by_the_export_as_by_predict(ask):
    save_encoder("bert")
    cases = [
        ("COPA", f"{GLM} {LONG} --cloze-eval"),
        ("COPA", f"{SHAPE} {LONG} --cloze-eval --pattern-id 1"),
        ("COPA", f"{GLM} {LONG} {PROMPT} --pattern-id 2"),
        ("COPA", "--load-pretrained tiny-bert"),
        ("MultiRC", f"{GLM} {LONG} --cloze-eval"),
        ("ReCoRD", f"{GLM} {LONG} --cloze-eval"),
        ("ReCoRD", f"{SHAPE} {LONG}"),
        ("WSC", f"{GLM} {LONG} --cloze-eval --epochs 12"),
        ("WSC", f"{SHAPE} {LONG} --cloze-eval --wsc-negative"),
        ("WSC", f"{GLM} {LONG}"),
        ("WiC", f"{GLM} {LONG} --cloze-eval --pattern-id 2"),
    ]
    jobs, wanted = {}, {}
    for number, (task, flags) in enumerate(cases):
        for split in ("train", "val"):
            write_lines(f"{task}/{split}.jsonl", ROWS[task])
        train(number, f"--task {task} --data-dir {task} --no-validation {flags}")
        wanted[f"{number}"] = predictions(f"ck/{number} {task}/val.jsonl")
        name = "row-classification" if "bert" in flags else "text-classification"
        jobs[f"{number}"] = "by_pipeline", export(f"{number}"), ROWS[task], name
        jobs[f"card {number}"] = "run_card", f"out-{number}"
    answers = ask(jobs)
    for number, predicted in wanted.items():
        assert_agree(answers[number], predicted, cases[int(number)])
        assert sum(each["score"] for each in ast.literal_eval(answers[f"card {number}"])) == pytest.approx(1)


def _fills(flags):
    import generate_samples

    generate_samples.main(flags.split())


def test_a_glm_fills_blanks_through_generate_and_seq2seq_cards_give_predicts_texts(ask):
    Path("words").mkdir()
    Path("words/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS]))
    Path("corpus.txt").write_text("the river rose in the night .\na boat was tied by the church .\n" * 20)
    flags = "--tokenizer-type BertWordPieceTokenizer --tokenizer-model-type words --make-vocab-size-divisible-by 64"
    flags += " --task-mask --bert-prob 0.8 --sample-one-document --train-iters 250 --batch-size 8 --log-interval 500"
    pretrain(f"{flags} {NO_DROPOUT}").succeeded()
    one = ["the river [MASK] in the night .", "a boat [MASK]", "the river[gMASK]"]
    several = ["the [MASK] rose in the [MASK] .", "a boat [MASK]", "[MASK] boat was [MASK] by the [MASK] ."]
    cases = {
        "greedy": (one, "--tgt-seq-length 12", {"max_new_tokens": 12}),
        "beams": (one, "--tgt-seq-length 8 --num-beams 3 --length-penalty 1", {"max_new_tokens": 8, "num_beams": 3}),
        "several": (several, "--tgt-seq-length 40", {"max_new_tokens": 60}),
    }
    jobs = {"card": ("run_card", export("glm"))}
    wanted = {}
    for name, (texts, flags, settings) in cases.items():
        Path("prompts.txt").write_text("\n".join(texts))
        output = launch(_fills, 1, f"--load-pretrained ck/glm --input-file prompts.txt {flags}").succeeded().output
        for side in ("left", "right"):
            jobs[f"{name} {side}"] = "generate", "out-glm", texts, settings, side
            wanted[f"{name} {side}"] = [json.loads(line)["fills"] for line in output.splitlines() if line[0] == "{"]
    assert [len(fills) for fills in wanted["several left"]] == [2, 1, 3]
    assert len({fill for fills in wanted["several left"] for fill in fills}) > 2

    Path("pairs").mkdir()
    for split in ("train", "val"):
        Path(f"pairs/{split}.source").write_text("the river rose\na boat\n" * 4)
        Path(f"pairs/{split}.target").write_text("brown water\ngone\n" * 4)
    for task, model in (
        ("customization", "--load-pretrained ck/glm"),
        ("gigaword", f"{GLM} --attend-padding"),
        ("cnn_dm", f"{SHAPE} --num-beams 2 --min-tgt-length 13"),
    ):
        train(task, f"{model} --task {task} --data-dir pairs --epochs 25 --no-validation --save-epoch 99 --select-topk")
        jobs[task] = "run_card", export(task), [("<source>", "the river rose")]
        wanted[task] = predictions(f"ck/{task} pairs/val.source")[0]["prediction"]
        assert wanted[task]
    answers = ask(jobs)
    assert answers.pop("card").strip()
    assert {key: each.strip() if isinstance(each, str) else each for key, each in answers.items()} == wanted


def test_the_exported_tokenizers_give_our_ids(ask, shared):
    chinese = shared / "data/chinese/cog-pretrain.model"
    cases = {
        "bert": ("BertWordPieceTokenizer", None, ""),
        "gpt2": ("GPT2BPETokenizer", None, ""),
        "roberta": ("GPT2BPETokenizer", "roberta", "--tokenizer-model-type roberta"),
        "chinese": ("ChineseSPTokenizer", str(chinese), f"--tokenizer-path {chinese}"),
    }
    recorded = json.loads((shared / "glm2021/tokenizers.json").read_text())[0]["encodings"]
    texts = [each["text"] for each in recorded if each["text"].strip()]
    texts += ["\u6e05\u534e<n>\u5927\u5b66 [MASK]\u3002 \uff21\uff22 <s>", *(row["text"] for row in _lambada(shared))]
    jobs, wanted = {}, {}
    for name, (kind, vocabulary, flags) in cases.items():
        more = "--task-mask --fix-command-token --train-iters 0"
        pretrain(f"--tokenizer-type {kind} {flags} {more} --experiment-name {name}").succeeded()
        spec = TokenizerSpec(kind, vocabulary, block_lm=True, task_mask=True, fix_command_token=True)
        wanted[name] = Tokenizer(spec, find_vocabulary(kind, vocabulary)).encode_batch(texts)
        jobs[name] = "encode", export(name), texts
    assert ask(jobs) == wanted
    assert 50009 in json.loads(Path("out-chinese/generation_config.json").read_text())["suppress_tokens"]


def _lambada(shared):
    return json_lines(next((shared / "data/lambada").glob("*.jsonl")))[:200]


def _save_without_task():
    args = get_args(f"{SHAPE} --block-lm --vocab-size 263 --save ck".split())
    initialize_distributed(args)
    models = {"head": get_model(args, "classification", num_labels=3), "prompt": get_model(args, spell_length=2)}
    for args.experiment_name, model in models.items():
        save_checkpoint(1, model, None, None, args)


def test_a_head_or_a_prompt_of_an_unknown_task_is_refused():
    launch(_save_without_task, 1).succeeded()
    for name in ("head", "prompt"):
        with pytest.raises(SystemExit, match=f"{name}, and does not record the task"):
            commands.main(["export", f"ck/{name}", "bare", "--format", "hf"])
    assert not list(Path().glob("*bare*"))
    tool("import", "ck/head", "head", "--tokenizer-type", "ByteTokenizer")
    tool("export", "head", "named", "--format", "hf", "--task", "CB", "--trust-head")
    assert "entailment" in Path("named/config.json").read_text()


def test_an_older_checkpoint_whose_task_file_is_lost_needs_the_flag(ask):
    fixture = ROOT / "tests/fixtures/format-1-adapters"
    Path("task.json").write_text("{}")  # another file now has the recorded path
    with pytest.raises(SystemExit, match=r"--task can give: task\.json"):
        commands.main(["export", f"{fixture}/2", "bare", "--format", "hf"])
    tool("export", fixture / "2", "whole", "--format", "hf", "--task", fixture / "task.json")
    jobs = {"whole": ("by_pipeline", "whole", json_lines(fixture / "val.jsonl"))}
    wanted = predictions(f"{fixture}/2 {fixture}/val.jsonl --task {fixture}/task.json")
    assert_agree(ask(jobs)["whole"], wanted, "whole")
    with pytest.raises(SystemExit, match="Did you mean --adapter"):
        commands.main(["export", f"{fixture}/2", "plain", "--format", "hf", "--adapters"])
    with pytest.raises(SystemExit, match="--task is not a flag of this export"):
        commands.main(["export", f"{fixture}/2", "plain", "--format", "safetensors", "--task", "CB"])


def test_the_code_of_an_export_imports_only_torch_and_transformers():
    files = [
        *ROOT.glob("model/export/remote_code/*.py"),
        *ROOT.glob("tasks/export/remote_*.py"),
        ROOT / "tasks/choices/pattern.py",
    ]
    imported = set()
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            imported |= {name.partition(".")[0] for name in names}
    assert imported - sys.stdlib_module_names == {"torch", "transformers", "tokenizers", "safetensors"}  # its own needs
