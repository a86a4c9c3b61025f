"""Weighted blends of corpora."""

import json
import random
from collections import Counter
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from arguments import PRETRAIN, parse
from data_utils.blend import BlendOrder, BlendPosition, parse_blend
from mastercopy import MastercopyError
from model.spec import resolve_model_spec
from tests.support.launch import on_gpus
from tests.support.megatron import write_bytes_of
from tests.support.programs import (
    NO_DROPOUT,
    SHAPE,
    assert_same_files,
    json_lines,
    logged,
    pretrain,
    pretrain_flags,
    write_lines,
)
from training.pretraining import Pretraining

BLEND = "--train-data 0.5 a.txt 0.3 b 0.2 c.jsonl"


@pytest.fixture(autouse=True)
def _three_kinds_of_corpus():
    rng = random.Random(0)

    def texts(letters, count):
        return ["".join(rng.choices(letters, k=rng.randint(5, 40))) for _ in range(count)]

    Path("a.txt").write_text("\n".join(texts("aA", 30)))
    Path("b.txt").write_text("\n".join(texts("bB", 300)))
    write_bytes_of("b", "b.txt")
    write_lines("c.jsonl", [{"text": text} for text in texts("cC", 50)])


@given(st.lists(st.integers(1, 100) | st.integers(1, 10**12), min_size=1, max_size=12))
@example([7, 3])
@example([1, 1, 1, 20, 20, 37])
def test_at_each_of_10000_samples_every_corpus_is_within_one_of_its_share(weights):
    order, given, total = BlendOrder(list(map(Fraction, weights))), Counter(), sum(weights)
    for number in range(10_000):
        corpus, ordinal = order[number]
        assert ordinal == given[corpus]
        assert abs(ordinal * total - number * weights[corpus]) < total  # the furthest that it falls behind
        given[corpus] += 1
        assert abs(given[corpus] * total - (number + 1) * weights[corpus]) < total
    assert all(abs(given[corpus] * total - 10_000 * weight) < total for corpus, weight in enumerate(weights))


def test_a_far_sample_needs_no_replay():
    assert BlendOrder([Fraction(7), Fraction(3)])[10**15] == (0, 7 * 10**14)


@pytest.mark.parametrize("objective", ["", "--block-lm"])
def test_10000_samples_hold_each_corpus_in_its_share(objective):
    args = parse(PRETRAIN, pretrain_flags(f"{BLEND} --train-iters 1 --bert-prob 0", f"{objective} {SHAPE}").split())
    samples = Pretraining(args, resolve_model_spec(args))._train.samples(0, range(10_000), range(10_000))
    letters = ["".join({chr(token).lower() for token in sample.tokens if token < 256}) for sample in samples]
    assert Counter(letters) == {"a": 5000, "b": 3000, "c": 2000}


@pytest.mark.parametrize("objective", [pytest.param("", marks=pytest.mark.long), "--block-lm"])
def test_a_blend_is_the_same_under_any_layout_and_across_a_resume(objective):
    def run(name, flags="", ranks=1):
        flags = f"{BLEND} --train-iters 4 --global-batch-size 7 {NO_DROPOUT} --resume --experiment-name {name} {flags}"
        return pretrain(flags, ranks, shape=f"{objective} {SHAPE}")

    output = run("whole").succeeded().output
    run("resumed", "--exit-interval 1").succeeded()
    run("resumed", "--train-data 5 a.txt 3 b.idx 2 c.jsonl").succeeded()
    assert_same_files("ck/whole/4", "ck/resumed/4")
    run("moved", "--exit-interval 2", 3).succeeded()
    run("moved", "--train-data 0.5 a.txt 0.3 b 0.2 corpus.txt").refused("--train-data", "changed")
    with on_gpus():
        run("moved").succeeded()
    assert logged("moved", "loss") == pytest.approx(logged("whole", "loss"), rel=1e-4)

    (line,) = json_lines("runs/whole/validation.jsonl")
    assert line["loss"] == pytest.approx(0.5 * line["loss/a.txt"] + 0.3 * line["loss/b"] + 0.2 * line["loss/c.jsonl"])
    tokens = sum(len(text) + 1 for text in Path("a.txt").read_text().split("\n")[:27])
    assert line["passes/a.txt"] == pytest.approx(14 * 48 / tokens)
    assert f"a.txt: share 50%, 27 documents, {tokens} tokens, {14 * 48 / tokens:.3g} passes" in output
    assert f"loss/b {line['loss/b']:.4f}" in output


def test_a_corpus_of_a_blend_has_the_loss_that_it_has_alone():
    for name, data in (("blend", f"{BLEND} --eval-iters 6"), ("alone", "--train-data b --eval-iters 2")):
        pretrain(f"{data} --train-iters 1 --lr 0 --experiment-name {name}").succeeded()
    assert (
        json_lines("runs/blend/validation.jsonl")[0]["loss/b"] == json_lines("runs/alone/validation.jsonl")[0]["loss"]
    )


def test_the_notation():
    weights = {"A": Fraction(7, 10), "B": Fraction(3, 10)}
    for words in (["0.7", "A", ".3", "B"], ["0.7 A  3E-1 B"]):
        assert parse_blend(words, "--x") == weights
    Path("1").touch()
    assert parse_blend(["1", "a.txt"], "--x") is parse_blend(["A", "B"], "--x") is None
    for line, message in [
        ("0.7 A 0.3", "before every corpus"),
        ("A 0.7 B 0.3", "before every corpus"),
        ("0.7 A1 A2 0.3 B1 B2", "a pattern in quotes"),
        ("-1 A 2 B", "0 or more"),
        ("0 A 0 B", "every corpus the weight 0"),
        ("2 A 2 ./A", "twice"),
    ]:
        with pytest.raises(MastercopyError, match=message):
            parse_blend(line.split(), "--x")
    with pytest.raises(MastercopyError, match="Choose one"):
        parse(PRETRAIN, ["--train-iters", "1", "--train-data", "A", "--data-path", "B"])


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any), st.integers(0, 30)), max_size=5)
)
def test_each_corpus_goes_on_from_where_it_stood_whatever_the_weights_do(stages):
    taken, position, samples = {name: [] for name in "abc"}, None, 0
    for weights, length in stages:
        used = {name: str(weight) for name, weight in zip("abc", weights, strict=True) if weight}
        new = BlendPosition(list(used), list(used.values()))
        position = (
            new.following(BlendPosition(**json.loads(json.dumps(asdict(position)))), samples) if position else new
        )
        for corpus, ordinal in map(position.__getitem__, range(samples, samples + length)):
            taken[list(used)[corpus]].append(ordinal)
        samples += length
    assert all(ordinals == list(range(len(ordinals))) for ordinals in taken.values())
