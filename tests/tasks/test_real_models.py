"""Public models on public data, against published figures and Transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ops.dispatch import linear
from tasks.seq2seq.rouge import Rouge
from tests.support.launch import started
from tests.support.programs import json_lines, run_program, write_lines

GPT2 = "openai-community/gpt2"


def results_of(flags):
    with started(run_program, 1, "finetune", f"{flags} --overwrite") as job:
        print(job.finish(timeout=7200).succeeded().output)
    return json.loads(Path("runs/glm/test_results.json").read_text())


@pytest.mark.parametrize(("count", "accuracy", "perplexity"), [(200, 37.0, 35.74), (5153, 32.56, 40.06)])
@pytest.mark.long
def test_gpt2_on_lambada(shared, count, accuracy, perplexity):
    write_lines("passages.jsonl", json_lines(shared / "data/lambada/lambada_test.jsonl")[:count])
    found = results_of(
        f"--task lambada --valid-data passages.jsonl --epochs 0 --load-pretrained {GPT2} --eval-batch-size 16"
    )
    assert (found["accuracy"], found["ppl"]) == pytest.approx((accuracy, perplexity), abs=0.1)


class FasterProducts(TorchFunctionMode):
    """Halves the reference's time on some processors. These products have their own test against float64."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.addmm:
            return linear(args[1], args[2].T, args[0])
        return linear(*args) if func is torch.nn.functional.linear else func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("lines", "length", "stride"),
    [pytest.param(6, 65, 24, marks=pytest.mark.long), pytest.param(None, 1024, 1022, marks=pytest.mark.long)],
)
def test_gpt2_on_wikitext_agrees_with_a_transformers_loop(shared, lines, length, stride):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "".join((shared / "data/wikitext/wiki.test.raw").read_text().splitlines(keepends=True)[:lines])
    Path("wiki.test.raw").write_text(text)
    windows = f"--seq-length {length} --overlapping-eval {stride} --eval-batch-size 1"
    found = results_of(f"--task wikitext --valid-data wiki.test.raw --epochs 0 --load-pretrained {GPT2} {windows}")

    model, ids = (
        AutoModelForCausalLM.from_pretrained(GPT2),
        AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids,
    )
    total, scored_up_to, count = 0.0, 1, ids.shape[1]
    for end in (*range(length - 1, count, stride), count):
        window = ids[:, max(0, end - (length - 1)) : end]
        labels = window.clone()
        labels[:, : scored_up_to - end] = -100
        with torch.no_grad(), FasterProducts():
            total += float(model(window, labels=labels, use_cache=False).loss) * (end - scored_up_to)
        scored_up_to = end
    print(f"perplexity {found['ppl']:.4f}; Transformers {math.exp(total / (count - 1)):.4f}")
    assert found["ppl"] == pytest.approx(math.exp(total / (count - 1)), rel=1e-3)


@pytest.mark.long
def test_distilgpt2_learns_to_summarise(shared):
    Path("scitldr").mkdir()
    for ours, theirs in (("train", "train"), ("val", "dev")):
        rows = json_lines(shared / f"data/scitldr/{theirs}.jsonl")
        for side, texts in (
            ("source", [" ".join(row["source"]) for row in rows]),
            ("target", [row["target"][0] for row in rows]),
        ):
            Path(f"scitldr/{ours}.{side}").write_text("".join(" ".join(text.split()) + "\n" for text in texts))
    flags = (
        "--task cnn_dm_original --data-dir scitldr --load-pretrained distilbert/distilgpt2 --fp16 --src-seq-length 160 "
        "--tgt-seq-length 40 --select-topk --no-repeat-ngram-size 3 --eval-batch-size 32"
    )
    before = results_of(f"{flags} --epochs 0")
    after = results_of(f"{flags} --epochs 1 --batch-size 16 --lr 1e-4 --warmup 0.06 --no-validation")
    first_sentence = Rouge()([row["target"][0] for row in rows], [row["source"][0] for row in rows])
    print(f"before {before}\nafter {after}\nfirst sentence {first_sentence}")
    assert after["rouge-1"] > before["rouge-1"] + 0.03
