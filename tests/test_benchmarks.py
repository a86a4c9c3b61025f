import random
import re
import subprocess
import sys

import pytest
import torch

from benchmarks import peers
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.harness import Comparison, Contender, Turn
from benchmarks.ratios import Ratio
from benchmarks.subjects import Setup
from tests.gpu.__main__ import SMALL
from tests.gpu.support import on_standin
from tests.support import llamas
from tests.support.launch import ROOT, launch


def test_a_ratio_is_taken_turn_by_turn_so_that_drift_cancels():
    drift = [1, 9, 3, 7, 2, 8, 4, 6, 5]
    gains = [1.5, 1.11, 1.12, 1.13, 1.14, 1.15, 1.16, 1.17, 0.5]
    values = [gain * speed for gain, speed in zip(gains, drift, strict=True)]
    assert str(Ratio.of(values, drift)) == "1.14 (1.11 to 1.17)"  # of nine, the sign test leaves out one at each end
    assert str(Ratio.of(values, [1.15 * speed for speed in drift])) == "0.99 (0.97 to 1.02), a tie"
    assert str(Ratio.of(values[:5], drift[:5])) == "1.13 (too few turns)"


@pytest.mark.parametrize("turns", [6, 9, 15, 30])
def test_the_interval_holds_the_true_median_as_often_as_it_says(turns):
    rng = random.Random(turns)
    samples = ([2 * rng.lognormvariate(0, 1) for _ in range(turns)] for _ in range(2000))
    intervals = [Ratio.of(sample, [1] * turns).interval for sample in samples]
    assert 0.945 <= sum(low <= 2 <= high for low, high in intervals) / 2000 <= 0.98


def test_turns_go_on_until_the_ratio_is_within_5_percent():
    def turns_needed(noise):
        rng = random.Random(0)
        contenders = [Contender("peer", None, is_baseline=True), Contender("ours", None)]
        comparison = Comparison("", "tokens", contenders, turns=8, most_turns=300)
        measured = {"peer": [], "ours": []}
        while not comparison.is_settled(measured):
            measured["peer"].append(Turn(1.1 * rng.lognormvariate(0, noise)))
            measured["ours"].append(Turn(rng.lognormvariate(0, noise)))
        assert comparison.ratio("ours", measured).interval[0] > 1
        return len(measured["ours"])

    assert turns_needed(0.01) == 8 < turns_needed(0.1) < 300


def test_help_names_every_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--help"])
    with pytest.raises(SystemExit):
        main()
    assert set(BENCHMARKS) <= set(re.findall(r"\w+", capsys.readouterr().out))


def _compiled_peer(kind, precision):
    graphs, compile_with = [], torch.compile

    def recording(graph, _):
        graphs.append([node.kwargs for node in graph.graph.nodes if "scaled_dot_product" in str(node.target)])
        return graph

    torch.compile = lambda model, **options: compile_with(model, backend=recording, **options)
    ids = torch.randint(9, (2, 5))
    batch = {"input_ids": ids, "labels": ids} if "LM" in kind else peers.padded([ids[0], ids[1, :3]])
    peers.training_step(Setup(ROOT, layers=1, width=64, precision=precision), kind, compiled=True)(batch)
    return [[(call["attn_mask"], call["is_causal"]) for call in calls] for calls in graphs]


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "GPT2ForSequenceClassification"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_compiled_peer_is_one_graph_whose_attention_has_no_mask(kind, precision):
    assert launch(_compiled_peer, 1, kind, precision).succeeded().values == [[[(None, True)]]]


@pytest.mark.long
def test_on_a_gpu_the_benchmarks_run_in_bf16_with_no_data_and_no_download():
    """The stand-in's attention is Python that a compiler cannot trace, so the compiled peer is left out."""
    flags = f"pretrain finetune --no-compile {SMALL}"
    done = on_standin("-m", "benchmarks", *flags.split(), HF_HUB_OFFLINE="1", HF_HOME="empty")
    assert done.returncode == 0, done.stderr
    assert "Pretraining, 2 x 16 tokens, bf16" in done.stdout
    assert "Finetuning on rows of RTE's lengths, batch 16, bf16" in done.stdout
    assert done.stdout.count("| mastercopy |") == 2


@pytest.mark.long
def test_the_benchmarks_run_on_a_small_model(shared, tmp_path):
    flags = ["--layers", "1", "--width", "128", "--turns", "1", "--no-compile", "--plot", tmp_path / "speed.png"]
    flags += ["--llama", llamas.save("smollm2", tmp_path / "llama", max_position_embeddings=256)]
    names = [name for name in BENCHMARKS if name not in ("chat", "prepare", "tables", "rows", "muon")]  # of one size
    command = [sys.executable, "-m", "benchmarks", *names, *flags, "--superglue", shared / "data/superglue"]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.count("| Range |") == 36
    assert (tmp_path / "speed.png").stat().st_size
