"""P-tuning: where its vectors go, what they are, and what is trained."""

import shlex
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch import nn

from arguments import FINETUNE, get_args, parse
from data_utils.batching import pack
from mastercopy import MastercopyError
from model.backbone import PromptConfig
from model.spec import resolve_model_spec
from model.tuning.prompt import TABLE, PromptEncoder
from tasks.choices.dataset import Example
from tasks.registry import find_task
from tests.support import llamas
from tests.support.models import packed
from tests.support.programs import (
    SHAPE,
    assert_same_tensors,
    finetune,
    json_lines,
    manifest,
    moments,
    pretrain,
    same_bits,
    weights,
    write_lines,
)
from train_utils import build_engine, get_model, get_optimizer_param_groups, load_pretrained
from training.resume import start_from_flags
from utils import RunState

PROMPT = "--cloze-eval --continuous-prompt --num-prompt-tokens 3"
FIELDS = {name: name.upper() for name in "p h q a s1 s2 w c1 c2 pronoun text title".split()} | {"link": " so"}  # noqa: SIM905
# Each pattern with three vectors, written 0, 1 and 2. _ is the mask.
PLACES = {
    "RTE": ['0"H" ?1_,2 "P"', "0H?1_,2 P", '0"H" ?1_. "2P"', "0H?1_.2 P", "0P1 question: H True or False?2 answer:_"],
    "CB": [None] * 4 + ["0P1 question: H true, false or neither?2 answer:_"],
    "BoolQ": [
        *["0P1 Question: Q? Answer:2_."] * 2,
        *["0P Based on the previous passage,1 Q?2_."] * 2,
        *["Based on the following passage0 Q?1_.2 P"] * 2,
    ],
    "MultiRC": [
        "P.0 Question: Q?1 Is it A?2_.",
        'P.0 Question: Q?1 Is the correct answer "A"?2_.',
        'P. Based on the previous passage,0 Q?1 Is "A" a correct answer?2_.',
        "0P1 Q- [_]2A",
        "P.0 Question: Q?1 A?2_.",
    ],
    "WiC": [
        '0"S1" / "S2"1 Similar sense of "W"?2_.',
        "S10 S21 Does W have the same meaning in both sentences?2_",
        '0W .1 Sense (1) (a) "S1"2 (_) "S2"',
    ],
    "COPA": ['0"C1" or "C2"?1 P so2_.', "0C1 or C2?1 P so2_.", '0"C1" or "C2"1 P so_.2'],
    "WSC": [
        "0P1 The pronoun '*PRONOUN*' refers to2_.",
        "0P1 In the previous sentence, the pronoun '*PRONOUN*' refers to2_.",
        "0P1 Question: In the passage above, what does the pronoun '*PRONOUN*' refer to?2 Answer:_.",
    ],
}


def task_of(flags, shape=f"--block-lm {SHAPE} --max-position-embeddings 256"):
    args = parse(FINETUNE, shlex.split(f"{shape} {flags}"))
    return find_task(args.task)(args, resolve_model_spec(args))


def part_a(task, fields=FIELDS):
    ((text, *_),) = task.encoding.encode([Example("", 0, fields, 0, ("x", "y"))])
    sample = task.encoding.sample(text)
    spelt = {task.tokenizer["MASK"]: "_"}
    return "".join(spelt.get(id) or (str(~id) if id < 0 else chr(id)) for id in sample.tokens[1 : sample.sep - 1])


@pytest.mark.parametrize("name", PLACES)
def test_the_vectors_stand_where_they_did_in_2021(name):
    for number, wanted in enumerate(PLACES[name]):
        assert part_a(task_of(f"--task {name} {PROMPT} --pattern-id {number}")) == (wanted or PLACES["RTE"][number])


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--num-prompt-tokens 4", "01H?23_, P"),
        ("--num-prompt-tokens 1 --prefix-prompt 2", "012H?_, P"),
        ("--num-prompt-tokens 0 --prefix-prompt 2", "01H?_, P"),
        ("--num-prompt-tokens 7 --prefix-prompt 1", "0123H?456_,7 P"),
        ("--prefix-prompt 1 --seq-length 16 --multi-token", "01H?2_,3 "),
    ],
)
def test_slots_fill_from_the_left_after_the_prefix_and_are_never_cut(flags, wanted):
    assert part_a(task_of(f"--task RTE --pattern-id 1 {PROMPT} {flags}")) == wanted


def test_other_patterns_and_flags_that_add_no_vectors(capsys):
    assert task_of(f"--task ReCoRD {PROMPT}").model_spec.config.prompt is None
    assert "--num-prompt-tokens has no effect on ReCoRD" in capsys.readouterr().out
    assert task_of(f"--task ReCoRD {PROMPT} --prefix-prompt 2").prompt == PromptConfig(2, 0, "lstm")
    assert part_a(task_of("--task RTE --cloze-eval --pattern-id 1 --prefix-prompt 2")) == "H?_, P"
    copa = task_of(f"--task COPA {PROMPT} --pattern-id 2").dataset
    assert copa.answers(Example("", 0, FIELDS, 0, ("x.", "y."))) == [" x", " y"]
    Path("own.json").write_text('{"pattern": "{text} is [MASK].", "labels": {"a": "a", "b": "b"}}')
    assert part_a(task_of(f"--task own.json {PROMPT}"), {"field0": "T"}) == "01T is2_."
    for flags, words in (
        ("--continuous-prompt", "Add --cloze-eval"),
        ("--cloze-eval --continuous-prompt", "no vectors"),
    ):
        with pytest.raises(MastercopyError, match=words):
            task_of(f"--task RTE {flags}")


@pytest.mark.parametrize("kind", ["lstm", "mlp", "none"])
def test_the_encoder_has_the_names_and_the_arithmetic_of_pytorchs_layers(kind):
    witness = nn.Module()
    witness.spell_embeddings = nn.Embedding(5, 8)
    wanted = witness.spell_embeddings.weight
    if kind == "lstm":
        witness.lstm_head = nn.LSTM(8, 8, num_layers=2, bidirectional=True)
        wanted = witness.lstm_head(wanted)[0]
    if kind != "none":
        witness.mlp_head = nn.Sequential(nn.Linear(wanted.shape[1], 8), nn.ReLU(), nn.Linear(8, 8))
        wanted = witness.mlp_head(wanted)
    encoder = PromptEncoder(PromptConfig(2, 3, kind), 8)
    assert list(encoder.state_dict()) == list(witness.state_dict())
    encoder.load_state_dict(witness.state_dict())
    found = encoder(torch.arange(5))
    torch.testing.assert_close(found, wanted)
    gradients = [
        torch.autograd.grad(rows.sin().sum(), list(each.parameters()))
        for rows, each in ((found, encoder), (wanted, witness))
    ]
    torch.testing.assert_close(*gradients)


def script_model(flags="", spell_length=3):
    args = get_args(shlex.split(f"--block-lm {SHAPE} --cloze-eval {flags}"))
    return args, get_model(args, spell_length=spell_length).cpu().eval()


def test_initial_values_and_decay_are_those_of_2021():
    _, model = script_model("--hidden-size 100", spell_length=50)
    named = {name.removeprefix("prompt_spell."): value for name, value in model.named_parameters() if "spell" in name}
    assert float(named.pop("spell_embeddings.weight").detach().std()) == pytest.approx(1, abs=0.05)
    for name, value in named.items():
        bound = 200**-0.5 if name.startswith("mlp_head.0") else 0.1
        assert 0.9 * bound < value.abs().max() <= bound, name
    decayed, others = (group["params"] for group in get_optimizer_param_groups(model))
    assert [name for name, value in named.items() if value in set(others)] == ["mlp_head.0.bias", "mlp_head.2.bias"]
    assert decayed[-1] is named["mlp_head.2.weight"]


@pytest.mark.parametrize("flags", ["", "--multi-token"])
def test_a_vector_replaces_the_word_embedding_alone_in_packed_and_in_padded_calls(flags):
    """With rows of the word table as its vectors, a prompt is just those words."""
    _, model = script_model("--prompt-func none")
    words = torch.tensor(list(b"xyz"))
    model.prompt_spell.spell_embeddings.weight.data = model.word_embeddings.weight.data[words]
    task = task_of(f"--task CB --data-dir cb --pattern-id 1 --seq-length 64 {PROMPT} {flags}")
    task.load("dev")
    batch, _ = task.batch(task.texts["dev"][:3])
    places, vectors = batch.prompt_places
    assert vectors.tolist() == [0, 1, 2] * 3
    spelt = replace(batch, tokens=batch.tokens.index_copy(0, places, words[vectors]), prompt_places=None)
    torch.testing.assert_close(packed(model)(batch), packed(model)(spelt))

    tokens = torch.randint(256, (2, 9))
    prompt_pos = torch.tensor([[1, 4, 5], [8, 0, 2]])
    wanted = model(tokens.scatter(1, prompt_pos, words.expand(2, 3)))[0]
    torch.testing.assert_close(model(tokens, prompt_pos=prompt_pos)[0], wanted)
    torch.testing.assert_close(model(tokens, prompt_pos=prompt_pos[None])[0], wanted)
    with pytest.raises(MastercopyError, match="prompt_pos is"):
        model(tokens, prompt_pos=prompt_pos[:, :2])


def test_a_left_to_right_model_scores_the_text_after_the_blank_but_never_a_vector():
    llamas.save("llama3")
    flags = f"--load-pretrained llama3 --task CB --data-dir cb --pattern-id 1 {PROMPT} --prefix-prompt 1"
    finetune(f"{flags} --epochs 1 --freeze-transformer --checkpoint-activations", shape="").succeeded()
    args = parse(FINETUNE, shlex.split(flags.replace("llama3", "ck/glm/6")))
    start = start_from_flags(args)
    task = find_task("CB")(args, resolve_model_spec(args, start.sources))
    model = build_engine(args, task.model_spec, trains=False).model.eval()
    start.load(RunState(model, None, None, None))
    task.load("dev")
    witness, vectors = llamas.theirs("llama3"), model.prompt_spell(torch.arange(4)).detach()
    for choices, found in zip(task.texts["dev"][:2], task.scores(model, task.texts["dev"][:2]), strict=True):
        for text, score in zip(choices, found.tolist(), strict=True):
            before, after = [*text.prefix, *chain(*text.pieces[: text.blank])], chain(*text.pieces[text.blank :])
            tokens = [1, *before, *text.answer, *after]
            assert [~id for id in tokens if id < 0] == [0, 1, 2, 3]
            rows = torch.stack([vectors[~id] if id < 0 else witness.model.embed_tokens.weight[id] for id in tokens])
            log_probs = witness(inputs_embeds=rows[None]).logits[0].log_softmax(1).detach()
            scored = [index for index in range(1 + len(before), len(tokens)) if tokens[index] >= 0]
            assert score == pytest.approx(float(sum(log_probs[index - 1, tokens[index]] for index in scored)), rel=1e-4)
    assert pack([task.encoding.sample(text)]).tokens.min() == 0


def test_a_frozen_run_trains_the_prompt_alone_and_its_checkpoint_needs_no_flags():
    pretrain("--train-iters 3 --experiment-name base").succeeded()
    flags = f"--load-pretrained ck/base {PROMPT} --freeze-transformer --checkpoint-activations --epochs 2 --resume"
    finetune(flags, shape="").succeeded()
    after = weights("ck/glm/best")
    assert_same_tensors({name: value for name, value in after.items() if "spell" not in name}, weights("ck/base/3"))
    assert all(name.startswith("prompt_spell.") and value.any() for name, value in moments("ck/glm/best").items())

    output = (
        finetune("--load-pretrained ck/glm --cloze-eval --epochs 0 --experiment-name again", shape="")
        .succeeded()
        .output
    )
    assert "kept its continuous prompt of 3 vectors" in output
    assert "was trained" not in output
    other = "--load-pretrained ck/glm --cloze-eval --epochs 1 --pattern-id 3 --experiment-name other"
    assert "trained with --task CB --pattern-id 1, and this" in finetune(other, shape="").succeeded().output
    assert json_lines("runs/again/cb-dev.jsonl") == json_lines("runs/glm/cb-dev.jsonl")
    finetune(f"{flags} --prompt-func mlp", shape="").refused("--prompt-func mlp contradicts")
    output = (
        finetune(f"--load-pretrained ck/glm {PROMPT} --prefix-prompt 1 --epochs 1 --experiment-name new", shape="")
        .succeeded()
        .output
    )
    assert "left out the old continuous prompt" in output
    assert "started a new continuous prompt of 4 vectors" in output
    output = pretrain("--load-pretrained ck/glm --train-iters 0 --experiment-name plain", shape="").succeeded().output
    assert "left out the old continuous prompt" in output
    assert "prompt" not in manifest("ck/plain/0")["record"]["model"]


def test_a_2021_checkpoint_of_the_prompt_alone_loads_over_its_base():
    pretrain("--train-iters 1 --experiment-name base").succeeded()
    prompt = {name: value + 1 for name, value in script_model()[1].state_dict().items() if "spell" in name}
    Path("old/best").mkdir(parents=True)
    torch.save(
        {"module": {f"model.{name}": value for name, value in prompt.items()}}, "old/best/mp_rank_00_model_states.pt"
    )
    flags = f"--load-pretrained ck/base --load old/best --finetune {PROMPT} --prompt-init --lr 0 --epochs 1"
    assert "--prompt-init has no effect" in finetune(flags, shape="").succeeded().output
    assert_same_tensors(weights("ck/glm/best"), weights("ck/base/1") | prompt)


def lies_between(row, words, labels):
    """Whether the row is r·words[a] + (1 - r)·words[b], for some a, some b of `labels`, and r from 0 to 1."""
    for label in labels:
        along, offset = words - words[label], row - words[label]
        share = (along @ offset / along.square().sum(1).clamp(min=1e-12)).clamp(0, 1)
        if (share[:, None] * along - offset).norm(dim=1).min() < 1e-6:
            return True
    return False


def test_prompt_init_mixes_whole_rows_under_any_layout_and_without_label_words():
    pretrain("--train-iters 1 --experiment-name base").succeeded()
    words = weights("ck/base/1")["word_embeddings.weight"]
    flags = f"--load-pretrained ck/base {PROMPT} --num-prompt-tokens 6 --prompt-init --lr 0 --epochs 1"
    finetune(flags, shape="").succeeded()
    table = weights("ck/glm/best")[TABLE]
    assert all(lies_between(row, words, b" YesNoMaybe") for row in table)
    finetune(f"{flags} --model-parallel-size 2 --zero-stage 3 --bf16 --experiment-name split", 2, shape="").succeeded()
    assert same_bits(weights("ck/split/best")[TABLE], table)

    for labels in ({7, 200}, None):
        args, model = script_model("--continuous-prompt --prompt-init --load-pretrained ck/base")
        load_pretrained(model, "ck/base", args, task_tokens=labels)
        assert all(lies_between(row, words, labels or range(263)) for row in model.state_dict()[TABLE])


@pytest.mark.parametrize("flags", ["", "--prefix-prompt 2"])
def test_a_task_without_slots_resumes_by_the_same_command(flags):
    row = {"passage": "Ann met Bo.", "query": "@placeholder left.", "entities": ["Ann", "Bo"], "answers": ["Bo"]}
    for split in ("train", "val"):
        write_lines(f"record/{split}.jsonl", [row])
    flags += f" --task ReCoRD --data-dir record --pattern-id 0 {PROMPT} --epochs 2 --resume --exit-interval 1"
    for _ in range(2):
        assert "without --continuous-prompt" not in finetune(flags).succeeded().output
    assert (TABLE in weights("ck/glm/2")) == ("prefix" in flags)
