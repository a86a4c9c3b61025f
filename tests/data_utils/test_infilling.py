import json
from collections import Counter, defaultdict
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arguments import parse
from data_utils import spans
from data_utils.batching import ids
from data_utils.infilling import BlankInfilling, Objectives, mask_spans, mask_suffix
from model.spec import resolve_model_spec

BYTES = ["--block-lm", "--tokenizer-type", "ByteTokenizer", "--task-mask"]


def tokenizer_of(flags):
    return resolve_model_spec(parse("", flags)).tokenizer


def infilling(flags, draw_text):
    args, tokenizer = parse("", flags), tokenizer_of(flags)
    objectives = Objectives(**{field.name: getattr(args, field.name) for field in fields(Objectives)})
    return BlankInfilling(lambda _, rng: draw_text(rng, tokenizer), tokenizer, objectives, 1), tokenizer


def synthetic_text(rng, tokenizer):
    word, stop = tokenizer.encode("a")[0], tokenizer.encode(".")[0]
    text = np.full(1400, word)
    text[0], text[rng.integers(8, 33, 42).cumsum()] = tokenizer["ENC"], stop
    text[1400 - 1] = stop
    return text[:512] if (text[480:512] == stop).any() else synthetic_text(rng, tokenizer)


def test_worked_samples_match_token_for_token(shared):
    for case in json.loads((shared / "glm2021/blank_infilling_stats.json").read_text())["worked_samples"]:
        tokenizer, text, hidden = (
            tokenizer_of(case["flags"]),
            ids(case["original_ids"]),
            case["spans_in_generation_order"],
        )
        mask = tokenizer[{"bert": "MASK", "sentence": "sMASK", "gpt": "gMASK"}[case["mode"]]]
        sample = (
            mask_suffix(text, hidden[0][0], tokenizer)
            if case["objective"] == "suffix"
            else mask_spans(text, hidden, mask, tokenizer)
        )
        found = [sample.tokens, sample.positions, sample.block_positions, sample.scored, sample.targets]
        scored = np.flatnonzero(case["loss_mask"])
        wanted = [
            case["input_ids"],
            case["position_ids"],
            case["block_position_ids"],
            scored,
            ids(case["labels"])[scored],
        ]
        assert [list(each) for each in found] == [list(each) for each in wanted]
        assert sample.sep == case["sep"]


@pytest.mark.parametrize(
    "name",
    ["ds_block_base.sh", "ds_block_10B.sh", pytest.param("ds_block_10B.sh (May 2021 flags)", marks=pytest.mark.long)],
)
def test_span_statistics_match_the_recorded_ones(shared, name):
    config = json.loads((shared / "glm2021/blank_infilling_stats.json").read_text())["configs"][name]
    (source, tokenizer), recorded = infilling(config["flags"], synthetic_text), config["synthetic"]
    plans, seen = [source.plan(step) for step in range(2000)], defaultdict(lambda: defaultdict(list))
    for step, (objective, crop, _) in enumerate(plans):
        for sample in (
            [] if crop else source.samples(step, range(2 * step, 2 * step + 2), range(2 * step, 2 * step + 2))
        ):
            starts, closed = np.flatnonzero(sample.block_positions == 1), sample.targets[-1] == tokenizer["eop"]
            lengths = np.diff(starts, append=len(sample.tokens)) - closed
            inner = sample.tokens[sample.block_positions > 1]
            measured = {
                "masked_fraction": [lengths.sum() / 512],
                "spans_per_sample": [len(starts)],
                "span_length": lengths,
                "sep": [sample.sep],
                "total_length": [len(sample.tokens)],
                "share_ending_in_eop": [closed],
                "share_spans_left_to_right": [(np.diff(sample.positions[starts]) > 0).all()],
                "dblock_share_of_span_inputs": inner == tokenizer.commands.get("dBLOCK"),
            }
            for key, values in measured.items():
                seen[objective][key].extend(values)
    shares = {objective: count / 2000 for objective, count in Counter(plan[0] for plan in plans).items()}
    assert shares == pytest.approx(recorded["objective_share"], abs=0.04)
    assert sum(plan[1] is not None for plan in plans) == pytest.approx(recorded["short_sequence_batches"], abs=25)
    for objective, measured in seen.items():
        for key, values in measured.items():
            wanted = recorded["objectives"][objective][key]
            if key.startswith(("share", "dblock")):
                assert np.mean(values) == pytest.approx(wanted, abs=0.07 if 0.4 < wanted < 0.6 else 0.02), (
                    objective,
                    key,
                )
            else:  # four standard errors of a difference; a long span is drawn once for two samples
                error = 4 * wanted["std"] * (4 / len(values)) ** 0.5
                assert np.mean(values) == pytest.approx(wanted["mean"], abs=error), (objective, key)
                assert np.std(values) == pytest.approx(wanted["std"], rel=0.1), (objective, key)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.integers(0, 1000))
def test_short_spans_stay_apart_and_inside_their_documents(lengths, seed):
    tokenizer, rng = tokenizer_of(BYTES), np.random.default_rng(seed)
    text = ids([token for n in lengths for token in (tokenizer["ENC"], *[97] * n, tokenizer["eos"])])
    wanted = spans.draw_lengths(max(1, int(0.15 * len(text))), 3, rng)
    found = spans.place_randomly(wanted, text, tokenizer, rng)
    assert sorted(stop - start for start, stop in found) in ([], sorted(wanted))
    assert all((text[start:stop] == 97).all() for start, stop in found)
    assert all(one[1] < other[0] for one, other in zip(found, found[1:], strict=False))  # noqa: RUF007


def test_a_sample_does_not_depend_on_the_rank_that_builds_it():
    flags = [
        *BYTES,
        "--bert-prob",
        "0.3",
        "--gap-sentence-prob",
        "0.3",
        "--short-seq-prob",
        "0.3",
        "--single-span-prob",
        "0.1",
    ]
    source, _ = infilling(flags, lambda rng, tokenizer: synthetic_text(rng, tokenizer)[: rng.integers(60, 512)])
    for step in range(40):
        everyone = range(4 * step, 4 * step + 4)
        apart = [sample for own in (everyone[:1], everyone[1:]) for sample in source.samples(step, everyone, own)]
        assert [s.tokens.tolist() for s in apart] == [
            s.tokens.tolist() for s in source.samples(step, everyone, everyone)
        ]


def test_a_long_span_costs_a_rank_no_more_texts_with_more_ranks_or_microbatches():
    def drawn_and_built(global_batch, own):
        drawn = []
        source, _ = infilling([*BYTES, "--bert-prob", "0"], lambda *args: drawn.append(1) or synthetic_text(*args))
        built = [each.tokens.tolist() for shard in own for each in source.samples(0, range(global_batch), shard)]
        return len(drawn), built

    count, built = drawn_and_built(100, [range(90, 94)])
    assert (count, len(built)) == (64 + 4, 4)
    assert drawn_and_built(100_000, [range(90, 91), range(91, 94)]) == (count, built)


def test_spans_in_order_and_without_block_positions():
    source, _ = infilling([*BYTES, "--bert-prob", "1", "--no-shuffle-block", "--no-block-position"], synthetic_text)
    (sample,) = source.samples(0, range(1), range(1))
    assert (np.diff(sample.positions[sample.sep :]) >= 0).all()
    assert set(sample.block_positions[sample.sep :]) == {1}
