"""Every left-to-right task on the Llama family, with each kind of tokenizer, against Transformers."""

import json
import math
import shlex
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import generate_samples
from arguments import FINETUNE, parse
from mastercopy import MastercopyError
from tasks.registry import find_task
from tests.support import llamas
from tests.support.corpora import tokenised
from tests.support.launch import launch
from tests.support.llamas import ours, theirs
from tests.support.programs import finetune, json_lines, logged, manifest, pretrain, same_bits, weights, write_lines

EACH_TOKENIZER = pytest.mark.parametrize("name", ["llama2", "llama3", "mistral", "qwen3"])
PROMPTS = ["the river rose", "a boat", "night, and the village slept by the church"]


def whole_text(name):
    """The ids of a text, from the tokenizers library alone."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{name}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids


def task_of(name, flags):
    model, spec = ours(f"--load-pretrained {name}")
    args = parse(FINETUNE, shlex.split(flags))
    return model, find_task(args.task)(args, spec)


def log_likelihood(model, tokens, first):
    log_probs = llamas.their_logits(model, [tokens]).detach().log_softmax(1)
    return float(log_probs[range(len(tokens) - 1), tokens[1:]][first - 1 :].sum())


@EACH_TOKENIZER
@pytest.mark.parametrize("pattern", [1, 4])
def test_a_cloze_is_tokenised_as_one_text_and_scored_by_its_likelihood(name, pattern):
    model, task = task_of(llamas.save(name), f"--task CB --data-dir cb --cloze-eval --pattern-id {pattern}")
    task.load("dev")
    encode, witness = whole_text(name), theirs(name)
    for row, found in zip(json_lines("cb/val.jsonl")[:3], task.scores(model, task.texts["dev"][:3]), strict=True):
        premise, hypothesis = row["premise"], row["hypothesis"]
        before, after, words = f"{hypothesis[:-1]}?", f", {premise}", (" Yes", " No", " Maybe")
        if pattern == 4:
            before = f"{premise} question: {hypothesis} true, false or neither? answer:"
            after, words = "", (" true", " false", " neither")
        wanted = [log_likelihood(witness, encode(before + word + after), len(encode(before))) for word in words]
        assert found.tolist() == pytest.approx(wanted, rel=1e-4)


@EACH_TOKENIZER
def test_lambada_and_perplexity_are_those_of_transformers(name):
    write_lines("texts.jsonl", [{"text": text} for text in PROMPTS])
    encode, witness = whole_text(llamas.save(name)), theirs(name)
    model, task = task_of(name, "--task lambada --valid-data texts.jsonl")
    task.load("dev")
    total = sum(log_likelihood(witness, encode(text), len(encode(text.rpartition(" ")[0]))) for text in PROMPTS)
    assert task.evaluate(model, "dev").metrics["ppl"] == pytest.approx(math.exp(-total / 3), rel=1e-4)

    model, task = task_of(name, "--task language_model --valid-data texts.jsonl")
    task.load("dev")
    first = 1 + len(task.tokenizer.start_ids)
    total = sum(log_likelihood(witness, encode(text), first) for text in PROMPTS)
    count = sum(len(encode(text)) - first for text in PROMPTS)
    assert task.evaluate(model, "dev").metrics["avg loss"] == pytest.approx(-total / count, rel=1e-4)


def _generate(flags):
    generate_samples.main(shlex.split(flags))


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [("llama2", 1, ""), ("qwen3", 2, "--model-parallel-size 2"), ("llama3", 1, "--num-beams 2")],
)
def test_generation_writes_transformers_text_and_stops_at_any_end_token(name, ranks, flags):
    encode, witness = whole_text(llamas.save(name)), theirs(name)
    tokenizer = tokenizers.Tokenizer.from_file(f"{name}/tokenizer.json")
    settings = {"max_new_tokens": 8, "suppress_tokens": list(range(tokenizer.get_vocab_size(), llamas.VOCABULARY))}
    settings |= {"num_beams": 2, "length_penalty": 0.0} if "beams" in flags else {}
    ends = [2]
    if not flags:  # the fourth token of the first text ends it
        ends.append(witness.generate(torch.tensor([encode(PROMPTS[0])]), **settings)[0, -5].item())
    Path(name, "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    flags += f" --load-pretrained {name} --input-file prompts.txt --tgt-seq-length 8"
    output = launch(_generate, ranks, flags).succeeded().output
    found = [json.loads(line)["text"] for line in output.splitlines() if line.startswith("{")]
    wanted = []
    for prompt in PROMPTS:
        tokens = witness.generate(torch.tensor([encode(prompt)]), eos_token_id=ends, **settings)[0].tolist()
        tokens = tokens[:-1] if tokens[-1] in ends else tokens
        wanted.append(tokenizer.decode(tokens[tokens[0] == 1 :], skip_special_tokens=False))
    assert found == wanted


@EACH_TOKENIZER
def test_documents_and_seq2seq_pairs_begin_as_the_tokenizer_begins_a_text(name):
    encode = whole_text(llamas.save(name))
    for split in ("train", "val"):
        Path(f"{split}.source").write_text("the river rose\n")
        Path(f"{split}.target").write_text("water\n")
    _, task = task_of(name, "--task customization --data-dir .")
    task.load("train")
    sample = task.sample(0)
    assert sample.tokens.tolist() == encode("the river rose\nOutput: water")
    assert sample.targets[-1] == 2
    (corpus,) = tokenised("train.source", task.tokenizer)
    assert corpus.tokens.tolist() == encode("the river rose")


def test_end_tokens_come_from_the_config_if_need_be_and_a_text_starts_only_once():
    llamas.change_config(llamas.save("llama3"), eos_token_id=[2, 3])
    Path("llama3/generation_config.json").unlink()
    pretrain("--load-pretrained llama3 --train-iters 0", shape="").succeeded()
    tokenizer = ours("--load-pretrained ck/glm")[1].tokenizer
    assert tokenizer.end_ids == [2, 3]
    for text in ("a boat", "<s>a boat"):
        assert tokenizer.started(tokenizer.encode(text)) == whole_text("llama3")("a boat")


def test_a_classifier_trains_under_ddp_and_keeps_the_unused_output_layer():
    finetune(f"--load-pretrained {llamas.save('llama2')} --epochs 4 --lr 3e-3", 2, shape="").succeeded()
    assert sum(logged("glm", "loss")[-3:]) < sum(logged("glm", "loss")[:3])
    assert same_bits(weights("ck/glm/12")["lm_head.weight"], weights("llama2")["lm_head.weight"])
    assert manifest("ck/glm/12")["frozen"] == ["lm_head.weight"]


def test_a_new_model_may_take_a_hugging_face_tokenizer():
    shape = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --tokenizer-type HuggingFaceTokenizer"
    for family in ("--model-family llama", "--block-lm"):
        flags = f"{family} --tokenizer-model-type {llamas.save('llama2')} --train-iters 1 --overwrite"
        pretrain(flags, shape=shape).succeeded()
        tokenizer = ours("--load-pretrained ck/glm")[1].tokenizer
        assert tokenizer.start_ids == ([1] if "llama" in family else [])
        assert tokenizer.encode("the river</s>") == whole_text("llama2")("the river</s>")[1:]
    assert tokenizer["MASK"] in tokenizer.encode("the [MASK] rose")


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer.json", None, "has no tokenizer: none of tokenizer.json"),
        ("tokenizer.json", "{}", "cannot read the tokenizer of llama2"),
        ("tokenizer_config.json", "[", "tokenizer_config.json is not a JSON object"),
    ],
)
def test_a_missing_or_broken_tokenizer_is_named(file, content, words):
    path = Path(llamas.save("llama2"), file)
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(MastercopyError, match=words):
        ours("--load-pretrained llama2")


@pytest.mark.long
def test_smollm2_writes_transformers_text_and_gives_its_lambada_answers(shared):
    name = "HuggingFaceTB/SmolLM2-135M"
    (file,) = (shared / "data/lambada").glob("*.jsonl")
    texts = [row["text"] for row in json_lines(file)[:200]]
    tokenizer, witness = transformers.AutoTokenizer.from_pretrained(name), theirs(name)

    prompts = [" ".join(text.split()[: 4 + index]) for index, text in enumerate(texts[:20])]
    write_lines("prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    output = launch(
        _generate, 1, f"--load-pretrained {name} --input-file prompts.jsonl --tgt-seq-length 24"
    ).succeeded()
    found = [json.loads(line)["text"] for line in output.output.splitlines() if line.startswith("{")]
    greedy = (witness.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24)[0] for prompt in prompts)
    assert found == [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in greedy]

    write_lines("lambada.jsonl", [{"text": text} for text in texts])
    model, task = task_of(name, "--task lambada --valid-data lambada.jsonl")
    task.load("dev")
    right = worst = 0
    with torch.no_grad():
        for text, sample in zip(texts, task._samples, strict=True):
            tokens = tokenizer(text).input_ids
            count = len(tokens) - len(tokenizer(text.rpartition(" ")[0]).input_ids)
            wanted = llamas.their_logits(witness, [tokens])[-count:]
            logits = llamas.our_logits(model, [[*sample.tokens, sample.targets[-1]]])[sample.scored]
            assert torch.equal(logits.argmax(1), wanted.argmax(1))
            worst = max(worst, float((logits - wanted).abs().max() / wanted.abs().max()))
            right += wanted.argmax(1).tolist() == tokens[-count:]
    print(f"{right} of 200 right; the logits are within {worst:.1e} of the largest")
    assert worst < 1e-4
    assert task.evaluate(model, "dev").metrics["accuracy"] == right / 2
