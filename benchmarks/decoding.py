"""GPT-2's writing speed beside Transformers' `generate`: python benchmarks/decoding.py"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from arguments import GENERATE, parse
from mpu.groups import current_device
from tasks.generation.decoder import Decoder, Request
from tasks.generation.search import Strategy
from train_utils import get_model, load_pretrained
from training.evaluation import evaluating
from training.process import join_ranks

MODEL, NEW_TOKENS, ROUNDS = "openai-community/gpt2", 32, 3
PROMPTS = [" ".join(["The river rose in the night, and nobody in the village slept."] * (1 + n % 3)) for n in range(8)]
CASES = {"greedy, 1 prompt": (1, 1), "greedy, 8 prompts": (8, 1), "4 beams, 1 prompt": (1, 4)}


def seconds(write: Callable[[], Any]) -> float:
    started = time.perf_counter()
    write()
    return time.perf_counter() - started


def main() -> None:
    args = parse(GENERATE, ["--load-pretrained", MODEL])
    join_ranks(args)
    ours: Any = get_model(args)
    load_pretrained(ours, MODEL, args)
    theirs = GPT2LMHeadModel.from_pretrained(MODEL).to(current_device())
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    print(
        f"tokens/s on {torch.get_num_threads()} threads, {current_device()}; medians of {ROUNDS} turns after a warm-up"
    )
    for name, (count, beams) in CASES.items():
        requests = [Request(n, ours.tokenizer.encode(text), [], NEW_TOKENS) for n, text in enumerate(PROMPTS[:count])]
        decoder = Decoder(ours, ours.tokenizer, args, Strategy(beams, min_length=NEW_TOKENS))
        inputs = tokenizer(PROMPTS[:count], padding=True, return_tensors="pt").to(current_device())
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.pad_token_id}
        writers = partial(decoder.write, requests), partial(theirs.generate, **inputs, **lengths, num_beams=beams)
        with evaluating(ours):
            turns = [[seconds(write) for write in writers] for _ in range(1 + ROUNDS)][1:]
        mine, peer = (count * NEW_TOKENS / statistics.median(times) for times in zip(*turns, strict=True))
        print(f"{name:20} mastercopy {mine:6.1f}   Transformers {peer:6.1f}   {mine / peer:.2f}x")


if __name__ == "__main__":
    main()
