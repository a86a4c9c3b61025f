"""Without a flag, no text is cut that the model can hold, none is changed, and none is sampled."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import commands
from arguments import FINETUNE, parse
from model.backbone import ModelConfig
from model.spec import ModelSpec
from tasks.seq2seq.lengths import Longest, lengths_for
from tests.data_utils.test_corpus import bytes_tokenizer
from tests.support import spies
from tests.support.launch import launch, on_gpus
from tests.support.programs import SHAPE, manifest, run_program, tool, write_lines
from tests.support.reviews import predict, predictions
from tests.tasks.test_seq2seq import write

MODEL = f"{SHAPE} --max-position-embeddings 800 --epochs 1 --lr 1e-2"


def trained_on(flags):
    (seen,) = launch(run_program, 1, "finetune", f"{MODEL} {flags}", spies.samples_seen).succeeded().values
    return [bytes(token for token in sample if token < 256).decode() for step in seen.values() for sample in step]


def test_a_row_is_read_whole_and_as_written_and_predict_marks_one_that_is_not():
    text = "\u201cgut\u201d \u2013 " + "x" * 600 + " end"
    write_lines("task.json", [{"pattern": "{text}[MASK]", "labels": {"a": "a", "b": "b"}}])
    for split in ("train", "val"):
        write_lines(f"data/{split}.jsonl", [{"text": text, "label": "a"}])
    flags = "--task task.json --data-dir data --cloze-eval"
    assert trained_on(f"{flags} --fold-quotes --experiment-name plain")[0].startswith('"gut" - x')
    assert trained_on(flags)[0].startswith(text)

    write_lines("new.jsonl", [{"text": "\u201cq\u201d"}, {"text": '"q"'}, {"text": "x" * 900}])
    for name, folds in (("glm", False), ("plain", True)):
        curly, straight, long = predictions(f"checkpoints/{name} new.jsonl")
        assert (curly["probability"] == straight["probability"]) == folds
        assert [row["input_truncated"] for row in (curly, straight, long)] == [False, False, True]
        tool("export", f"checkpoints/{name}", name, "--format", "hf")
        assert json.loads(Path(name, "config.json").read_text())["mastercopy_task"]["folds_quotes"] == folds
    assert "input_truncated" not in predictions("checkpoints/glm data/val.jsonl")[0]


@pytest.mark.parametrize("family", ["", "--block-lm"])
def test_a_pair_is_read_whole_and_written_texts_keep_their_lines(family):
    pairs = {"s" * 600: "short", "brief": "t" * 300}
    write("data/train.source", pairs)
    write("data/train.target", pairs.values())
    write("data/test.source", ["one", "", " ", "four"])
    with on_gpus():
        samples = trained_on(f"{family} --task customization --data-dir data --no-validation --min-tgt-length 1")
    assert all(any(source in each and each.endswith(target) for each in samples) for source, target in pairs.items())
    assert len(Path("runs/glm/test.jsonl.hyps").read_bytes().split(b"\n")) == 5
    assert manifest("checkpoints/glm/1")["record"]["flags"]["tgt_seq_length"] == 2 * 302

    write_lines("new.jsonl", [{"source": "a"}, {"source": "a"}, {"source": "b" * 900}])
    command = "checkpoints/glm new.jsonl --tgt-seq-length 9 --min-tgt-length 9"
    first, second, long = rows = predictions(command)
    assert rows == predictions(f"{command} --select-topk") != predictions(f"{command} --temperature 1")
    assert (first, first["prediction_truncated"], long["input_truncated"]) == (second, True, True)
    assert "had not ended" in predict(command).succeeded().output


def test_one_length_flag_goes_with_what_was_worked_out_and_a_blank_line_keeps_its_place():
    for split in ("train", "val"):
        write(f"data/{split}.source", ["s" * 50, "a"])
        write(f"data/{split}.target", ["t", "t" * 9])
    flags = f"{SHAPE} --task customization --data-dir data --epochs 2 --resume"
    for more in ("--exit-interval 1", ""):
        launch(run_program, 1, "finetune", f"{flags} --src-seq-length 50 {more}").succeeded()
    write("new.txt", ["s" * 90, "", "a", ""])
    rows = predictions("checkpoints/glm new.txt --tgt-seq-length 30 --min-tgt-length 30 --no-repeat-ngram-size 1")
    assert [row["source"] for row in rows] == ["s" * 90, "", "a"]
    assert len(rows[0]["prediction"]) > 14  # what the recorded source length would leave

    generate = "generate --load-pretrained checkpoints/glm --input-file new.txt --tgt-seq-length 1 --batch-size 1"
    write("new.txt", ["a", "", "b"])
    lines = launch(commands.main, 1, generate.split()).succeeded().output.splitlines()
    assert [json.loads(line)["prompt"] for line in lines if line.startswith("{")] == ["a", "", "b"]


@given(st.lists(st.tuples(st.integers(3, 90), st.integers(2, 90)), min_size=1, max_size=5))
def test_pairs_that_fit_are_never_cut_and_others_leave_room_to_write(pairs):
    spec = ModelSpec(ModelConfig(1, 8, 1, 100, 10, block_lm=False), bytes_tokenizer(block_lm=False), 100)
    longest = Longest(*map(max, zip(*pairs, strict=True)), max(map(sum, pairs)))
    source, target = lengths_for(parse(FINETUNE, []), spec, longest)
    assert target >= longest.target
    assert source >= longest.source if longest.pair <= 100 else 100 - source >= min(50, longest.target)
