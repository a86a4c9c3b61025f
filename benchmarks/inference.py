"""Benchmarks of inference: generating text, and scoring choices with and without a shared context."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from arguments import GENERATE, parse
from benchmarks.harness import Comparison, Contender, Turn, timed
from benchmarks.subjects import Setup, finetuning
from mastercopy.runtime.device import current_device
from model.spec import resolve_model_spec
from tasks.choices.task import ChoiceTask
from tasks.evaluation import evaluating
from tasks.generation.decoder import Decoder, Request
from tasks.generation.search import Strategy
from tasks.task import DEV
from training.process import init_distributed
from training.resume import start_from_flags

_MODEL, _NEW_TOKENS = "openai-community/gpt2", 32
_PROMPTS = [" ".join(["The river rose in the night, and nobody in the village slept."] * (1 + n % 3)) for n in range(8)]
_CASES = {"greedy, 1 prompt": (1, 1), "greedy, 8 prompts": (8, 1), "4 beams, 1 prompt": (1, 4)}
_EXAMPLES = {"COPA": 32, "ReCoRD": 2}


def _ours(count: int, beams: int) -> Iterator[Turn]:
    args = parse(GENERATE, ["--load-pretrained", _MODEL])
    init_distributed(args)
    start = start_from_flags(args)
    spec = resolve_model_spec(args, start.sources)
    model = start.model_for_inference(spec)
    requests = [Request(n, spec.framing.user_prompt(text, ""), _NEW_TOKENS) for n, text in enumerate(_PROMPTS[:count])]
    write = partial(Decoder(model, spec.framing, args, Strategy(beams, min_length=_NEW_TOKENS)).generate, requests)
    with evaluating(model):
        write()
        while True:
            yield Turn(timed(write), count * _NEW_TOKENS)


def _theirs(count: int, beams: int) -> Iterator[Turn]:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(_MODEL).to(current_device())
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(_PROMPTS[:count], padding=True, return_tensors="pt").to(current_device())
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": tokenizer.pad_token_id}
    write = partial(model.generate, **inputs, **lengths, num_beams=beams)
    write()
    while True:
        yield Turn(timed(write), count * _NEW_TOKENS)


def decode(setup: Setup) -> Iterator[Comparison]:
    for name, case in _CASES.items():
        theirs = Contender("Transformers", partial(_theirs, *case))
        ours = Contender("mastercopy", partial(_ours, *case))
        yield Comparison(f"Decoding, {name}", "tokens", [theirs, ours], 9)


def _scoring(setup: Setup, name: str, shared: bool) -> Iterator[Turn]:
    apart = patch("tasks.choices.row_task.share_context", list)
    with finetuning([*setup.task_flags(name), "--epochs", "0"]) as (trainer, job), evaluating(trainer.engine.model):
        task, count = job.task, _EXAMPLES[name]
        assert isinstance(task, ChoiceTask)
        texts = task.texts[DEV]
        examples = [texts[(2 * index + 1) * len(texts) // (2 * count)] for index in range(count)]
        with nullcontext() if shared else apart:
            score = partial(task.scores, trainer.engine.model, examples)
            scores, note = score().flatten(), f"{len(task.batch(examples)[0].tokens):,} tokens"
            while True:
                yield Turn(timed(score), count, result=scores[scores.isfinite()].tolist(), note=note)


def choices(setup: Setup) -> Iterator[Comparison]:
    for name in _EXAMPLES:
        apart = Contender("The context again for each choice", partial(_scoring, setup, name, shared=False))
        shared = Contender("mastercopy", partial(_scoring, setup, name, shared=True))
        yield Comparison(f"Evaluating {name}", "examples", [apart, shared], 6)
