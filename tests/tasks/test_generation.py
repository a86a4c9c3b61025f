import io
import json
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import generate_samples
from arguments import Settings
from data_utils.batching import pack
from data_utils.infilling import infilling_sample
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BERT, find_vocabulary
from mastercopy.runtime.device import current_device
from model import ModelConfig
from model.framing import Framing
from model.glm.framing import GLMFraming
from model.glm.model import GLM
from tasks.evaluation import evaluating, run_model
from tasks.generation.decoder import Decoder, Request
from tasks.generation.prompts import completed, request_for
from tasks.generation.search import Search, Strategy, extend
from tests.data_utils.test_corpus import bytes_tokenizer
from tests.support.launch import launch
from tests.support.models import packed, pretrained, spec_of
from tests.support.programs import SHAPE, pretrain, tool, weights

PROMPTS = [
    f"{start} {rest}"
    for start in ("The", "I think the", "Nobody knew that the", "In 1999, after a long and bitter winter, the")
    for rest in ("river", "best way to learn is", "end.", "answer is yes. Thanks for reading!", "capital of France")
]
STRATEGIES = {
    "greedy": ({}, {}),
    "beams": ({"beams": 3, "length_penalty": 1.0}, {"num_beams": 3}),
    "constrained": (
        {"beams": 4, "length_penalty": 0.7, "min_length": 5, "no_repeat_ngram_size": 2},
        {"num_beams": 4, "length_penalty": 0.7, "min_new_tokens": 5, "no_repeat_ngram_size": 2},
    ),
}


def assert_writes_like_transformers(name, ours, theirs, length):
    from transformers import GPT2LMHeadModel

    model, reference = packed(pretrained(name)).to(current_device()), GPT2LMHeadModel.from_pretrained(name)
    prompts, end = model.tokenizer.encode_batch(PROMPTS), model.tokenizer["eos"]
    framing = Framing(model.tokenizer)
    with evaluating(model):
        requests = [Request(n, framing.user_prompt(text, ""), length) for n, text in enumerate(PROMPTS)]
        written = Decoder(model, framing, Settings(), Strategy(**ours)).generate(requests)
    for tokens, (found,) in zip(prompts, written, strict=True):
        ids = torch.tensor([tokens])
        wanted = reference.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, pad_token_id=end, **theirs
        )
        assert found == [token for token in wanted[0, len(tokens) :].tolist() if token != end]
    return [len(found) for (found,) in written]


@pytest.mark.long
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gpt2_writes_what_transformers_writes(strategy):
    assert_writes_like_transformers("openai-community/gpt2", *STRATEGIES[strategy], length=16)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_small_model_that_often_ends_writes_what_transformers_writes(strategy):
    pretrain("--train-iters 60 --batch-size 8 --max-position-embeddings 128", shape=SHAPE).succeeded()
    tool("export", "ck/glm", "hf", "--format", "hf")
    tensors = {name: tensor.clone() for name, tensor in weights("hf").items()}
    tensors["transformer.wte.weight"][256] = (
        0.9 * tensors["transformer.wte.weight"][ord(" ")] + 0.3 * tensors["transformer.wte.weight"][ord("e")]
    )
    save_file(tensors, "hf/model.safetensors")
    assert min(assert_writes_like_transformers("hf", *STRATEGIES[strategy], length=12)) < 12


@pytest.mark.parametrize("beams", [1, 3])
def test_cached_and_uncached_glm_decoding_agree(beams):
    tokenizer, strategy = bytes_tokenizer(), Strategy(beams, length_penalty=1.0)
    model = GLM(ModelConfig(2, 16, 2, 40, 263, True)).to(current_device())
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    args = Settings(block_lm=True, max_position_embeddings=40, tgt_seq_length=9)
    requests = [
        request_for(text, 0, "", args, spec_of(args, tokenizer))
        for text in ("a [MASK] and [MASK] c", "go on", "[MASK] is the longest of the three")
    ]
    with evaluating(model):
        cached = Decoder(model, GLMFraming(tokenizer), args, strategy).generate(requests)
        for request, found in zip(requests, cached, strict=True):
            done = []
            part_a, masks, _ = request.prompt
            for _ in masks:
                search = Search(strategy, [tokenizer["eop"], tokenizer["eos"]], 9, 0)
                while not search.done:
                    samples = [
                        infilling_sample(part_a, list(zip(masks, [*done, b.tokens], strict=False)), tokenizer)
                        for b in search.beams
                    ]
                    batch = pack([replace(sample, scored=sample.scored[-1:]) for sample in samples])
                    extend([search], run_model(model, replace(batch, targets=None)).logits.log_softmax(1)[None])
                done.append(search.best)
            assert found == done


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [5, 3, 0, 0]),
        ({"top_p": 0.9}, [10, 6, 3, 0]),
        ({"temperature": 0.5}, [100, 36, 9, 1]),
    ],
)
def test_sampling_follows_its_distribution(settings, wanted):
    drawn = Counter()
    for seed in range(3000):
        search = Search(Strategy(samples=True, **settings), [1], 1, seed)
        extend([search], torch.tensor([[[0.5, 0.3, 0.15, 0.05]]]).log())
        drawn[(search.best or [1])[0]] += 1
    assert [drawn[token] / 3000 for token in range(4)] == pytest.approx([w / sum(wanted) for w in wanted], abs=0.03)
    assert all(drawn[token] == 0 for token in range(4) if not wanted[token])


def test_a_prompt_keeps_its_spelling_around_the_fills():
    tokenizer = Tokenizer(TokenizerSpec(BERT, block_lm=True), find_vocabulary(BERT, None))
    written = tokenizer.encode_batch(["paris", "very big"])
    result = completed("It's [MASK], a [sMASK] City", written, GLMFraming(tokenizer))
    assert result["text"] == "It's paris, a very big City"


def _generate(flags, typed=""):
    sys.stdin = io.TextIOWrapper(io.BytesIO(typed.encode(errors="surrogateescape")))
    sys.stdout, shown = io.StringIO(), sys.stdout
    generate_samples.main(["--load-pretrained", "ck/glm", "--tgt-seq-length", "12", *flags])
    sys.stdout, printed = shown, sys.stdout.getvalue()
    return printed


def generate(*flags, ranks=1, typed=""):
    return launch(partial(_generate, typed=typed), ranks, flags)


@pytest.mark.parametrize("shape", [SHAPE, f"{SHAPE} --block-lm --task-mask"], ids=["gpt2", "glm"])
def test_every_layout_and_way_of_asking_gives_the_same_text(shape):
    pretrain("--train-iters 40 --batch-size 8", shape=shape).succeeded()
    prompts = [
        "the river",
        "a",
        "by the church in",
        *(["the [MASK] rose [sMASK]", "a [gMASK]"] if "block" in shape else []),
    ]
    Path("prompts.txt").write_text("\n".join(prompts))
    for decoding in (["--top-k", "5"], ["--num-beams", "2", "--min-tgt-length", "3"]):
        flags = ["--input-file", "prompts.txt", "--batch-size", "2", *decoding]
        (wanted,) = generate(*flags).succeeded().values
        assert generate(*flags, "--model-parallel-size", "2", ranks=2).succeeded().values == [wanted, ""]
        assert generate(*flags, "--zero-stage", "3", ranks=4).succeeded().values[0] == wanted
    texts = [json.loads(line)["text"] for line in wanted.splitlines()]
    assert all(text.startswith(prompt.partition(" [")[0]) for prompt, text in zip(prompts, texts, strict=True))
    assert texts != prompts
    assert not any("MASK" in text for text in texts)
    assert generate(*decoding, "--prompt", prompts[0]).succeeded().values == [f"{texts[0]}\n"]
    typed = generate(*decoding, ranks=2, typed="\n".join([*prompts, "stop", "unread"])).succeeded().values[0]
    assert typed == "".join(f"{text}\n" for text in texts)


def test_prompts_that_cannot_work_are_refused():
    pretrain("--train-iters 1", shape=SHAPE).succeeded()
    generate("--prompt", " ", ranks=2).refused("--prompt: the prompt is empty")
    generate(typed="caf\udce9\n").refused("line 1", "not UTF-8")
    generate("--prompt", "x" * 65).refused("65 tokens", "64 positions")
    generate("--prompt", "x" * 20, "--out-seq-length", "20").refused("fill --out-seq-length 20")
    generate("--prompt", "a [MASK]").refused("cannot fill a mask")
    assert generate("--prompt", "x" * 64, "--fp16").succeeded().values[0].startswith("x" * 64)
